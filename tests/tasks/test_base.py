"""Users' subclasses of BaseTask, in every shape that is allowed, alone and in a pool."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import BaseTask, GymTask, ParallelizedTask, TaskError, load_results
from tests.pool.envs import EpisodicLife, Lives, Sampler, Walk
from tests.pool.oracle import ByHand, assert_plays_like, assert_same, assert_step

cartpole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=15)
LAYOUTS = [{"processes": 0}, {"processes": 2, "start_method": "fork"}]


class Minimal(BaseTask):
    def __init__(self, log_dir=None):
        BaseTask.__init__(self)
        self.name = "mine"
        self.env = self.set_monitor(cartpole(), log_dir)
        self.state_dim, self.action_dim = 4, 2


class Unmonitored(BaseTask):
    def __init__(self):
        BaseTask.__init__(self)
        self.name, self.env, self.state_dim, self.action_dim = "mine", cartpole(), 4, 2


class StepThroughBase(Minimal):
    def step(self, action):
        return BaseTask.step(self, action)


class OwnStep(Minimal):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info["TimeLimit.truncated"] = not terminated
        return state, reward, terminated or truncated, info


class BareResetThroughBase(Minimal):
    def reset(self):
        return BaseTask.reset(self)


class BareOwnReset(Minimal):
    def reset(self):
        return self.env.reset()[0]


class KeywordResetThroughBase(Minimal):
    def reset(self, **keywords):
        return super().reset(**keywords)


class KeywordOwnReset(Minimal):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options)[0]


class OwnSeed(Minimal):
    def seed(self, random_seed):
        self.env.unwrapped.np_random = np.random.default_rng(random_seed)


class OwnEverything(OwnStep, BareOwnReset, OwnSeed):
    pass


SHAPES = [
    Minimal,
    Unmonitored,
    StepThroughBase,
    OwnStep,
    BareResetThroughBase,
    BareOwnReset,
    KeywordResetThroughBase,
    KeywordOwnReset,
    OwnSeed,
    OwnEverything,
]


class NoEnv(BaseTask):
    """It has no spaces either, and its actions are whatever the caller likes."""

    def __init__(self):
        BaseTask.__init__(self)
        self.name, self.state_dim, self.action_dim = "no env", 2, 1
        self.generator = np.random.default_rng()

    def seed(self, random_seed):
        self.generator = np.random.default_rng(random_seed)

    def reset(self):
        self.steps = 0
        return self.generator.random(2, np.float32)

    def step(self, action):
        self.steps += 1
        return self.generator.random(2, np.float32), 1, self.steps == 2, {"action": action}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_plays_like_its_env(shape):
    task, env = shape(), cartpole()
    assert (task.observation_space, task.action_space) == (env.observation_space, env.action_space)
    assert task.max_steps == 15
    task.seed(3)
    for seed in (3, None):
        assert_same(task.reset(), env.reset(seed=seed)[0])
        done = False
        while not done:
            state, reward, done, _ = task.step(1)
            expected = env.step(1)
            assert_same((state, reward, done), (*expected[:2], expected[2] or expected[3]))


@pytest.mark.parametrize("layout", LAYOUTS, ids=["inline", "fork"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sweep
def test_each_shape_plays_and_logs_in_a_pool(shape, layout, tmp_path):
    with ParallelizedTask(shape, 3, tmp_path, **layout) as pool:
        episodes = assert_plays_like(pool, cartpole, steps=40)
    assert load_results(tmp_path).games.tolist() == ["mine"] * episodes


@pytest.mark.parametrize("shape", [Minimal, BareResetThroughBase, KeywordResetThroughBase, KeywordOwnReset])
def test_a_pools_options_reach_the_env(shape):
    with ParallelizedTask(shape, 2, processes=0) as pool:
        assert (pool.reset(options={"low": 0.125, "high": 0.125}) == 0.125).all()


def test_options_that_a_reset_cannot_take_are_not_dropped_silently():
    with ParallelizedTask(BareOwnReset, 1, processes=0) as pool, pytest.raises(TaskError, match="options"):
        pool.reset(options={"low": 0})


@pytest.mark.parametrize("layout", LAYOUTS, ids=["inline", "fork"])
def test_a_task_without_an_env_in_a_pool(layout, tmp_path):
    alone = NoEnv()
    alone.seed(8)
    with ParallelizedTask(NoEnv, 3, tmp_path, seed=[7, 8, 9], **layout) as pool:
        assert (pool.name, pool.state_dim, pool.action_dim, pool.action_space) == ("no-env", 2, 1, None)
        assert len(pool.reset([])) == 0
        assert_same(pool.reset()[1], alone.reset())
        assert pool.observation_space == spaces.Box(-np.inf, np.inf, (2,), np.float32)
        actions = ["left", {"push": 99}, None]
        states, rewards, _, infos = pool.step(actions)
        assert_same((states[1], rewards), (alone.step(None)[0], np.ones(3)))
        assert [info["action"] for info in infos] == actions
        assert_same(pool.step(np.arange(3.0))[3][1]["terminal_observation"], alone.step(None)[0])
        assert pool.rollout(lambda states: states * 2, 4).actions.shape == (4, 3, 2)
        with pytest.raises(ValueError, match="3 actions"):
            pool.step([0])
        with pytest.raises(TypeError, match="action_space"):
            pool.sample_actions()
    assert load_results(tmp_path).lengths.tolist() == [2] * 9


def test_a_subclass_needs_no_constructor_of_its_own():
    class Constant(BaseTask):
        state_dim, action_dim = 1, 1

        def reset(self):
            return {"position": np.zeros(1), "parts": (1, np.ones(2, np.uint8)), "word": "a"}

    with ParallelizedTask(Constant, 2, processes=0) as pool:
        assert pool.name == "Constant"
        parts = (np.ones(2, np.int64), np.ones((2, 2), np.uint8))
        assert_same(pool.reset(), {"position": np.zeros((2, 1)), "parts": parts, "word": ("a", "a")})


class Halved(Minimal):
    """Shows two of CartPole's four numbers, and has three actions."""

    def __init__(self):
        super().__init__()
        self.state_dim, self.action_dim = 2, 3

    def reset(self):
        return BaseTask.reset(self)[:2].astype(np.float64)

    def step(self, action):
        state, *rest = BaseTask.step(self, action // 2)
        return state[:2].astype(np.float64), *rest


def test_an_envs_spaces_are_not_used_where_they_do_not_fit_the_dims():
    task, env = Halved(), cartpole()
    assert task.observation_space is None and task.action_space is None
    env.reset(seed=0)
    with ParallelizedTask(Halved, 1, processes=0, seed=[0]) as pool:
        pool.reset()
        assert_same(pool.step([2])[0][0], env.step(1)[0][:2].astype(np.float64))


def test_a_tasks_own_spaces_win():
    class Declared(Halved):
        observation_space = spaces.Box(-9, 9, (2,), np.float16)
        action_space = spaces.Discrete(3)

    with ParallelizedTask(Declared, 2, processes=0) as pool:
        assert pool.reset().dtype == pool.step([2, 0])[0].dtype == np.float16
        with pytest.raises(ValueError, match="0 to 2"):
            pool.step([3, 0])


def test_a_step_that_is_replaced_on_the_instance_is_used():
    def task_fn():
        task = Minimal()
        task.step = lambda action: BaseTask.step(task, 1 - action)
        return task

    plain = ByHand(cartpole())
    with ParallelizedTask(task_fn, 1, processes=0) as pool:
        pool.reset(seed=[0])
        plain.reset(0)
        assert_step(pool.observation_space, pool.step([0]), [plain.step(1)])


def test_a_task_without_an_env_says_what_it_must_define():
    with BaseTask() as task:
        for method in ("reset", "render", "get_state"):
            with pytest.raises(NotImplementedError, match=method):
                getattr(task, method)()
        with pytest.raises(NotImplementedError, match="step"):
            task.step(0)


@pytest.mark.parametrize(
    ("space", "dims"),
    [
        (spaces.Box(0, 1, (3,)), 3),
        (spaces.Box(0, 1, (2, 3, 4)), (2, 3, 4)),
        (spaces.Discrete(5, start=2), 5),
        (spaces.MultiDiscrete([4, 4]), 2),
        (spaces.MultiBinary(6), 6),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (2, 2))), {"a": 2, "b": (2, 2)}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))]), (2, 3)),
        (spaces.Text(3), None),
    ],
)
def test_dims_are_plain_values(space, dims):
    task = GymTask(Sampler(space, space))
    assert_same((task.state_dim, task.action_dim), (dims, dims))


