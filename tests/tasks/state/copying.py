"""Helpers that move a task's state to another task, and compare how the two go on."""

import numpy as np

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.pool.caller.snapshots import codec
from tests.released.cases import described


def inline(task_fn, count=1, **keywords):
    return ParallelizedTask(task_fn, count, processes=0, **keywords)


def stored(state):
    """``state`` as it comes back from a file."""
    return codec.decode(codec.encode(state))


def actions_for(task, count, seed=0):
    task.action_space.seed(seed)
    return [task.action_space.sample() for _ in range(count)]


def play(task, actions):
    """All that the task returns, with a reset after each episode."""
    seen = []
    for action in actions:
        state, reward, done, info = task.step(action)
        info.pop("episode", None)
        seen.append(described([state, reward, done, info, task.reset() if done else None]))
    return seen


def play_pool(pool, steps):
    return [described(pool.step(pool.sample_actions())[:3]) for _ in range(steps)]


def assert_loads_in_each_episode(task_fn, episode_steps):
    with inline(task_fn, seed=0) as pool, inline(task_fn, seed=1) as other:
        pool.reset()
        for _ in range(3):
            states = pool.step(pool.sample_actions())[0]
            np.testing.assert_equal(other.load_state_dict(pool.state_dict()), states)
            assert play_pool(other, episode_steps + 2) == play_pool(pool, episode_steps + 2)
