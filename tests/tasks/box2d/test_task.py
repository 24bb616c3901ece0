"""The Box2D tasks, whose oracle is a fresh env with the same generator."""

import copy

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import Box2D, Box2DContinuous, ParallelizedTask
from tests.pool.oracle import assert_same


def play(step, actions):
    """The states and rewards until the episode or the actions end."""
    trace = []
    for action in actions:
        state, reward, *ends, _ = step(action)
        trace.append((state, float(reward)))
        if any(ends):
            break
    return trace


def gaussian(task, steps, seed=0):
    return np.random.default_rng(seed).normal(size=(steps, task.action_dim))


@pytest.mark.parametrize(
    ("name", "episodes", "steps"),
    [("LunarLanderContinuous-v3", 3, 150), ("BipedalWalker-v3", 8, 120), ("CarRacing-v3", 2, 6)],
)
def test_every_episode_is_a_fresh_envs_with_clipped_actions(name, episodes, steps):
    with Box2DContinuous(name) as task:
        task.reset(seed=0)
        for episode in range(episodes):
            actions = gaussian(task, steps, episode)
            with gymnasium.make(name) as fresh:
                fresh.unwrapped.np_random = copy.deepcopy(task.env.unwrapped.np_random)
                assert_same(task.reset(), fresh.reset()[0])
                assert_same(play(task.step, actions), play(fresh.step, actions.clip(-1, 1)))


def test_a_seed_gives_the_same_episode_on_a_fresh_and_a_used_task():
    with Box2D("BipedalWalkerHardcore-v3") as used:
        for seed in range(4):
            with Box2D("BipedalWalkerHardcore-v3") as fresh:
                assert_same(used.reset(seed=seed), fresh.reset(seed=seed))
                actions = gaussian(used, 100, seed)
                assert_same(play(used.step, actions), play(fresh.step, actions))


def test_a_pool_also_starts_each_episode_from_a_clean_world():
    def walker():
        return Box2DContinuous("BipedalWalker-v3", max_episode_steps=60)

    with walker() as alone, ParallelizedTask(walker, 1, seed=[5], start_method="fork") as pool:
        assert_same(pool.reset()[0], alone.reset(seed=5))
        for action in gaussian(alone, 400):
            state, reward, done, _ = alone.step(action)
            states, rewards, dones, _ = pool.step([action])
            assert_same(states[0], alone.reset() if done else state)
            assert (rewards[0], dones[0]) == (reward, done)


def test_clipping_leaves_the_callers_action_alone():
    with Box2DContinuous("LunarLanderContinuous-v3") as task:
        action = np.array([3.0, -3.0])
        task.reset()
        task.step(action)
        assert action.tolist() == [3, -3]


def test_discrete_actions_pass_unclipped():
    with Box2D("LunarLander-v3") as task, gymnasium.make("LunarLander-v3") as env:
        assert (task.state_dim, task.action_dim) == (8, 4)
        assert_same(task.reset(seed=1), env.reset(seed=1)[0])
        assert_same(play(task.step, [3, 2, 1, 0] * 9), play(env.step, [3, 2, 1, 0] * 9))


def test_the_continuous_class_refuses_a_discrete_env():
    with pytest.raises(ValueError, match="LunarLanderContinuous"):
        Box2DContinuous("LunarLander-v3")
