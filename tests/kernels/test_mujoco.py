"""An accelerated MuJoCo env beside a plain one, with whatever may happen between two steps."""

import copy
import pickle
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import hopper_v5, humanoid_v5

from deeprl_tasks.kernels import accelerate, has_kernel, missing_kernels, trial
from deeprl_tasks.kernels.mujoco import _compiled, planar
from deeprl_tasks.kernels.trial import fingerprint
from tests.tasks.mujoco.comparing import NAMES, random_options

_READABLE = ("time", "qpos", "qvel", "ctrl", "qacc_warmstart", "xpos", "cacc", "cfrc_int", "cfrc_ext")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """MuJoCo writes its warnings to a file in the working directory."""
    monkeypatch.chdir(tmp_path)


def bare(name, **options):
    return gymnasium.make(gymnasium.spec(name), **options).unwrapped


class Pair:
    """Gives each command to both envs, and checks that they answer and end up alike."""

    def __init__(self, name, **options):
        self.plain, self.fast = bare(name, **options), accelerate(bare(name, **options))
        assert has_kernel(self.fast)
        self.generator = np.random.default_rng(0)
        self.both(lambda env: env.reset(seed=1))

    def both(self, command):
        outcomes = []
        for env in (self.plain, self.fast):
            try:
                result = command(env)
            except Exception as error:
                result = error
            shown = repr(result) if isinstance(result, Exception) else result
            fields = [getattr(env.data, each) for each in _READABLE]
            outcomes.append(fingerprint([shown, env.np_random, fields]))
        assert outcomes[0] == outcomes[1]
        return result

    def action(self):
        dtype = (np.float32, np.float64)[self.generator.integers(2)]
        return self.generator.normal(0, 1, self.plain.action_space.shape).astype(dtype)

    def step(self, action=None):
        action = self.action() if action is None else action
        return self.both(lambda env: env.step(action))

    def play(self, steps):
        for _ in range(steps):
            _, _, terminated, _, _ = self.step()
            if terminated:
                self.both(lambda env: env.reset())


def other_model(env):
    env.model = mujoco.MjModel.from_xml_path(env.fullpath)
    env.model.opt.timestep *= 0.9
    other_data(env)


def other_data(env):
    env.data = mujoco.MjData(env.model)
    mujoco.mj_forward(env.model, env.data)


def heavier(env):
    env.model.body_mass[1:] *= np.linspace(1, 1.3, env.model.nbody - 1)


def take_options(env, donor):
    vars(env).update({name: value for name, value in vars(donor).items() if name.startswith("_")})
    env.frame_skip, env.np_random = donor.frame_skip, np.random.default_rng(3)


@pytest.mark.parametrize("name", NAMES)
def test_anything_may_change_between_two_steps(name):
    pair = Pair(name)
    donors = [bare(name, **random_options(name, seed, seed)) for seed in range(3)]
    changes = [
        *(other_model, other_data, heavier),
        *(lambda env, donor=donor: take_options(env, donor) for donor in donors),
        lambda env: setattr(env, "frame_skip", np.int64(3)),
        lambda env: setattr(env.model.opt, "timestep", env.model.opt.timestep * 0.8),
        lambda env: setattr(env, "init_qpos", env.init_qpos + 0.01),
        lambda env: setattr(env, "_terminate_when_unhealthy", 0),
        lambda env: env.set_state(env.data.qpos + 0.05, env.data.qvel + 12),
        lambda env: env.reset(),
        lambda env: env.reset(seed=7, options={}),
    ]
    for choice in pair.generator.permutation(2 * len(changes)) % len(changes):
        pair.play(4)
        assert not isinstance(pair.both(changes[choice]), Exception)
    pair.play(4)
    assert has_kernel(pair.fast)


@pytest.mark.parametrize("name", NAMES)
def test_the_usual_step_is_the_kernels_own_and_its_arrays_are_fresh(name):
    pair = Pair(name)
    first = pair.fast.step.function(pair.action())
    kept = fingerprint(first)
    assert pair.fast.step.function(pair.action()) is not NotImplemented
    pair.fast.reset()
    assert fingerprint(first) == kept


