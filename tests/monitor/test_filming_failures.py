"""A failure in filming costs a video, and neither fails nor restarts the task."""

import os
import shutil

import pytest

from deeprl_tasks import ParallelizedTask
from tests.monitor.films import Fade, numbers
from tests.monitor.test_interrupted import disk_full_at


class Flickers(Fade):
    def __init__(self, fails_at, frame):
        super().__init__()
        self.fails_at, self.frame = fails_at, frame

    def render(self):
        frame = super().render()
        return self.frame() if self.renders == self.fails_at else frame


def raises():
    raise RuntimeError("the context is lost")


def play(task):
    task.reset()
    return [task.step(0)[2] for _ in range(3)]


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
@pytest.mark.parametrize("fails_at", [1, 3])
@pytest.mark.parametrize(("frame", "cause"), [(raises, "context is lost"), (lambda: None, "render_mode")])
def test_a_pools_task_goes_on_and_films_its_next_episode(
    tmp_path, caplog, on_failure, fails_at, frame, cause
):
    def task_fn():
        task = Flickers(fails_at, frame)
        task.name = f"{on_failure}-{fails_at}"  # the same warning is given only once
        return task

    with ParallelizedTask(task_fn, 1, processes=0, on_failure=on_failure) as tasks:
        tasks.record_video(tmp_path)
        tasks.reset()
        assert [tasks.step([0])[2][0] for _ in range(6)] == [False, False, True] * 2
    assert (numbers(tasks.video_paths()), len(os.listdir(tmp_path))) == ([(0, 1)], 1)
    assert cause in caplog.text


def test_a_lone_task_goes_on_once_it_has_rendered(tmp_path):
    with Flickers(2, raises) as task:
        task.record_video(tmp_path)
        assert play(task) == play(task) == [False, False, True]
    assert numbers(task.video_paths()) == [(1,)]


def test_a_full_disk(tmp_path):
    with Fade() as task:
        task.record_video(tmp_path)
        with disk_full_at(100):
            dones = play(task)
        assert dones == play(task) == [False, False, True]
    assert (numbers(task.video_paths()), len(os.listdir(tmp_path))) == ([(1,)], 1)


def test_a_folder_that_has_become_a_file(tmp_path, caplog):
    folder = tmp_path / "videos"
    with Fade() as task:
        task.record_video(folder)
        task.reset()
        task.step(0)
        shutil.rmtree(folder)
        folder.touch()
        assert play(task) == [False, False, True]
    assert "FileExistsError" in caplog.text
