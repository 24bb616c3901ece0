"""Envs of old Gym: 0.26 itself, and the earlier style with ``seed()`` and a four-value ``step``."""

import gym
import gymnasium
import numpy as np
import pytest

from deeprl_tasks import BaseTask, GymTask, ParallelizedTask, load_results, make
from tests.pool.oracle import assert_plays_like, assert_same
from tests.pool.scripts import run_script


class FourValues:
    """CartPole with the interface of Gym 0.21 and before."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self._cartpole = todays()

    def seed(self, seed=None):
        self._cartpole.unwrapped.np_random = np.random.default_rng(seed)
        return [seed]

    def reset(self):
        return self._cartpole.reset()[0]

    def step(self, action):
        state, reward, terminated, truncated, _ = self._cartpole.step(action)
        return (
            state,
            reward,
            terminated or truncated,
            {"TimeLimit.truncated": not terminated} if truncated else {},
        )

    def render(self, mode="human"):
        return np.zeros((2, 2, 3), np.uint8) if mode == "rgb_array" else None


class OldWrapper:
    """Forwards attributes and keywords, as Gym's wrappers did."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)

    def step(self, action):
        return self.env.step(action)


class UsersTask(BaseTask):
    """A task as agents wrote them for old Gym."""

    def __init__(self, log_dir=None):
        BaseTask.__init__(self)
        self.name = "CartPole-v0"
        self.env = FourValues()
        self.action_dim = self.env.action_space.n
        self.state_dim = self.env.observation_space.shape[0]
        self.env = self.set_monitor(self.env, log_dir)

    def reset(self):
        return self.env.reset()

    def step(self, action):
        return self.env.step(action)

    def seed(self, random_seed):
        return self.env.seed(random_seed)


def todays():
    return gymnasium.make("CartPole-v1", max_episode_steps=15)


def last_gym():
    # Its env checker, and nothing else here, needs numpy 1.
    return gym.make("CartPole-v1", max_episode_steps=15, disable_env_checker=True)


OLD_ENVS = [FourValues, lambda: OldWrapper(FourValues()), last_gym]


@pytest.mark.parametrize("env_fn", OLD_ENVS, ids=["four values", "wrapped", "0.26"])
def test_an_old_env_plays_and_logs_like_todays(env_fn, tmp_path):
    with GymTask(env_fn(), tmp_path) as task, GymTask(todays()) as expected:
        assert_same((task.state_dim, task.action_dim), (4, 2))
        assert task.action_space == expected.action_space
        for seed, actions in [(0, [0, 1] * 9), (None, [0] * 18)]:
            assert_same(task.reset(seed=seed), expected.reset(seed=seed))
            for action in actions:
                *found, info = task.step(action)
                *wanted, wanted_info = expected.step(action)
                assert_same(found, wanted)
                if found[2]:
                    break
            assert info["TimeLimit.truncated"] is wanted_info["TimeLimit.truncated"] is (seed == 0)
    assert load_results(tmp_path).lengths.tolist() == [15, info["episode"]["l"]]


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("task_fn", [*OLD_ENVS, UsersTask], ids=["four values", "wrapped", "0.26", "task"])
def test_an_old_env_in_a_pool(task_fn, processes, tmp_path):
    with ParallelizedTask(task_fn, 3, tmp_path, processes=processes, start_method="fork") as pool:
        assert isinstance(pool.observation_space, gymnasium.spaces.Box)
        assert_same((pool.state_dim, pool.action_dim), (4, 2))
        assert assert_plays_like(pool, todays, steps=40) == len(load_results(tmp_path))


def test_old_spaces_become_gymnasiums():
    def space(spaces):
        vector = spaces.Box(0, np.array([1, 2], np.uint8), dtype=np.uint8)
        parts = [spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
        loose = {"text": spaces.Text(4, min_length=2), "graph": spaces.Graph(vector, None)}
        return spaces.Dict({"parts": spaces.Tuple(parts), "list": spaces.Sequence(vector), **loose})

    env = FourValues()
    env.observation_space = space(gym.spaces)
    assert GymTask(env).observation_space == space(gymnasium.spaces)


def test_a_state_that_looks_like_state_and_info_is_kept_whole():
    class Pair(FourValues):
        observation_space = gym.spaces.Tuple(
            [gym.spaces.Discrete(2), gym.spaces.Dict(a=gym.spaces.Discrete(2))]
        )

        def reset(self):
            return 0, {"a": 1}

    assert GymTask(Pair()).reset() == (0, {"a": 1})


def test_render_asks_for_an_rgb_array():
    assert GymTask(OldWrapper(FourValues())).render().shape == (2, 2, 3)


def test_set_attr_passes_wrappers_that_forward_reads():
    core = FourValues()
    core.level = 1
    with ParallelizedTask(lambda: OldWrapper(core), 1, processes=0) as pool:
        pool.set_attr("level", 2)
        assert pool.get_attr("level") == [core.level] == [2]


def test_make_finds_ids_that_only_old_gym_has(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "OnlyOld-v0", "gym.envs.classic_control:CartPoleEnv", max_episode_steps=4
    )
    monkeypatch.setitem(gym.envs.registry, spec.id, spec)
    for build in (make, GymTask):
        task = build(spec.id)
        assert (task.name, task.max_steps) == (spec.id, 4)
        assert_same(task.reset(seed=0), todays().reset(seed=0)[0])


@pytest.mark.parametrize("task_fn", ["'Mine-v0'", "lambda: gym.make('Mine-v0')", "importing_late"])
@pytest.mark.sweep(at_most=1)
def test_an_id_that_the_script_registered_reaches_the_workers(tmp_path, task_fn):
    source = f"""
        import gym
        from deeprl_tasks import ParallelizedTask

        class Mine(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(9)

            def reset(self, seed=None, options=None):
                return 7, {{}}

        def importing_late():
            import gym

            return gym.make("Mine-v0")

        gym.register("Mine-v0", Mine, disable_env_checker=True)
        with ParallelizedTask({task_fn}, 2, processes=1, start_method="spawn") as pool:
            print(pool.reset().tolist())
    """
    assert run_script(tmp_path, source).stdout == "[7, 7]\n"
