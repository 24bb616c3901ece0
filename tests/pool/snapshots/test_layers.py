"""Whatever a user puts around a simulator comes back with it, or the snapshot is refused."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from deeprl_tasks import BaseTask, ClassicalControl, ParallelizedTask, Pendulum, Procgen, RamAtari, make
from deeprl_tasks.errors import SnapshotError
from tests.pool.snapshots.envs import SavesItself
from tests.pool.snapshots.runs import play


def inline(task_fn, log_dir=None, **kwargs):
    return ParallelizedTask(task_fn, 1, log_dir, processes=0, **kwargs)


def cartpole():
    return gymnasium.make("CartPole-v1")


def wrapped(task, wrapper):
    task.env = wrapper(task.env)
    return task


def sticky_breakout():
    return wrappers.TimeLimit(gymnasium.make("ale_py:ALE/Breakout-v5", obs_type="ram"), 40)


class ClockFromReset(gymnasium.Wrapper):
    """Shows no state until its first reset."""

    def reset(self, **kwargs):
        self.clock = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        self.clock += 1
        state, reward, *rest = self.env.step(action)
        return state, reward + self.clock, *rest


class SavedClock(gymnasium.Wrapper):
    clock = 0
    step = ClockFromReset.step

    def get_state(self):
        return self.clock

    def set_state(self, state):
        self.clock = state


class RandomPole(gymnasium.Wrapper):
    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.unwrapped.length = self.np_random.uniform(0.3, 0.8)
        return result


class OwnNormalizer(wrappers.NormalizeReward):
    pass


class ClockedFish(Procgen):
    def reset(self):
        self.clock = 0
        return super().reset()

    def step(self, action):
        self.clock += 1
        state, reward, done, info = super().step(action)
        return state, reward + self.clock, done, info


class OnlyGetState(BaseTask):
    def __init__(self):
        BaseTask.__init__(self)
        self.env = cartpole()

    def get_state(self):
        return self.env.unwrapped.state


class NeverSeeded(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        state = self.np_random.integers(100)
        return state, 1.0, state < 10, False, {}


class OwnReset(ClassicalControl):
    def reset(self):
        return self.env.reset()[0]


STACKS = {
    "state from the first reset": lambda: ClockFromReset(wrappers.TimeLimit(SavesItself(), 40)),
    "a wrapper that changes the env": lambda: RandomPole(cartpole()),
    "a subclass of a normaliser": lambda: OwnNormalizer(cartpole()),
    "a saving wrapper on a family": lambda: wrapped(Procgen("bigfish"), SavedClock),
    "an unknown wrapper on a family": lambda: wrapped(Procgen("bigfish"), ClockFromReset),
    "a subclass of a family": lambda: ClockedFish("bigfish"),
    "get_state alone": OnlyGetState,
    "a generator made in mid-episode": NeverSeeded,
    "ALE's own env": sticky_breakout,
}


@pytest.mark.parametrize("kind", STACKS)
@pytest.mark.sweep(at_most=2)
def test_a_users_stack_comes_back_in_its_first_episode_and_in_later_ones(kind):
    with inline(STACKS[kind], seed=1) as pool, inline(STACKS[kind]) as other:
        pool.reset()
        for steps in (3, 20):
            play(pool, steps)
            other.load_state_dict(pool.state_dict())
            assert play(other, 45) == play(pool, 45)


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_monitors_and_env_checkers_need_not_agree(name, tmp_path):
    with (
        inline(name, seed=0) as bare,
        inline(lambda log_dir: make(name, log_dir, disable_env_checker=False), tmp_path) as watched,
    ):
        bare.reset()
        for saving, loading in ((bare, watched), (watched, bare)):
            play(saving, 33)
            loading.load_state_dict(saving.state_dict())
            assert play(loading, 60) == play(saving, 60)


@pytest.mark.parametrize("task_fn", ["CartPole-v1", "FrozenLake-v1", lambda: OwnReset()])
def test_a_seed_that_waits_for_the_next_reset_is_saved(task_fn):
    with inline(task_fn, seed=0) as pool, inline(task_fn) as other:
        pool.reset()
        pool.call("seed", 7)
        other.load_state_dict(pool.state_dict())
        assert play(other, 100) == play(pool, 100)


def test_a_seed_ends_the_game_at_a_lost_life_in_the_record_too():
    def task_fn():
        return wrapped(RamAtari("Breakout"), ClockFromReset)

    with inline(task_fn, seed=0) as pool:
        pool.reset()
        pool.call("seed", 7)
        while not pool.step(pool.sample_actions())[2][0]:
            pass
        states, *_ = pool.step([1])
        np.testing.assert_array_equal(pool.load_state_dict(pool.state_dict()), states)


@pytest.mark.parametrize(
    ("saved", "loading", "cause"),
    [
        (Pendulum, "Pendulum-v1", "largest action"),
        (
            lambda: wrappers.NormalizeReward(cartpole(), gamma=0.9),
            lambda: wrappers.NormalizeReward(cartpole(), gamma=0.5),
            "NormalizeReward gamma",
        ),
    ],
)
def test_another_action_scale_or_wrapper_option_is_refused(saved, loading, cause):
    with inline(saved) as pool, inline(loading) as other:
        pool.reset()
        with pytest.raises(SnapshotError, match=cause):
            other.load_state_dict(pool.state_dict())


def test_an_attribute_that_the_first_reset_makes_can_still_be_set_after_a_load():
    with inline("Pendulum-v1", seed=0) as pool, inline("Pendulum-v1") as other:
        pool.reset()
        pool.set_attr("state", np.array([1.0, 0.0]))
        play(pool, 3)
        other.load_state_dict(pool.state_dict())
        np.testing.assert_array_equal(other.get_attr("state"), pool.get_attr("state"))
        for each in (pool, other):
            each.set_attr("state", np.array([-2.0, 1.0]))
        assert play(other, 5) == play(pool, 5)
