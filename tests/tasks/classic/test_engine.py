"""The batch engine on its own, through the interface that a pool uses."""

import functools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv, PendulumEnv

from deeprl_tasks import ClassicalControl, GymTask, accelerate, make
from deeprl_tasks.kernels.trial import fingerprint
from deeprl_tasks.monitor.recorder import pooled_recorders
from deeprl_tasks.tasks.engine import End, Outputs
from tests.tasks.classic.oracle import (
    ATTRIBUTES,
    CONTINUOUS,
    DISCRETE,
    NAMES,
    WIDE_STARTS,
    Oracle,
    build,
    draw_actions,
    same_bits,
)

PRECISIONS = [np.float16, np.float32, np.float64]


class PlainOutputs(Outputs):
    """Outputs outside a pool. The engine of classic control gives no infos and never fails."""

    set_info = info_columns = fail = None

    def __init__(self, states):
        self.states, self.terminal_states, self.autoreset = states, states.copy(), True
        self.rewards, self.returns, self.final_returns = np.zeros((3, len(states)))
        self.lengths, self.final_lengths = np.zeros((2, len(states)), np.int64)
        self.ends = np.zeros(len(states), np.uint8)


def engine_for(tasks):
    for task in tasks:
        accelerate(task.env)
    states = np.array([task.reset(seed=row) for row, task in enumerate(tasks)])
    outputs = PlainOutputs(states)
    return tasks[0].pool_hooks().engine(tasks, outputs), outputs


class Pair:
    """An engine beside Gymnasium's envs."""

    def __init__(self, name, count=3, limit=40, options=None, attributes=(), **arguments):
        self.name = name
        self.tasks = [build(name, limit, **arguments) for _ in range(count)]
        self.oracles = [Oracle(name, limit, **arguments) for _ in range(count)]
        self.engine, self.outputs = engine_for(self.tasks)
        self.generator = np.random.default_rng(0)
        for row, (task, oracle) in enumerate(zip(self.tasks, self.oracles, strict=True)):
            oracle.reset(seed=row)
            oracle.options = options
            for core in (task.env.unwrapped, oracle.core):
                vars(core).update(attributes)
            assert self.engine.restore([row], [options])

    def play(self, steps, *dtypes):
        for step in range(steps):
            dtype = dtypes[step % len(dtypes)] if dtypes else np.float32
            self.step(draw_actions(self.generator, self.name, len(self.tasks), dtype))
        self.check_tasks()

    def step(self, actions, autoreset=True):
        out = self.outputs
        out.autoreset = autoreset
        self.engine.step(None, actions)
        for row, oracle in enumerate(self.oracles):
            state, reward, end = oracle.step(actions[row], autoreset)
            assert same_bits(self.outputs.states[row], state)
            assert same_bits(self.outputs.rewards[row], reward)
            assert bool(out.ends[row]) == (end is not None)
            if end is not None:
                assert same_bits(self.outputs.terminal_states[row], end[0])
                assert (out.final_returns[row], out.final_lengths[row]) == end[1:3]
                assert (
                    End.TERMINATED in End(out.ends.item(row)),
                    End.TRUNCATED in End(out.ends.item(row)),
                ) == oracle.flags

    def check_tasks(self):
        for row, (task, oracle) in enumerate(zip(self.tasks, self.oracles, strict=True)):
            self.engine.save([row])
            core = task.env.unwrapped
            assert fingerprint(core.state) == fingerprint(oracle.core.state)
            assert fingerprint(core.np_random) == fingerprint(oracle.core.np_random)
            assert task.env.get_wrapper_attr("_elapsed_steps") == oracle.env._elapsed_steps
            for name in ("last_u", "steps_beyond_terminated"):
                assert repr(getattr(core, name, None)) == repr(getattr(oracle.core, name, None))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, int) for name in DISCRETE), *((name, dtype) for name in CONTINUOUS for dtype in PRECISIONS)],
)
def test_episodes_equal_gymnasiums_bit_for_bit(name, dtype, wide):
    pair = Pair(name, limit=30, options=WIDE_STARTS[name]) if wide else Pair(name, limit=500)
    pair.play(1100, dtype)
    assert all(len(oracle.episodes) >= 2 for oracle in pair.oracles)


