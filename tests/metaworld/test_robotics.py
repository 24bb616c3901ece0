"""Gymnasium-Robotics. It is tested here, since most of its envs cannot be built on the newest MuJoCo."""

from functools import partial

import pytest

from deeprl_tasks import GymTask, ParallelizedTask
from deeprl_tasks.kernels.trial import fingerprint

NAMES = [
    "PointMaze_UMaze-v3",
    "AntMaze_UMaze-v5",
    "FetchPickAndPlace-v4",
    "HandManipulateBlock-v1",
    "AdroitHandRelocate-v1",
    "FrankaKitchen-v1",
]


def play(tasks, actions):
    return fingerprint([tasks.step(each)[:3] for each in actions])


@pytest.mark.parametrize("name", NAMES)
def test_it_steps_loads_and_is_restored_exactly(name):
    task_fn = partial(GymTask, f"gymnasium_robotics:{name}", max_episode_steps=6)
    pool = partial(ParallelizedTask, task_fn, 1, seed=0, processes=0)
    with pool() as fast, pool(kernels=False) as plain:
        actions = [fast.sample_actions() for _ in range(15)]
        assert fingerprint(fast.reset()) == fingerprint(plain.reset()) and fast.paths == ["kernel"]
        assert play(fast, actions) == play(plain, actions)
        saved, captures, expected = fast.state_dict(), fast.capture(), play(fast, actions)
        play(plain, actions[:8])
        plain.load_state_dict(saved)
        fast.restore(captures)
        assert play(plain, actions) == play(fast, actions) == expected