@pytest.mark.parametrize("name", ["Ant-v4", "HalfCheetah-v4", "Hopper-v5", "InvertedPendulum-v5"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unusual_actions(name):
    pair = Pair(name)
    usual = pair.action()
    for action in (
        *(usual.tolist(), tuple(usual), usual.astype(np.float16), usual.astype(int), usual.astype(">f8")),
        *(usual[::-1], np.repeat(usual, 2)[::2], usual.view(np.ma.MaskedArray)),
        *(np.full_like(usual, value) for value in (np.nan, -np.inf, 1e30, 1e12, 1e-30, -0.0)),
    ):
        assert len(pair.step(action)) == 5
        pair.play(1)
    assert len(pair.both(lambda env: env.step(env.data.ctrl))) == 5
    for action in (usual[None], usual[1:], np.tile(usual, 2), usual[0], 0):
        with pytest.raises(ValueError, match="Action dimension mismatch"):
            raise pair.step(action)


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [
        ("Hopper-v5", "_healthy_state_range", (-np.arange(3, 13), 9)),
        ("Hopper-v4", "_healthy_state_range", (np.float32(-2), np.float32(2))),
        ("Hopper-v4", "_healthy_state_range", (-2.0, 2.0)),
        ("Walker2d-v5", "_healthy_reward", 2),
        ("Walker2d-v5", "_reset_noise_scale", np.float32(0.01)),
        ("Ant-v5", "_contact_force_range", (0.0, 5)),
        ("Ant-v5", "_contact_force_range", (None, 1.0)),
        ("Humanoid-v5", "_include_cvel_in_observation", 1),
    ],
)
def test_unusual_options(name, attribute, value):
    pair = Pair(name)
    pair.both(lambda env: setattr(env, attribute, value))
    pair.play(30)


@pytest.mark.parametrize("name", ["Ant-v5", "Ant-v4", "Hopper-v5", "InvertedPendulum-v4"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_state_that_is_not_finite_ends_the_episode(name):
    pair = Pair(name)
    pair.both(lambda env: setattr(env, "frame_skip", 0))  # a frame would make MuJoCo reset its data
    pair.both(lambda env: env.data.qvel.put(1, np.nan))
    assert pair.step()[2] is True


@pytest.mark.parametrize("method", ["control_cost", "_get_obs", "do_simulation", "set_state", "reset_model"])
def test_a_method_that_is_replaced_later_is_called(method):
    pair, calls = Pair("Hopper-v5"), []

    def replace(env):
        own = getattr(env, method)
        setattr(env, method, lambda *arguments: calls.append(env) or own(*arguments))

    pair.both(replace)
    pair.play(40)
    assert calls.count(pair.fast) == calls.count(pair.plain) > 0


def test_a_replaced_centre_of_mass_is_used(monkeypatch):
    pair = Pair("Humanoid-v5")
    pair.play(1)
    monkeypatch.setattr(humanoid_v5, "mass_center", lambda model, data: data.qpos[1:3].copy())
    pair.play(1)
    pair.both(lambda env: env.data.qpos.put(1, 0.5))
    pair.play(1)
    monkeypatch.undo()
    pair.play(1)


def test_an_env_with_a_window_draws_each_step_and_reset():
    pair, drawn = Pair("Hopper-v4"), []
    pair.fast.render_mode, pair.fast.render = "human", lambda: drawn.append(1)
    pair.step()
    pair.both(lambda env: env.reset())
    assert len(drawn) == 2


def test_a_model_that_lacks_a_body_gives_gymnasiums_error():
    pair = Pair("Reacher-v5")
    model = mujoco.MjModel.from_xml_string(Path(pair.plain.fullpath).read_text().replace("fingertip", "tip"))
    pair.both(lambda env: vars(env).update(model=model, data=mujoco.MjData(model)))
    assert isinstance(pair.step(), KeyError)
    pair.both(other_model)
    pair.play(2)


@pytest.fixture
def set_callback():
    yield mujoco.set_mjcb_control
    mujoco.set_mjcb_control(None)


def test_callbacks_act_and_raise_as_without_the_kernel(set_callback):
    pair = Pair("Humanoid-v5")
    set_callback(lambda model, data: data.ctrl.put(0, -data.qvel[0]))
    pair.play(3)
    pair.both(lambda env: env.reset())
    assert pair.fast.data.ctrl[0] == -pair.fast.data.qvel[0] != 0
    set_callback(lambda model, data: 1 / 0)
    assert isinstance(pair.step(), ZeroDivisionError)


def test_the_trial_never_calls_a_callback(set_callback, monkeypatch):
    monkeypatch.setattr(trial, "_faults", {})
    env, calls = bare("Hopper-v5"), []
    set_callback(lambda model, data: calls.append(1))
    ((_, reason),) = missing_kernels(env)
    assert "callback" in reason and not calls


def test_mujocos_errors_are_exceptions_and_its_timers_stop_only_during_a_step():
    pair = Pair("Hopper-v5")
    timer = pair.fast.data.timer[mujoco.mjtTimer.mjTIMER_STEP]
    pair.step()
    assert timer.duration == 0
    pair.both(lambda env: setattr(env.model.opt, "integrator", 99))
    assert isinstance(pair.step(), mujoco.FatalError)
    pair.fast.model.opt.integrator = 0
    mujoco.mj_step(pair.fast.model, pair.fast.data)
    assert timer.duration > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_its_own(duplicate):
    pair = Pair("Hopper-v4")
    original = pair.fast
    before = original.data.qpos.tolist()
    pair.plain, pair.fast = duplicate(pair.plain), duplicate(original)
    pair.both(lambda env: env.reset(seed=2))
    pair.play(5)
    assert original.data.qpos.tolist() == before


@pytest.mark.parametrize("name", ["Pusher-v5", "Hopper-v5"])
def test_the_trial_leaves_the_env_as_it_was(name, monkeypatch):
    monkeypatch.setattr(trial, "_faults", {})
    pair = Pair(name)
    pair.plain, pair.fast = bare(name), bare(name)
    pair.both(lambda env: env.reset(seed=3))
    trial._faults.clear()
    assert has_kernel(accelerate(pair.fast))
    pair.both(lambda env: (env.init_qpos, env.reset()))


class WithoutAWeight(planar._Hopper):
    """Right with the usual options, so only a trial with others finds it out."""

    def survival(self, healthy):
        return float(healthy), not healthy and self.env._terminate_when_unhealthy


class WithoutNoise(planar._Hopper):
    def noise(self):
        return [0 * part for part in super().noise()]


@pytest.mark.parametrize("rules", [planar._Walker, WithoutAWeight, WithoutNoise])
def test_wrong_rules_fail_the_trial(rules, monkeypatch):
    monkeypatch.setattr(trial, "_faults", {})
    monkeypatch.setattr(planar, "HOPPER", rules.kernel())
    ((name, reason),) = missing_kernels(hopper_v5.HopperEnv())
    assert name == "HopperEnv" and "computes something else" in reason


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_squares_are_added_in_numpys_order(dtype):
    generator = np.random.default_rng(0)
    for shape in [*range(140), (14, 6), (40, 6)] * 5:
        values = generator.normal(0, 3, shape).astype(dtype)
        assert fingerprint(_compiled.sum_of_squares(values)) == fingerprint(np.sum(np.square(values)))


@pytest.mark.parametrize(
    "bounds", [(-1.0, 1.0), (-np.inf, np.inf), (0.0, 1.0), (1.0, -1.0), (np.nan, 1.0), (-1, 1)]
)
def test_clipping_is_numpys(bounds):
    values = np.array([[np.nan, -np.inf, np.inf, -0.0], [0.0, 1.0, -1.0, 0.5]])
    assert fingerprint(_compiled.clipped(values, *bounds)) == fingerprint(np.clip(values, *bounds))


@pytest.mark.parametrize("module", [__name__, "a_notebook"])
def test_a_subclass_runs_its_own_step_without_timers(module):
    def step(env, action):
        state, reward, *rest = hopper_v5.HopperEnv.step(env, action)
        return state, 2 * reward, *rest

    kind = type("Doubled", (hopper_v5.HopperEnv,), {"step": step, "__module__": module})
    plain, fast = kind(), accelerate(kind())
    results = [[env.reset(seed=0), *map(env.step, np.eye(3))] for env in (plain, fast)]
    assert has_kernel(fast) and fingerprint(results[0]) == fingerprint(results[1])
    assert plain.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0
    assert fast.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration == 0
    with pytest.raises(ValueError, match="dimension"):
        fast.step(np.ones(4))
    mujoco.mj_step(fast.model, fast.data)
    assert fast.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0