@pytest.mark.parametrize("name", NAMES)
def test_a_task_is_as_if_it_had_taken_every_step(name):
    pair = Pair(name, limit=7, options=WIDE_STARTS[name])
    for _ in range(40):
        pair.play(1, PRECISIONS[pair.generator.integers(3)])
        assert pair.engine.restore([1], [WIDE_STARTS[name]])


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.filterwarnings("ignore:overflow")
def test_extreme_actions(name, dtype):
    pair = Pair(name, count=1)
    tiny = np.finfo(dtype).smallest_subnormal
    for action in (0.0, -0.0, tiny, -300 * tiny, 1e-3, 1, -1, 2, 1.0005, 60000, -math.inf, math.inf):
        pair.step(np.array([[action]], dtype))
    pair.engine.step(None, np.array([[math.nan]], dtype))
    assert np.isnan(pair.outputs.states).all()
    assert np.isnan(pair.oracles[0].step(np.array([math.nan], dtype))[0]).all()


@pytest.mark.parametrize("name", ATTRIBUTES)
@pytest.mark.parametrize("seed", range(3))
def test_changed_numbers_are_honoured(name, seed):
    core, generator = Oracle(name, 1).core, np.random.default_rng(seed)
    attributes = {key: getattr(core, key) * generator.uniform(0.3, 1.3) for key in ATTRIBUTES[name].split()}
    Pair(name, limit=20, options=WIDE_STARTS[name], attributes=attributes).play(300, *PRECISIONS)


@pytest.mark.parametrize(
    ("name", "arguments", "attributes"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True}, {}),
        ("CartPole-v1", {}, {"kinematics_integrator": "semi-implicit", "gravity": np.float64(3.7)}),
        ("CartPole-v1", {}, {"state": (0.1, 0, 0.0, np.float64(0.2))}),
        ("Pendulum-v1", {"g": 9.81, "render_mode": "rgb_array"}, {"m": 2, "max_torque": 1}),
        ("MountainCar-v0", {"goal_velocity": 0.002}, {}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.002}, {"max_speed": 0.004}),
        ("Acrobot-v1", {}, {"book_or_nips": "nips", "torque_noise_max": 0.4, "AVAIL_TORQUE": (-2, 0.5, 3)}),
    ],
)
def test_variants_are_honoured(name, arguments, attributes):
    Pair(name, options=WIDE_STARTS[name], attributes=attributes, **arguments).play(400, *PRECISIONS)


def test_without_autoreset_a_task_stays_where_it_fell():
    pair = Pair("CartPole-v1", count=1)
    while not pair.outputs.ends[0]:
        pair.step(np.array([1]), autoreset=False)
    pair.check_tasks()
    assert pair.tasks[0].env.unwrapped.steps_beyond_terminated == 0


def test_storing_keeps_what_the_engine_has_not_touched():
    pair = Pair("CartPole-v1", count=2)
    pair.play(1)
    pair.tasks[0].env.unwrapped.state = state = [0.0, 0.0, 0.0, 0.0]
    pair.engine.step([1], np.array([0]))
    pair.engine.save([0])
    assert pair.tasks[0].env.unwrapped.state is state


def test_a_monitor_carries_on_from_the_engines_counts(tmp_path):
    with pooled_recorders():
        task = build("Pendulum-v1", 5, tmp_path)
    engine, outputs = engine_for([task])
    total = task.step(np.zeros(1))[1]
    assert engine.restore([0], [None])
    for _ in range(3):
        engine.step(None, np.zeros((1, 1)))
        total += outputs.rewards[0]
    engine.save([0])
    _, reward, _, info = task.step(np.zeros(1))
    assert (info["episode"]["r"], info["episode"]["l"]) == (total + reward, 5)


def test_a_monitor_that_writes_its_own_file_is_refused(tmp_path):
    engine, _ = engine_for([build("CartPole-v1", 5, tmp_path)])
    assert not engine.restore([0], [None])


def test_an_env_without_a_time_limit_plays_on():
    task = ClassicalControl(MountainCarEnv(), None)
    engine, outputs = engine_for([task])
    assert engine.restore([0], [None])
    for _ in range(300):
        engine.step(None, np.array([1]))
        assert not outputs.ends.any()


def test_rows_outside_the_batch_are_an_error():
    with pytest.raises(IndexError):
        Pair("CartPole-v1").engine.step([3], np.array([0]))


def on_core(**attributes):
    return lambda task: vars(task.env.unwrapped).update(attributes)


class SteeperCartPole(CartPoleEnv):
    pass


def replace_env(task, env):
    env.reset(seed=0)
    task.env = env


