"""Meta-World's own state in snapshots, clones and recovery."""

import os
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import MetaWorld, ParallelizedTask, SnapshotError
from deeprl_tasks.kernels.trial import fingerprint
from tests.kernels.twins import called_by
from tests.metaworld.envs import registered
from tests.metaworld.write_replay import ACTIONS, FILE, SAVED_AFTER, replayed_pool


def play(tasks, steps):
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, 1, 4)).repeat(len(tasks), 1)
    return [tasks.step(each)[:3] for each in actions]


class Counting(gymnasium.Wrapper):
    """Its state is unknown, so its episodes are replayed."""

    def reset(self, **options):
        self.steps = 0
        return self.env.reset(**options)


def unseeded_goals(**options):
    return registered("shelf-place", None, max_episode_steps=15, **options)


def shuffled_goals():
    env = unseeded_goals(task_select="pseudorandom", reward_normalization_method="exponential")
    env.get_wrapper_attr("toggle_sample_tasks_on_reset")(True)
    return env


KINDS = {
    "family": partial(MetaWorld, "basketball", max_steps=15, frame_stack=2),
    "registered": unseeded_goals,
    "shuffled": shuffled_goals,
    "replayed": lambda: Counting(registered("basketball", None, max_episode_steps=15)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_pool_and_a_clone_go_on_exactly(kind, tmp_path):
    with ParallelizedTask(KINDS[kind], 1, processes=0) as tasks:
        tasks.reset()
        play(tasks, 40)
        tasks.save(tmp_path / "saved")
        [capture] = tasks.capture()
        expected = fingerprint(play(tasks, 60))
    with ParallelizedTask(KINDS[kind], 1, processes=0, kernels=False) as tasks:
        tasks.load(tmp_path / "saved")
        assert fingerprint(play(tasks, 60)) == expected
        tasks.restore([capture])
        assert fingerprint(play(tasks, 60)) == expected


@pytest.mark.parametrize("kind", ["family", "registered"])
def test_a_clone_builds_resets_and_steps_nothing(kind):
    with ParallelizedTask(KINDS[kind], 2, processes=0) as tasks:
        tasks.reset()
        if kind == "registered":  # its constructor draws the goals, so the first clone must build it
            tasks.clone(0)
        play(tasks, 10)
        called = {frame.f_code.co_name for frame, _ in called_by(lambda: tasks.clone(0))}
        assert "set_state" in called and not called & {"reset_model", "compute_reward"}
        assert all(np.array_equal(*states) for states, _, _ in play(tasks, 20))


def test_a_success_so_far_comes_back():
    with ParallelizedTask(partial(MetaWorld, "reach", max_steps=2), 2, processes=0) as tasks:
        tasks.reset()
        tasks.set_attr("_success", 1.0, ids=[0])
        tasks.clone(0)
        play(tasks, 2)
        assert tasks.episode_results().columns["success"].tolist() == [1, 1]


def test_another_reward_is_refused():
    with ParallelizedTask(partial(MetaWorld, "reach"), 1, processes=0) as tasks:
        tasks.reset()
        saved = tasks.state_dict()
    other = ParallelizedTask(partial(MetaWorld, "reach", reward_version="v1"), 1, processes=0)
    with other, pytest.raises(SnapshotError, match="reward_version"):
        other.load_state_dict(saved)


def test_a_killed_worker_is_resumed():
    runs = []
    for is_killed in (False, True):
        with ParallelizedTask(KINDS["family"], 2, seed=0, processes=1, on_failure="resume") as tasks:
            tasks.reset()
            play(tasks, 20)
            if is_killed:
                os.kill(tasks.pids[0], 9)
            runs.append(fingerprint(play(tasks, 20)))
    assert runs[0] == runs[1]


def test_a_snapshot_with_a_replay_from_the_last_release_loads():
    with replayed_pool() as tasks:
        tasks.reset()
        expected = fingerprint([tasks.step(each)[:3] for each in ACTIONS][SAVED_AFTER:])
    with replayed_pool() as tasks:
        tasks.load(Path(__file__).with_name(FILE))
        assert fingerprint([tasks.step(each)[:3] for each in ACTIONS[SAVED_AFTER:]]) == expected
