"""``normalize`` on one task, alone and inside a pool's workers."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from deeprl_tasks import GymTask, MultiTask, ParallelizedTask, PixelAtari, evaluate, load_results, make
from deeprl_tasks.normalizers import (
    EqualWidthBinner,
    ExpandDims,
    ImageNormalizer,
    MinMaxNormalizer,
    Normalizer,
    RescaleNormalizer,
    Reshape,
    RunningStatsNormalizer,
    SignNormalizer,
    normalize,
)
from tests.adapters.envs import Bare, Chatty, Counter, Lives


class Reaching(gymnasium.Env):
    def __init__(self):
        goals = spaces.Box(0, 100, (1,))
        self.observation_space = spaces.Dict(
            observation=spaces.Box(0, 10, (1,)),
            desired_goal=goals,
            achieved_goal=goals,
            mask=spaces.MultiBinary(1),
        )
        self.action_space = spaces.Discrete(1)
        self.goal = np.float32([50])

    def reset(self, *, seed=None, options=None):
        numbers = {"observation": 2, "desired_goal": 50, "achieved_goal": 10}
        return {key: np.float32([number]) for key, number in numbers.items()} | {"mask": np.int8([1])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def numbers(state):
    return {key: round(part.item(), 6) for key, part in state.items()}


@pytest.mark.parametrize(
    ("name", "states", "state_dim"),
    [
        ("MountainCar-v0", MinMaxNormalizer(), 2),
        ("CartPole-v1", MinMaxNormalizer(), 4),
        ("CartPole-v1", EqualWidthBinner(6), 4),
        ("CartPole-v1", [EqualWidthBinner(6), Reshape((2, 2))], (2, 2)),
        ("CartPole-v1", [RescaleNormalizer(-3), ExpandDims(0)], (1, 4)),
        ("CartPole-v1", RunningStatsNormalizer(clip=1), 4),
        ("CartPole-v1", SignNormalizer(), 4),
        ("CartPole-v1", lambda states: states[:, :2], 2),
        ("FrozenLake-v1", EqualWidthBinner(4), 4),
        ("FrozenLake-v1", [MinMaxNormalizer(), ExpandDims()], 1),
        ("Blackjack-v1", {0: EqualWidthBinner(5)}, (5, 11, 2)),
        ("Pong", ImageNormalizer(), (4, 84, 84)),
    ],
)
def test_states_are_in_the_reported_space(name, states, state_dim):
    with normalize(make(name), states=states) as task:
        assert task.state_dim == state_dim
        state = task.reset(seed=0)
        for _ in range(40):
            assert state in task.observation_space
            state, reward, done, _ = task.step(task.sample_action())
            assert state in task.observation_space and type(reward) is float
            state = task.reset() if done else state


def test_bounds_come_from_the_space_unless_given(caplog):
    task = normalize(GymTask(Counter()), states=MinMaxNormalizer(high=[None, 2]))
    assert task.observation_space == spaces.Box(0, 1, (2,))
    task.reset(options={"start": 4})
    assert task.step(1)[0].tolist() == [0.25, 0.5] and task.reset_info == {"start": 4}
    assert not caplog.text
    normalize(make("Hopper-v5"), states=MinMaxNormalizer()).close()
    assert "no finite bounds for 11 of the 11" in caplog.text


def test_a_seed_means_the_same_episodes_and_actions():
    plain, scaled = make("CartPole-v1"), normalize(make("CartPole-v1"), states=RescaleNormalizer(2))
    plain.seed(3)
    scaled.seed(3)
    for _ in range(2):
        assert_array_equal(2 * plain.reset(), scaled.reset())
    assert [plain.sample_action() for _ in range(20)] == [scaled.sample_action() for _ in range(20)]
    assert (scaled.name, scaled.max_steps, scaled.render().ndim) == ("CartPole-v1", 500, 3)


def test_goals_have_their_own_normaliser_and_bounds():
    shared = MinMaxNormalizer()
    task = normalize(GymTask(Reaching()), states=shared, goals=shared)
    assert numbers(task.reset()) == {"observation": 0.2, "desired_goal": 0.5, "achieved_goal": 0.1, "mask": 1}
    assert task.goal.tolist() == [0.5] and task.observation_space["desired_goal"] == spaces.Box(0, 1, (1,))
    task = normalize(GymTask(Reaching()), states=shared)
    assert numbers(task.reset()) == {"observation": 0.2, "desired_goal": 50, "achieved_goal": 10, "mask": 1}


def test_both_goals_share_running_statistics():
    task = normalize(GymTask(Reaching()), goals=RunningStatsNormalizer())
    assert numbers(task.reset()) == {"observation": 2, "desired_goal": 1, "achieved_goal": -1, "mask": 1}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_goal_attribute(pooled):
    def goal_of(normalizer, **attributes):
        env = Counter()
        vars(env).update(attributes)
        if not pooled:
            return normalize(GymTask(env), states=MinMaxNormalizer(), goals=normalizer).goal
        with normalize(ParallelizedTask(lambda: env, 1, processes=0), goals=normalizer) as tasks:
            return tasks.get_attr("goal")[0]

    assert goal_of(MinMaxNormalizer(0, 8), goal=[2, 4]).tolist() == [0.25, 0.5]
    assert goal_of(MinMaxNormalizer(), goal=[2, 4], goal_space=spaces.Box(0, 4, (2,))).tolist() == [0.5, 1]
    assert goal_of(MinMaxNormalizer(), goal=[2, 4]).tolist() == [2, 4]
    assert goal_of(MinMaxNormalizer(), goal=None) is None


def test_each_part_of_a_state_has_its_own_statistics():
    class Two(Reaching):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (2,))])

        def reset(self, *, seed=None, options=None):
            return (np.float32([1]), np.float32([2, 3])), {}

    normalizer = RunningStatsNormalizer()
    normalize(GymTask(Two()), states=normalizer).reset()
    assert [part["mean"] for part in normalizer.state_dict().values()] == [[1], [2, 3]]


def test_a_subclass_is_not_taught_by_the_probe_of_its_space():
    class Counting(Normalizer):
        rows = 0

        def __call__(self, values):
            self.rows += 0 if self.read_only else len(values)
            return values + self.rows

    assert normalize(Bare(), states=Counting()).reset().tolist() == [1, 1]


def test_episodes_keep_their_raw_returns(tmp_path):
    def task_fn():
        return normalize(GymTask(Lives()), rewards=SignNormalizer())

    task = task_fn()
    task.reset()
    assert task.step(0)[1] == 1
    assert evaluate(task, lambda states: [0], 2).returns.tolist() == [18, 18]
    while len(task.episode_results()) < 2:
        if task.step(0)[2]:
            task.reset()
    assert task.episode_results().returns.tolist() == [18, 18]
    with ParallelizedTask(task_fn, 2, tmp_path, processes=0) as tasks:
        assert evaluate(tasks, lambda states: [0, 0], 4).returns.tolist() == [18] * 4
    assert load_results(tmp_path).returns.tolist() == [18] * 4


def test_a_pool_reaches_through_to_the_env():
    with ParallelizedTask(lambda: normalize(GymTask(Reaching()), goals=MinMaxNormalizer()), 1) as tasks:
        tasks.set_attr("goal", [25])
        assert_allclose(tasks.get_attr("goal"), [[0.25]])
        assert tasks.call("get_wrapper_attr", "goal") == [[25]]


@pytest.mark.parametrize(
    "task_fn",
    [lambda: make("CartPole-v1"), lambda: make("LunarLander-v3"), lambda: PixelAtari("Breakout"), Bare],
    ids=["native", "replayed", "get_state", "bare"],
)
def test_a_snapshot_holds_the_statistics_in_the_workers(task_fn):
    def start(seed):
        def normalized():
            return normalize(task_fn(), states=RunningStatsNormalizer(), rewards=RunningStatsNormalizer())

        return ParallelizedTask(normalized, 2, seed=seed, processes=0)

    with start(0) as first, start(1) as second:
        first.reset()
        for _ in range(130):
            first.step(first.sample_actions())
        second.load_state_dict(first.state_dict())
        for _ in range(130):
            actions = first.sample_actions()
            for found, expected in zip(second.step(actions)[:3], first.step(actions)[:3], strict=True):
                assert_array_equal(found, expected)
        assert second.episode_results().returns.tolist() == first.episode_results().returns.tolist()


class SavingPendulum(GymTask):
    def get_state(self):
        return self.env.unwrapped.state, self.env._elapsed_steps

    def set_state(self, state):
        self.env.unwrapped.state, self.env._elapsed_steps = state


def saving_pendulum_with_signs():
    return normalize(SavingPendulum(gymnasium.make("Pendulum-v1")), rewards=SignNormalizer())


def test_a_pool_with_a_log_dir_logs_raw_returns_after_a_snapshot_of_one_without(tmp_path):
    def task_fn(log_dir):
        return make(f"{__name__}:saving_pendulum_with_signs", log_dir)

    def play(tasks):
        for _ in range(100):
            tasks.step([[0.0]])

    with ParallelizedTask(task_fn, 1, processes=0) as first:
        first.reset()
        play(first)
        snapshot = first.state_dict()
        play(first)
        (raw,) = first.episode_results().returns
    with ParallelizedTask(task_fn, 1, tmp_path, processes=0) as second:
        second.load_state_dict(snapshot)
        play(second)
    assert raw != -200
    assert_allclose(load_results(tmp_path).returns, [raw])


def test_misuse():
    task, running = GymTask(Counter()), RunningStatsNormalizer()
    for error, words, target, choices in [
        (TypeError, r"MinMaxNormalizer\(\)", task, {"states": MinMaxNormalizer}),
        (TypeError, "pool or a task", Counter(), {}),
        (TypeError, "MultiTask", MultiTask({"one": Counter}), {}),
        (ValueError, "no keys", task, {"states": {"a": SignNormalizer()}}),
        (ValueError, "does not fit", task, {"states": MinMaxNormalizer([0, 0, 0])}),
        (ValueError, "does not fit", task, {"states": Reshape(3)}),
        (ValueError, "one number", task, {"rewards": ExpandDims()}),
        (ValueError, "of their own", task, {"states": running, "rewards": running}),
        (ValueError, "keys among", GymTask(Chatty()), {"states": {"absent": SignNormalizer()}}),
        (TypeError, "Text", GymTask(Chatty()), {"states": {"parts": {1: SignNormalizer()}}}),
        (ValueError, "no Box", make("Blackjack-v1"), {"states": SignNormalizer()}),
        (ValueError, "Keep one", GymTask(Reaching()), {"states": {"desired_goal": abs}, "goals": abs}),
    ]:
        with pytest.raises(error, match=words):
            normalize(target, **choices)