def test_a_lone_task_copies_what_its_env_reuses():
    task, plain = GymTask(Walk()), ByHand(Walk(), autoreset=False)
    found = [task.reset(seed=1), *(task.step(0)[0] for _ in range(3))]
    assert_same(found, [plain.reset(1), *(plain.step(0)[0] for _ in range(3))])


def test_seed_waits_for_the_next_reset():
    task, env = GymTask(Walk()), Walk()
    task.reset(seed=1)
    env.reset(seed=1)
    task.seed(2)
    assert_same(task.step(0)[0], env.step(0)[0])
    assert_same(task.reset(), env.reset(seed=2)[0])
    assert_same(task.reset(), env.reset()[0])


@pytest.mark.parametrize("seed", [-1, 0.5, "1", True])
def test_a_bad_seed_is_refused(seed):
    for use in (Minimal().seed, lambda seed: Minimal().reset(seed=seed)):
        with pytest.raises((ValueError, TypeError), match="seed"):
            use(seed)


def test_a_discrete_action_is_one_whole_number_in_range():
    task = GymTask(Sampler(spaces.Discrete(2), spaces.Discrete(3, start=-1)))
    task.reset()
    for action in (1, np.int8(1), np.array(1), np.array([1]), 1.0):
        assert_same(task.step(action)[3]["action"], 1)
    for action in (2, -2, 0.5, np.nan, [0, 0], "1", None):
        with pytest.raises(ValueError, match="-1 to 1"):
            task.step(action)


def test_set_monitor_without_a_folder_leaves_the_env_alone():
    env = cartpole()
    assert Minimal().set_monitor(env, None) is env


def test_a_lost_life_ends_no_episode(tmp_path):
    task, ends = GymTask(EpisodicLife(Lives()), tmp_path), []
    for _ in range(3):
        task.reset()
        task.step(0)
        _, _, done, info = task.step(0)
        ends.append((done, task.game_continues, "episode" in info))
    assert ends == [(True, True, False), (True, True, False), (True, False, True)]
    assert load_results(tmp_path).lengths.tolist() == [6]
