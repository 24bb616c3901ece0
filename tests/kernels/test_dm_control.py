"""dm_control's envs play the same with their kernels, whatever is done to them between two steps."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces, wrappers

from deeprl_tasks import accelerate
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import has_kernel, missing_kernels
from deeprl_tasks.kernels.trial import fingerprint
from tests.kernels.twins import Twins, names_called_by

suite = pytest.importorskip("dm_control.suite")
rewards = pytest.importorskip("dm_control.utils.rewards")
shimmy = pytest.importorskip("shimmy")
stand_ins = pytest.importorskip("deeprl_tasks.kernels.dm_control.stand_ins")

#: Its reset uploads the terrain to OpenGL.
DRAWS = {("quadruped", "escape"): pytest.mark.needs("OSMesa or EGL")}
ALL_TASKS = [pytest.param(*task, marks=DRAWS.get(task, ())) for task in suite.ALL_TASKS]


class Pair:
    """An ``Environment`` as it is and an accelerated one."""

    def __init__(self, domain="walker", task="walk", **options):
        allow_drawing_without_display()
        self.plain = suite.load(domain, task, {"random": 1}, **options)
        self.fast = accelerate(copy.deepcopy(self.plain))
        self.generator, self.ends = np.random.default_rng(0), 0
        self.size = self.plain.physics.model.nu

    def both(self, command):
        outcomes = []
        for env in (self.plain, self.fast):
            try:
                result = command(env)
            except (RuntimeError, TypeError, ValueError) as error:
                result = repr(error)
            data = env.physics.data.ptr
            held = data.time, data.qpos, data.qvel, data.ctrl, data.sensordata, env._step_count
            outcomes.append(fingerprint((result, held)))
        assert outcomes[0] == outcomes[1]
        return result

    def play(self, steps):
        for count in range(steps):
            action = self.generator.uniform(-1.1, 1.1, self.size).astype((np.float32, np.float64)[count % 2])
            self.ends += self.both(lambda env, action=action: env.step(action)).last()

    def uses_kernel(self):
        action = np.zeros(self.size)
        self.plain.step(action)
        return "Environment.step" not in names_called_by(lambda: self.fast.step(action))


@pytest.mark.slow
@pytest.mark.parametrize(("domain", "task"), ALL_TASKS)
def test_every_task_is_exact_over_more_than_an_episode(domain, task):
    pair = Pair(domain, task)
    pair.play(1020)
    assert pair.ends == (domain != "lqr") and pair.uses_kernel()
    pair.both(lambda env: env.reset())
    pair.play(5)


@pytest.mark.parametrize(
    ("domain", "task", "options"),
    [
        ("cartpole", "swingup", {"visualize_reward": True}),
        ("cheetah", "run", {"environment_kwargs": {"flat_observation": True}}),
        ("humanoid", "walk", {}),
        ("manipulator", "bring_peg", {}),
    ],
)
def test_short_episodes_are_exact(domain, task, options):
    pair = Pair(domain, task, **options)
    pair.both(lambda env: setattr(env, "_step_limit", 20))
    pair.play(50)
    assert pair.ends == 2 and pair.uses_kernel()
    assert np.array_equal(pair.plain.physics.model.mat_rgba, pair.fast.physics.model.mat_rgba)


def test_tolerance_has_dm_controls_bits_types_and_errors():
    generator = np.random.default_rng(0)
    odd = [0.0, 0.5, -0.25, np.inf, -np.inf, np.nan, 1e200]
    for _ in range(3000):
        x = np.where(generator.random(5) < 0.2, generator.choice(odd, 5), generator.normal(size=5))
        choices = (
            [x, x[0], x[1], x[::2], float(x[0]), x.clip(-9, 9).astype(np.float32), np.asarray(x[0])],
            [(0.0, 0.0), (-0.25, 0.5), (0, np.float32(0.1)), (np.float64(1), np.inf), (1, 0)],
            [0, 1, 0.7, np.float64(2.2), np.float32(0.3), -1],
            ["gaussian", "linear", "quadratic", "long_tail", "none"],
            [0, 0.1, 0.5, np.float32(0.3), 1],
        )
        arguments, outcomes = [each[generator.integers(len(each))] for each in choices], []
        for function in (rewards.tolerance, stand_ins.tolerance):
            try:
                with np.errstate(all="ignore"):
                    result = function(*arguments)
                outcomes.append(fingerprint((type(result), np.nan_to_num(result, nan=7))))
            except ValueError as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1], arguments


def test_names_give_the_same_elements_also_when_a_key_is_changed():
    pair = Pair()
    pair.play(3)
    names, places = ["torso", "left_foot"], [0, 2]
    for _ in range(2):
        pair.both(lambda env: (env.physics.named.data.xpos[names, "z"], env.physics.named.data.qpos[places]))
        pair.both(lambda env: [env.physics.named.data.xmat[1:, [each % 9, each // 9]] for each in range(81)])
        names.reverse()
        places.reverse()
    pair.both(lambda env: env.physics.named.data.qpos[[2, 0]].copy())
    with pytest.raises(KeyError):
        pair.fast.physics.named.data.xpos["tail"]


def double_control(physics, control):
    physics.data.ctrl[:] = 2 * control


CHANGES = {
    "a constant": lambda env, patch: patch(suite.walker, "_STAND_HEIGHT", 0.7),
    "tolerance": lambda env, patch: patch(rewards, "tolerance", lambda *_, **__: 0.25),
    "the class's reward": lambda env, patch: patch(type(env.task), "get_reward", lambda *_: 3.0),
    "the task's reward": lambda env, patch: patch(env.task, "get_reward", lambda _: 3.0),
    "the task's speed": lambda env, patch: patch(env.task, "_move_speed", 0),
    "the end": lambda env, patch: patch(env.task, "get_termination", lambda _: 0.0),
    "the task": lambda env, patch: patch(env, "_task", suite.walker.PlanarWalker(0, 1)),
    "a sensor": lambda env, patch: patch(type(env.physics), "torso_height", lambda _: np.float64(1)),
    "the control": lambda env, patch: patch(type(env.physics), "set_control", double_control),
    "the physics' step": lambda env, patch: patch(env.physics, "step", lambda count: None),
    "the order": lambda env, patch: patch(env.physics, "legacy_step", False),
    "the integrator": lambda env, patch: patch(env.physics.model.opt, "integrator", 1),
    "the model": lambda env, patch: env.physics.reload_from_xml_string(*suite.walker.get_model_and_assets()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_counts(change, monkeypatch):
    pair = Pair()
    pair.play(3)
    pair.both(lambda env: CHANGES[change](env, monkeypatch.setattr))
    pair.play(4)


HUMANOID_CHANGES = {
    "a constant": lambda env, patch: patch(suite.humanoid, "_STAND_HEIGHT", 2.5),
    "the speed": lambda env, patch: patch(env.task, "_move_speed", 0),
    "the state": lambda env, patch: patch(env.task, "_pure_state", True),
    "the observation": lambda env, patch: patch(env.task, "get_observation", lambda _: {}),
    "a sensor": lambda env, patch: patch(type(env.physics), "head_height", lambda _: np.float64(1)),
    "the model": lambda env, patch: env.physics.reload_from_xml_string(
        *suite.humanoid.get_model_and_assets()
    ),
}


@pytest.mark.parametrize("change", HUMANOID_CHANGES)
def test_a_change_to_the_humanoid_counts(change, monkeypatch):
    pair = Pair("humanoid")
    pair.play(3)
    pair.plain.step(np.zeros(21))
    assert "Physics.extremities" not in names_called_by(lambda: pair.fast.step(np.zeros(21)))
    pair.both(lambda env: HUMANOID_CHANGES[change](env, monkeypatch.setattr))
    pair.play(4)


CARTPOLE_CHANGES = {
    "the reward's kind": lambda env, patch: patch(env.task, "_sparse", True),
    "the reward": lambda env, patch: patch(env.task, "_get_reward", lambda *_, **__: 3.0),
    "a sensor": lambda env, patch: patch(type(env.physics), "angular_vel", lambda _: np.ones(1)),
    "the poles": lambda env, patch: env.physics.reload_from_xml_string(
        *suite.cartpole.get_model_and_assets(2)
    ),
}


@pytest.mark.parametrize("change", CARTPOLE_CHANGES)
def test_a_change_to_the_cartpole_counts(change, monkeypatch):
    pair = Pair("cartpole", "swingup")
    pair.play(30)
    pair.plain.step(np.zeros(1))
    assert "Physics.bounded_position" not in names_called_by(lambda: pair.fast.step(np.zeros(1)))
    pair.both(lambda env: CARTPOLE_CHANGES[change](env, monkeypatch.setattr))
    pair.play(4)


def test_odd_actions_and_a_diverging_physics_get_dm_controls_own_answers():
    pair = Pair()
    pair.play(2)
    for action in (0.5, [0.1] * 6, np.zeros(5), np.ones(6, int), np.full(6, np.nan), None):
        pair.both(lambda env, action=action: env.step(action))
    pair.both(lambda env: env.reset(seed=1))
    pair.both(lambda env: env.physics.data.qvel.fill(1e12))
    assert "PhysicsError" in pair.both(lambda env: env.step(np.zeros(6)))
    pair.play(2)


def test_a_profiled_physics_keeps_its_timers():
    from dm_control.mujoco import wrapper

    pair = Pair()
    pair.play(2)
    pair.fast.physics.enable_profiling()
    try:
        assert not pair.uses_kernel()
    finally:
        wrapper.enable_timer(False)
    assert pair.uses_kernel()


def test_no_module_class_or_other_env_is_changed():
    other, pair = suite.load("walker", "walk"), Pair()
    holders = (suite.walker, rewards, type(other), type(other.task), type(other.physics), other.task)
    before = [dict(vars(each)) for each in holders]
    pair.play(3)
    assert [dict(vars(each)) for each in holders] == before and rewards.tolerance is not stand_ins.tolerance
    assert type(other.physics.named.data.qpos) is not type(pair.fast.physics.named.data.qpos)
    assert has_kernel(pair.fast) and not has_kernel(pickle.loads(pickle.dumps(pair.fast)))


def test_a_task_of_the_users_keeps_its_own_code():
    env = suite.load("walker", "walk")
    env._task = type("Mine", (suite.walker.PlanarWalker,), {})(1)
    assert "suite" in dict(missing_kernels(env))["Environment"]


def as_in_papers(domain, task, scaled):
    from dm_control.suite.wrappers import action_scale

    env = suite.load(domain, task, {"time_limit": 0.3})
    env = shimmy.DmControlCompatibilityV0(action_scale.Wrapper(env, -2, 2) if scaled else env)
    return wrappers.TimeLimit(wrappers.RescaleAction(wrappers.FlattenObservation(env), -1.0, 1.0), 1000)


@pytest.mark.parametrize(
    "task", [("walker", "walk", False), ("cheetah", "run", True), ("stacker", "stack_2", False)]
)
def test_shimmys_env_is_exact_under_the_wrappers_of_papers(task):
    twins = Twins(partial(as_in_papers, *task))
    twins.reset(seed=3)
    twins.play(40)
    called = twins.names_called()
    assert twins.ends and not called & {"Environment.step", "DmControlCompatibilityV0.step", "_flatten_dict"}


def test_flattening_follows_a_changed_space():
    twins = Twins(partial(as_in_papers, "walker", "walk", False))
    twins.reset(seed=3)
    for part in (spaces.Box(-9, 9, (9,), np.float32), spaces.Box(-9, 9, (9,), np.float64)):
        twins.both(lambda env, part=part: env.unwrapped.observation_space.spaces.update(velocity=part))
        twins.play(2)


def test_the_trial_leaves_shimmys_frame_rate_alone(monkeypatch):
    monkeypatch.setattr("deeprl_tasks.kernels.trial._faults", {})
    env = accelerate(as_in_papers("cheetah", "run", False))
    assert has_kernel(env.unwrapped) and env.unwrapped.metadata["render_fps"] == 10
