"""``new_episodes`` gives each episode of training once."""

import tempfile
import tracemalloc

import gymnasium
import numpy as np

from deeprl_tasks import ParallelizedTask, evaluate, load_results
from tests.adapters.envs import Counter, Lives


def still(states):
    return np.zeros(len(states), int)


def rows(*results):
    columns = ("returns", "lengths", "global_steps", "games")
    return [row for each in results for row in zip(*(getattr(each, name) for name in columns), strict=True)]


def play(tasks, steps):
    for _ in range(steps):
        tasks.step(still(tasks))


def many():
    """Ends 200 episodes in each step."""
    pool = ParallelizedTask(lambda: gymnasium.make("CartPole-v1", max_episode_steps=1), 200, processes=0)
    pool.reset()
    return pool


def test_they_are_those_of_the_log_from_steps_and_rollouts_without_lives_and_evaluations(tmp_path):
    with ParallelizedTask(Lives, 2, tmp_path, processes=0) as tasks:
        found = [tasks.new_episodes()]
        tasks.reset()
        for steps in (1, 7, 20):
            play(tasks, steps)
            evaluate(tasks, still, 2)
            tasks.rollout(still, steps)
            found += [tasks.new_episodes(), tasks.new_episodes()]
        play(tasks, 6)
    logged = load_results(tmp_path)
    assert [len(each) for each in found] == [0, 0, 0, 4, 0, 14, 0]
    assert rows(*found, tasks.new_episodes()) == rows(logged[~logged.columns["evaluation"]])


def test_none_is_dropped_however_many_they_are():
    with many() as tasks:
        found = []
        for steps in (25, 500, 225, 1):
            play(tasks, steps)
            found.append(tasks.new_episodes().global_steps)
        assert len(tasks.episode_results()) == 10_000
    assert np.array_equal(np.concatenate(found), np.repeat(200 * np.arange(1, 752), 200))


def test_keywords_stay_with_their_episodes_on_disk(monkeypatch):
    class Numbered(Counter):
        played = 0

        def step(self, action):
            self.played += 1
            return *super().step(action)[:4], {"number": self.played}

    monkeypatch.setattr("deeprl_tasks.pool.caller.episode_log.RECENT_EPISODES", 2)
    monkeypatch.setattr("deeprl_tasks.pool.caller.episode_log._MOST_BYTES", 64)
    with ParallelizedTask(lambda: Numbered(1), 1, processes=0, info_keywords=["number"]) as tasks:
        tasks.reset()
        for first in (1, 31):
            play(tasks, 30)
            assert tasks.new_episodes().columns["number"].tolist() == list(range(first, first + 30))


def test_memory_does_not_grow_if_nobody_asks():
    with many() as tasks:
        tracemalloc.start()
        try:
            play(tasks, 2000)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 400_000 * 40 / 3


def test_a_disk_that_fails_drops_none_either(tmp_path, monkeypatch):
    with many() as tasks:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "lacking"))
        play(tasks, 250)
        assert len(tasks.new_episodes()) == 50_000


def test_a_load_goes_on_where_the_snapshot_stood():
    with (
        ParallelizedTask(Counter, 2, processes=0) as tasks,
        ParallelizedTask(Counter, 2, processes=0) as other,
    ):
        tasks.reset()
        play(tasks, 8)
        tasks.new_episodes()
        play(tasks, 4)
        other.load_state_dict(tasks.state_dict())
        play(tasks, 4), play(other, 4)
        expected = rows(tasks.new_episodes())
        assert len(expected) == 4 and rows(other.new_episodes()) == expected


def test_snapshots_hold_all_unread_episodes_once_somebody_reads_them():
    with many() as tasks:
        play(tasks, 60)
        tasks.load_state_dict(tasks.state_dict())
        assert len(tasks.new_episodes()) == 10_000
        for steps in (250, 5):
            play(tasks, steps)
            tasks.load_state_dict(tasks.state_dict())
        assert len(tasks.episode_results()) == 10_000
        assert np.array_equal(tasks.new_episodes().global_steps, np.repeat(200 * np.arange(61, 316), 200))
