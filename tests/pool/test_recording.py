import math
import os
import signal

import numpy as np
import pytest

from deeprl_tasks import ParallelizedTask, PixelAtari, load_results
from tests.monitor.films import Fade, frames, numbers, shades


def play(tasks, steps):
    return [tasks.step(np.zeros(len(tasks), int)) for _ in range(steps)]


@pytest.mark.parametrize("processes", [0, 2])
def test_chosen_episodes_of_chosen_tasks(tmp_path, processes):
    with ParallelizedTask(Fade, 3, processes=processes) as tasks:
        tasks.record_video(tmp_path, 2, ids=[2, 0])
        tasks.reset()
        play(tasks, 7)
        assert numbers(tasks.video_paths()) == [(0, 0), (2, 0)]
        assert tasks.get_attr("renders") == [6, 0, 6]
    assert numbers(tasks.video_paths()) == [(0, 0), (0, 2), (2, 0), (2, 2)]
    assert [shades(path) for path in tasks.video_paths()] == [[0, 1, 2, 3], [0, 1]] * 2
    tasks.delete_videos()
    assert os.listdir(tmp_path) == []


def test_recording_keeps_the_kernel_and_changes_no_transition(tmp_path):
    with (
        ParallelizedTask("CartPole-v1", 2, seed=0, processes=0) as filmed,
        ParallelizedTask("CartPole-v1", 2, seed=0, processes=0) as plain,
    ):
        filmed.reset()
        plain.reset()
        filmed.record_video(tmp_path, ids=0)
        played = play(filmed, 12)
        assert filmed.paths == plain.paths
        filmed.stop_recording()
        played += play(filmed, 12)
        assert filmed.paths == plain.paths
        np.testing.assert_equal([step[:3] for step in played], [step[:3] for step in play(plain, 24)])
    assert sum(len(frames(path)) - 1 for path in filmed.video_paths()) == 12


def test_a_game_with_lives_is_one_video(tmp_path):
    with ParallelizedTask(lambda: PixelAtari("Breakout"), 1, seed=0, processes=0) as tasks:
        tasks.record_video(tmp_path)
        tasks.reset()
        dones = []
        while not len(tasks.episode_results()):
            dones.append(play(tasks, 1)[0][2][0])
    assert (sum(dones), len(frames(*tasks.video_paths()))) == (5, len(dones) + 1)


def test_a_killed_worker_leaves_no_broken_video_listed(tmp_path):
    with ParallelizedTask(Fade, 1, processes=1) as tasks:
        tasks.record_video(tmp_path)
        tasks.reset()
        play(tasks, 4)
        os.kill(tasks.pids[0], signal.SIGKILL)
    assert [shades(path) for path in tasks.video_paths()] == [[0, 1, 2, 3]]
    assert len(os.listdir(tmp_path)) == 2
    tasks.delete_videos()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("on_failure", "second"), [("restart", [0, 1, 2, 3]), ("resume", [1, 2, 3])])
def test_a_rebuilt_task_goes_on_recording(tmp_path, on_failure, second):
    with ParallelizedTask(Fade, 1, processes=1, on_failure=on_failure) as tasks:
        tasks.record_video(tmp_path)
        tasks.reset()
        play(tasks, 4)
        os.kill(tasks.pids[0], signal.SIGKILL)
        while not play(tasks, 1)[0][2][0] or len(tasks.episode_results()) < 3:
            pass
    assert numbers(tasks.video_paths()) == [(0, 0), (0, 1), (0, 2)]
    assert [shades(path) for path in tasks.video_paths()] == [[0, 1, 2, 3], second, [0, 1, 2, 3]]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("arguments", [{"ids": [0, 5]}, {"episodes": "some"}])
def test_bad_arguments_start_nothing(tmp_path, arguments):
    with ParallelizedTask(Fade, 2, processes=0) as tasks:
        with pytest.raises(ValueError, match=r"5|some"):
            tasks.record_video(tmp_path / "videos", **arguments)
        tasks.reset()
        play(tasks, 3)
    assert os.listdir(tmp_path) == []


def test_episode_results_are_those_of_the_log(tmp_path):
    with ParallelizedTask(["CartPole-v0", "CartPole-v1"], 4, tmp_path, seed=0, processes=0) as tasks:
        assert math.isnan(tasks.average_return())
        tasks.reset()
        play(tasks, 40)
    logged = load_results(tmp_path)
    assert tasks.average_return() == pytest.approx(logged.mean_return)
    for game, results in logged.by_game().items():
        assert tasks.episode_results().by_game()[game].lengths.tolist() == results.lengths.tolist()
    assert list(logged.by_game()) == ["CartPole-v0", "CartPole-v1"]


def test_a_loaded_snapshot_continues_the_log_but_not_the_filming(tmp_path):
    with ParallelizedTask("CartPole-v1", 2, tmp_path, seed=0, processes=0) as first:
        first.record_video(tmp_path, 1000, ids=0)
        first.reset()
        play(first, 25)
        snapshot = first.state_dict()
        play(first, 40)
    unbroken = load_results(tmp_path)
    with ParallelizedTask("CartPole-v1", 2, tmp_path, processes=0) as second:
        second.load_state_dict(snapshot)
        assert len(load_results(tmp_path)) == len(unbroken)  # until training goes on
        play(second, 15)
        assert 0 < len(load_results(tmp_path)) == len(second.episode_results()) < len(unbroken)
        play(second, 25)
    assert load_results(tmp_path).lengths.tolist() == unbroken.lengths.tolist()
    assert second.episode_results().lengths.tolist() == unbroken.lengths.tolist()
    assert list(tmp_path.glob("*.mp4")) == first.video_paths()
