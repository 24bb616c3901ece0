"""The kernels of the classic control envs, with whatever may happen between two steps."""

import copy
import logging
import math
import pickle
import sys
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import acrobot, pendulum

from deeprl_tasks.kernels import accelerate, classic, has_kernel, missing_kernels, trial
from deeprl_tasks.kernels.trial import fingerprint
from tests.kernels.leaks import live_blocks
from tests.kernels.pairs import Pair
from tests.tasks.classic.oracle import ATTRIBUTES, WIDE_STARTS, require_kernel


@pytest.fixture(params=ATTRIBUTES)
def name(request):
    require_kernel(request.param)
    return request.param


@pytest.mark.parametrize("steps", [400, pytest.param(50_000, marks=pytest.mark.slow)])
def test_episodes_equal_gymnasiums_in_bits_and_types(name, steps):
    pair = Pair(name)
    pair.play(steps)
    pair.play(steps, limit=10, options=WIDE_STARTS[name])
    assert pair.uses_kernel() and (pair.ends or name == "Pendulum-v1")
    assert pair.fast.reset.function(None, None) is not NotImplemented


@pytest.mark.filterwarnings("ignore:.*already returned terminated", "ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [float, np.float64, np.float32, round])
def test_numbers_may_change_between_any_two_steps(name, kind):
    pair = Pair(name)
    for key in ATTRIBUTES[name].split():
        usual = getattr(pair.plain, key)
        pair.set(**{key: kind(usual * pair.generator.uniform(0.6, 1.4))})
        pair.play(12, limit=4, options=WIDE_STARTS[name])
        pair.set(**{key: usual})
    assert pair.uses_kernel()


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.float32, np.float16, lambda state: np.repeat(state, 2)[::2], lambda state: None],
)
def test_a_state_of_another_type(name, convert):
    pair = Pair(name)
    pair.both(lambda env: setattr(env, "state", convert(env.state.tolist())))
    pair.step(pair.action(), may_fail=True)


@pytest.mark.filterwarnings("ignore")
def test_unusual_actions_get_the_envs_own_answer(name):
    pair = Pair(name)
    scalars = [True, -1, 3, 2**70, 1.0, np.uint8(0), np.array(1), None, "1"]
    arrays = [[0.5], np.array([1]), np.zeros(2), np.zeros((1, 1)), np.array([0.3], ">f4")]
    for action in *scalars, *arrays, np.array([1e200]), np.array([math.nan]):
        pair.both(lambda env: env.reset())
        pair.step(action, may_fail=True)


@pytest.mark.parametrize(
    "options", [{"low": 1, "high": 0}, {"low": "x"}, {"x_init": -1}, {"high": math.inf}, 3]
)
def test_unusual_options_get_the_envs_own_answer(name, options):
    Pair(name).both(lambda env: env.reset(options=options), may_fail=True)


def test_a_changed_action_space_is_asserted():
    pair = Pair("CartPole-v1")
    pair.set(action_space=gymnasium.spaces.Discrete(1))
    assert "AssertionError" in pair.step(1, may_fail=True)


def test_results_and_old_states_are_never_overwritten(name):
    pair, kept = Pair(name), []
    for _ in range(3):
        held = [pair.fast.step(pair.action()), pair.fast.state]
        kept.append((held, fingerprint(held)))
    assert all(fingerprint(held) == before for held, before in kept)
    assert (held[0][0] is held[1]) == (name == "MountainCarContinuous-v0")


def test_a_cartpole_still_warns_of_steps_past_its_end():
    pair = Pair("CartPole-v1")
    while not pair.step(1)[2]:
        pass
    with pytest.warns(UserWarning, match="already returned terminated") as warned:
        pair.step(1)
        pair.step(1)
    assert len(warned) == 2  # one from each env


def test_acrobots_noise_comes_from_the_present_generator():
    pair = Pair("Acrobot-v1")
    pair.set(torque_noise_max=0.5, book_or_nips="nips")
    for kind in np.random.PCG64, np.random.Philox:
        pair.both(lambda env, kind=kind: setattr(env, "np_random", np.random.Generator(kind(3))))
        pair.play(10, limit=4)
    assert pair.uses_kernel()


def test_pendulums_default_start_counts(monkeypatch):
    require_kernel("Pendulum-v1")
    pair = Pair("Pendulum-v1")
    monkeypatch.setattr(pendulum, "DEFAULT_Y", 0)
    assert pair.both(lambda env: env.reset())[0][2] == 0


def test_a_replaced_helper_is_called():
    pair = Pair("Acrobot-v1")
    pair.set(_terminal=lambda: True)
    assert pair.step(0)[2]


def test_a_window_is_drawn(name):
    pair, drawn = Pair(name), []
    pair.set(render_mode="human", render=lambda: drawn.append(1))
    pair.play(1, limit=1)
    assert len(drawn) == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_by_itself(name, clone):
    pair = Pair(name)
    pair.play(3)
    pair.plain = clone(pair.fast)
    pair.play(30, limit=10)


def test_steps_and_resets_leak_nothing(name):
    pair = Pair(name)
    env, action = pair.fast, pair.action()

    def counts():
        for _ in range(300):
            env.step(action)
            env.reset()
        held = action, env, env.action_space, env.np_random, env.np_random.bit_generator
        return live_blocks(), [sys.getrefcount(each) for each in held if type(each) is not int]

    (blocks, references), (later_blocks, later_references) = counts(), counts()
    assert later_blocks - blocks < 150 and later_references == references


def test_an_argument_of_a_later_gymnasium_is_not_guessed_at():
    env = gymnasium.make("CartPole-v1").unwrapped
    env.spec.kwargs = {"friction": 0.1}
    assert "friction" in missing_kernels(env)[0][1]


def test_a_kernel_that_fails_its_trial_stands_aside(monkeypatch, caplog):
    monkeypatch.setattr(trial, "_faults", {})
    monkeypatch.setattr(acrobot, "cos", lambda x: np.nextafter(np.cos(x), 2, dtype=np.asarray(x).dtype))
    with caplog.at_level(logging.WARNING):
        assert not has_kernel(accelerate(acrobot.AcrobotEnv()))
    assert "AcrobotEnv runs without its kernel" in caplog.text


def test_another_sine_is_noticed(monkeypatch):
    monkeypatch.setattr(classic, "_has_sine_of_c", classic._has_sine_of_c.__wrapped__)
    monkeypatch.setattr(np, "sin", lambda x, sin=np.sin: sin(x) * (1 + 2**-52))
    assert "sine" in missing_kernels(acrobot.AcrobotEnv())[0][1]


def test_a_reset_can_draw_as_a_numpy_that_fuses_does():
    env = accelerate(gymnasium.make("CartPole-v1").unwrapped)
    env.np_random, shares = np.random.default_rng(0), np.random.default_rng(0).random(4)
    classic.compiled.fuse_draws(True)
    try:
        env.reset()
    finally:
        classic.compiled.fuse_draws(classic.numpy_fuses_draws())
    rounded_once = [float(Fraction(0.1) * Fraction(share) - Fraction(0.05)) for share in shares]
    assert env.state.tolist() == rounded_once != (0.1 * shares - 0.05).tolist()
