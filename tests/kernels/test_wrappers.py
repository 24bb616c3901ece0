"""The kernels of the common wrappers, at the edges of their usual case."""

import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import utils

from deeprl_tasks import accelerate
from deeprl_tasks.common.layers import layers
from deeprl_tasks.kernels import has_kernel, missing_kernels, trial
from deeprl_tasks.monitor.recorder import EpisodeCounter
from deeprl_tasks.monitor.wrapper import Monitor
from tests.kernels.leaks import live_blocks
from tests.kernels.twins import Twins, called_by, names_called_by

ODD_NUMBERS = (0.0, -0.0, 1.0, -1.0, 1e-30, 1e-42, 1e25, 3e38, 1e300, np.inf, -np.inf, np.nan)
REWARDS = (*ODD_NUMBERS, 2, 2**70, True, np.float32(0.1), np.float16(0.1), np.int64(3), np.array([0.5]), None)


class Noise(gymnasium.Env):
    """Gives random states and rewards, or the values in ``fixed``. Its info has the action."""

    def __init__(self, dtype=np.float32, shape=(5,)):
        self.observation_space = Box(-np.inf, np.inf, shape, dtype)
        self.action_space = Box(np.array([-1, 0, -0.3], dtype), np.array([1, 1, np.inf], dtype), dtype=dtype)
        self.fixed = {}

    def _state(self):
        space = self.observation_space
        if "state" in self.fixed:
            return self.fixed["state"]
        return np.asarray(
            self.np_random.normal(3, 10 ** self.np_random.uniform(-3, 3), space.shape), space.dtype
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._state(), {"options": options}

    def step(self, action):
        reward = self.fixed.get("reward", self.np_random.normal())
        ended = self.fixed.get("terminated", self.np_random.random() < 0.1)
        return self.fixed.get("result", (self._state(), reward, ended, False, {"action": action}))


def started(wrap, **options):
    twins = Twins(lambda: wrap(Noise(**options)))
    assert has_kernel(twins.fast)
    twins.reset(seed=0)
    twins.play(3)
    return twins


def fix(twins, **values):
    twins.both(lambda env: env.unwrapped.fixed.update(values))


def like_make(env):
    return wrappers.TimeLimit(wrappers.OrderEnforcing(wrappers.PassiveEnvChecker(env)), 9)


def cleanrl(env):
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(like_make(env)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def monitor(env):
    return Monitor(env, EpisodeCounter())


CLIP_REWARD = partial(wrappers.ClipReward, min_reward=0, max_reward=1.0)
USE_THE_REWARD = (
    wrappers.RecordEpisodeStatistics,
    monitor,
    wrappers.NormalizeReward,
    CLIP_REWARD,
)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cleanrls_stack_runs_no_python_but_the_users(dtype):
    twins = started(cleanrl, dtype=dtype)
    twins.play(200)
    assert twins.ends > 20
    fix(twins, terminated=False)
    twins.reset()
    called = called_by(partial(twins.fast.step, np.array([0.5, 2, -1], np.float32)))
    modules = {frame.f_globals["__name__"] for frame, _ in called}
    assert __name__ in modules
    assert not [name for name in modules if name.startswith(("gymnasium.wrappers", "deeprl_tasks"))]


def test_the_wrappers_of_make_run_no_python_in_a_reset():
    twins = started(like_make)
    assert twins.reset(options={"a": 1}, seed=3)[1] == {"options": {"a": 1}}
    called = names_called_by(twins.fast.reset)
    assert {name for name in called if name.endswith(".reset")} == {"Noise.reset", "Env.reset"}


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_the_wrappers_of_make_still_check():
    twins = Twins(lambda: like_make(Noise()))
    assert isinstance(twins.step(may_fail=True), gymnasium.error.ResetNeeded)
    twins.reset(seed=0)
    fix(twins, reward=np.nan)
    assert "env_step_passive_checker" in twins.names_called()
    twins.play(4)
    twins.both(lambda env: setattr(env.env, "_has_reset", False))
    assert isinstance(twins.step(may_fail=True), gymnasium.error.ResetNeeded)


@pytest.mark.parametrize("kind", [wrappers.OrderEnforcing, wrappers.PassiveEnvChecker])
def test_a_check_is_not_skipped_once_its_class_is_patched(kind, monkeypatch):
    twins = started(like_make)
    monkeypatch.setattr(kind, "step", lambda self, action: self.env.step(action * 0 + 7))
    for _ in range(2):
        assert twins.step()[4]["action"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("limit", [2.5, np.int64(3), np.inf, None])
def test_a_time_limit_may_be_of_any_type(limit):
    twins = started(like_make)
    twins.both(lambda env: setattr(env, "_max_episode_steps", limit))
    for _ in range(4):
        twins.step(may_fail=limit is None)


@pytest.mark.parametrize("wrap", [like_make, wrappers.NormalizeObservation, *USE_THE_REWARD])
@pytest.mark.parametrize(
    "result", [None, (np.zeros(5), 1.0, False, {}), (np.zeros(5), 1.0, 2.0, True, False, {})]
)
def test_a_result_of_another_length_has_the_same_effect(wrap, result):
    twins = started(wrap)
    fix(twins, result=result)
    twins.step(may_fail=True)


@pytest.mark.parametrize("wrap", USE_THE_REWARD)
def test_odd_rewards_and_flags(wrap):
    for reward in REWARDS:
        twins = started(wrap)
        for terminated in (False, np.False_, 0, np.array([False, True]), np.True_, 1):
            fix(twins, reward=reward, terminated=terminated)
            twins.step(may_fail=True)


def test_episode_statistics_refuse_to_overwrite_a_record():
    twins = started(wrappers.RecordEpisodeStatistics)
    twins.both(lambda env: setattr(env, "_stats_key", "action"))
    fix(twins, terminated=True)
    assert isinstance(twins.step(may_fail=True), AssertionError)


def test_our_monitor_adds_up_an_episode_without_python(monkeypatch):
    twins = started(monitor)
    twins.play(40)
    assert len(twins.fast.recorder.recent) == twins.ends > 0
    fix(twins, terminated=False)
    assert "EpisodeCounter.add" not in twins.names_called()
    monkeypatch.setattr(EpisodeCounter, "add", lambda self, reward: setattr(self, "total", 5.0))
    twins.play(1)
    assert twins.fast.recorder.total == 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_clipping_odd_actions(dtype):
    twins = started(wrappers.ClipAction, dtype=dtype)
    for number in ODD_NUMBERS:
        for kind in (np.float16, np.float32, np.float64, ">f8"):
            with np.errstate(over="ignore"):
                twins.step(np.full(3, number).astype(kind))
    for action in ([2, -2, 0.5], np.array([2, -2, 0]), 3.0, np.ones(1), np.ones((2, 3)), np.ones(2), "up"):
        twins.step(action, may_fail=True)
    twins.both(lambda env: env.step(np.arange(6.0)[::2]))


@pytest.mark.parametrize("wrap", [wrappers.ClipAction, wrappers.FlattenObservation, CLIP_REWARD])
@pytest.mark.parametrize("replace_first", [True, False])
def test_gymnasiums_own_function_may_be_replaced(wrap, replace_first):
    def replaced(env):
        env.func = np.negative
        return env

    twins = started(lambda env: replaced(wrap(env)) if replace_first else wrap(env))
    twins.both(replaced)
    twins.play(10)


class OwnSpace(gymnasium.Wrapper):
    @property
    def action_space(self):
        return Box(-0.1, 0.1, (3,))


def test_clipping_follows_the_space_that_the_wrapper_reads():
    twins = started(lambda env: wrappers.ClipAction(like_make(env)))
    changes = (
        lambda env: env.unwrapped.action_space.high.fill(0.7),
        lambda env: env.unwrapped.action_space.low.fill(0.8),
        lambda env: setattr(env.unwrapped, "action_space", Box(-0.5, 0.5, (3,), np.float64)),
        lambda env: setattr(env.env.env, "env", OwnSpace(env.env.env.env)),
        lambda env: setattr(env.env, "action_space", Box(-0.2, 0.2, (3,))),
        lambda env: setattr(env, "env", env.unwrapped),
    )
    for change in changes:
        twins.both(change)
        twins.play(4)


@pytest.mark.parametrize("wrap", [wrappers.FlattenObservation, wrappers.NormalizeObservation])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_odd_states(wrap, dtype):
    grid = np.arange(6).reshape(2, 3)
    states = [grid, grid.tolist(), np.asfortranarray(grid, dtype), grid.astype(">f4"), grid[0].astype(dtype)]
    states += [grid.astype(kind) for kind in (np.float16, np.float32, np.float64, np.uint8)]
    with np.errstate(over="ignore"):
        states += [np.full((2, 3), number).astype(dtype) for number in ODD_NUMBERS]
    for state in states:
        twins = started(wrap, dtype=dtype, shape=(2, 3))
        fix(twins, state=state)
        twins.play(2)
        assert twins.step()[0] is not state
        twins.reset()


def test_normalizing_a_state_without_axes():
    started(wrappers.NormalizeObservation, shape=()).play(5)


@pytest.mark.parametrize("other", [Box(0, 9, (2, 2), np.int64), Discrete(5)])
def test_flattening_a_dict(other):
    def in_dict(env):
        space = Dict(z=env.observation_space, a=other)
        value = np.full(other.shape, 3)[()]
        return wrappers.TransformObservation(env, lambda state: {"z": state, "a": value}, space)

    twins = started(
        lambda env: wrappers.FlattenObservation(wrappers.FilterObservation(in_dict(env), ["z", "a"]))
    )
    assert has_kernel(twins.fast.env)
    assert ("_flatten_dict" in twins.names_called()) == isinstance(other, Discrete)


class CappedCount(utils.RunningMeanStd):
    def update_from_moments(self, *moments):
        super().update_from_moments(*moments)
        self.count = min(self.count, 2.0)


def _statistics(env):
    return getattr(env, "obs_rms", None) or env.return_rms


NORMALIZERS = [wrappers.NormalizeObservation, wrappers.NormalizeReward]
CHANGES = {
    "frozen": lambda env: setattr(env, "update_running_mean", False),
    "frozen by a number": lambda env: setattr(env, "update_running_mean", 0),
    "a precise epsilon": lambda env: setattr(env, "epsilon", np.float64(0.1)),
    "a coarse gamma": lambda env: setattr(env, "gamma", np.float32(0.9)),
    "a whole gamma": lambda env: setattr(env, "gamma", 1),
    "a whole count": lambda env: setattr(_statistics(env), "count", 5),
    "a precise count": lambda env: setattr(_statistics(env), "count", np.float64(5.1)),
    "a large count": lambda env: setattr(_statistics(env), "count", 123456789.0001),
    "a precise mean": lambda env: setattr(_statistics(env), "mean", np.float64(_statistics(env).mean)),
    "a negative variance": lambda env: setattr(_statistics(env), "var", _statistics(env).var * 0 - 1e9),
    "a subclass": lambda env: setattr(_statistics(env), "__class__", CappedCount),
    "another update": lambda env: setattr(_statistics(env), "update", lambda batch: None),
}


@pytest.mark.parametrize("wrap", NORMALIZERS)
@pytest.mark.parametrize("change", CHANGES)
def test_normalizing_follows_a_change(wrap, change):
    twins = started(wrap)
    twins.both(CHANGES[change])
    twins.play(15)


@pytest.mark.parametrize("wrap", NORMALIZERS)
@pytest.mark.parametrize("patch_first", [True, False])
def test_normalizing_follows_a_patch_of_the_running_mean(wrap, patch_first, monkeypatch):
    twins = None if patch_first else started(wrap)
    monkeypatch.setattr(utils.RunningMeanStd, "update", lambda self, batch: setattr(self, "count", -1.0))
    if patch_first:
        twins = Twins(lambda: wrap(Noise()))
        twins.reset(seed=0)
    twins.play(2)
    assert _statistics(twins.fast).count == -1


def test_a_running_mean_that_computes_something_else_fails_the_trial(monkeypatch):
    monkeypatch.setattr(trial, "_faults", {})
    monkeypatch.setattr(np, "square", np.abs)
    missing = dict(missing_kernels(wrappers.NormalizeReward(PendulumEnv())))
    assert "computes something else" in missing["NormalizeReward"]


@pytest.mark.parametrize("bounds", [(None, 0), (-1, None), (np.float32(-0.1), np.float32(0.1)), (0.5, 0.5)])
def test_clipping_rewards_to_other_bounds(bounds):
    started(lambda env: wrappers.ClipReward(env, *bounds)).play(20)


def test_steps_and_their_errors_leak_nothing():
    env = accelerate(monitor(wrappers.ClipReward(cleanrl(Noise()), -1, 1)))
    action = np.array([0.5, 2, -1], np.float32)

    def play():
        for count in range(300):
            env.unwrapped.fixed = {"result": (1, 2)} if count % 7 == 6 else {}
            if count % 5 == 0:
                env.reset(seed=0)
            try:
                if any(env.step(action * (count % 3))[2:4]):
                    env.reset()
            except ValueError:
                continue
        for layer in layers(env):
            for name in vars(layer).keys() & {"time_queue", "return_queue", "length_queue"}:
                getattr(layer, name).clear()
        held = [each for layer in layers(env) for each in (layer, vars(layer), layer.step)]
        return live_blocks(), list(map(sys.getrefcount, held))

    play()
    (blocks, references), (later_blocks, later_references) = play(), play()
    assert later_blocks - blocks < 30 and later_references == references  # 42 of the steps raise