CHANGES = {
    "wrapped": lambda task: replace_env(task, gymnasium.wrappers.ClipReward(task.env, 0, 0.5)),
    "subclassed env": lambda task: replace_env(task, SteeperCartPole()),
    "another env": lambda task: replace_env(task, PendulumEnv()),
    "task's step": lambda task: setattr(task, "step", task.step),
    "task's reset": lambda task: setattr(task, "reset", task.reset),
    "wrapper's step": lambda task: setattr(task.env, "step", functools.partial(task.env.step)),
    "core's reset": on_core(reset=print),
    "window": on_core(render_mode="human"),
    "float32 number": on_core(gravity=np.float32(9.8)),
    "array for a number": on_core(gravity=np.array([9.8])),
    "float32 state": on_core(state=np.zeros(4, np.float32)),
    "short state": on_core(state=np.zeros(3)),
    "no state": on_core(state=None),
    "legacy generator": on_core(_np_random=np.random.RandomState(0)),
    "text for a time limit": lambda task: setattr(task.env, "_max_episode_steps", "9"),
    "other actions": lambda task: setattr(task, "action_space", gymnasium.spaces.Discrete(5)),
    "seed for the next reset": lambda task: task.seed(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_the_engine_would_miss_is_refused(change):
    pair = Pair("CartPole-v1", count=2)
    CHANGES[change](pair.tasks[0])
    assert not pair.engine.restore([0], [None])
    assert pair.engine.restore([1], [None])


@pytest.mark.parametrize(
    ("name", "attributes", "options"),
    [
        ("CartPole-v1", {}, {"low": 1, "high": 0}),
        ("CartPole-v1", {}, {"low": "a little"}),
        ("CartPole-v1", {}, {"high": math.inf}),
        ("Pendulum-v1", {}, {"x_init": -1}),
        ("Pendulum-v1", {"l": 0}, None),
        ("Pendulum-v1", {"m": np.float64(1)}, None),
        ("Pendulum-v1", {"state": [0.0, 0.0]}, None),
        ("MountainCarContinuous-v0", {"power": np.float64(0.001)}, None),
        ("Acrobot-v1", {"AVAIL_TORQUE": [0.0, 1.0]}, None),
    ],
)
def test_values_that_are_errors_or_change_the_precision_are_refused(name, attributes, options):
    pair = Pair(name, count=1)
    on_core(**attributes)(pair.tasks[0])
    assert not pair.engine.restore([0], [options])


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_two_tasks_may_share_a_generator_of_any_kind(kind):
    pair = Pair("CartPole-v1", count=2)
    for cores in [task.env.unwrapped for task in pair.tasks], [oracle.core for oracle in pair.oracles]:
        cores[0].np_random = cores[1].np_random = np.random.Generator(kind(0))
    assert pair.engine.restore([0, 1], [None, None])
    pair.play(100)


def test_an_end_at_the_time_limit_has_both_flags():
    pair = Pair("CartPole-v1", count=1, limit=1, attributes={"x_threshold": 0})
    pair.play(1)
    assert pair.outputs.ends[0] == End.TERMINATED | End.TRUNCATED


@pytest.mark.parametrize("actions", [[3], [-1], [math.nan], [0, 0]])
def test_actions_that_the_pool_would_refuse_are_an_error(actions):
    with pytest.raises(ValueError, match="Expected"):
        Pair("Acrobot-v1", count=1).engine.step(None, np.array(actions))


def test_layers_without_their_kernels_are_refused():
    task = make("CartPole-v1")
    engine = task.pool_hooks().engine([task], PlainOutputs(np.array([task.reset(seed=0)])))
    assert not engine.restore([0], [None])
    accelerate(task.env)
    assert engine.restore([0], [None])


def test_gymnasiums_checker_first_does_its_checks():
    task = GymTask(gymnasium.make("CartPole-v1"))
    engine, _ = engine_for([task])
    assert not engine.restore([0], [None])
    task.step(0)
    task.step(0)
    assert engine.restore([0], [None])


def test_only_untouched_tasks_offer_the_engine(monkeypatch):
    class Mine(ClassicalControl):
        pass

    assert make("CartPole-v1").pool_hooks().engine is ClassicalControl().pool_hooks().engine is not None
    assert Mine().pool_hooks().engine is None
    assert GymTask("CartPole-v1").pool_hooks().engine is not None
    assert ClassicalControl("FrozenLake-v1").pool_hooks().engine is None
    assert ClassicalControl(render_mode="rgb_array_list").pool_hooks().engine is None

    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", functools.wraps(step)(lambda env, action: step(env, action)))
    assert ClassicalControl().pool_hooks().engine is None
