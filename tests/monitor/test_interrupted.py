"""A write that is cut short leaves no half row, and the counts match the file."""

import itertools
import os
import resource
import signal
import sys
from contextlib import contextmanager

import pytest

from deeprl_tasks import GymTask, ParallelizedTask, load_results
from deeprl_tasks.monitor import pool_files, writer
from deeprl_tasks.monitor.pool_files import Place, PoolFiles
from deeprl_tasks.monitor.writer import EpisodeFile
from tests.adapters.envs import Counter


@contextmanager
def disk_full_at(size):
    """No file can grow beyond ``size`` bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def ctrl_c_at(instruction):
    """Raises KeyboardInterrupt before that bytecode instruction of the writing code."""
    counter = itertools.count()

    def trace(frame, event, _argument):
        if frame.f_code.co_filename not in (writer.__file__, pool_files.__file__):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == instruction:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("room", [0, 1, 11, 25])
def test_a_full_disk_leaves_none_of_the_rows(tmp_path, room):
    file = EpisodeFile(tmp_path, "Game")
    file.write([1.0], [1])
    before = file.path.read_bytes()
    with pytest.raises(OSError, match=file.path.name), disk_full_at(len(before) + room):
        file.write([5.0, 5.0], [5, 5])
    assert (file.path.read_bytes(), file.rows) == (before, 1)
    file.write([21.0], [21])
    assert (load_results(tmp_path).returns.tolist(), file.rows) == ([1, 21], 2)


def test_a_full_disk_leaves_no_half_header(tmp_path):
    with pytest.raises(OSError, match="log_dir"), disk_full_at(5):
        EpisodeFile(tmp_path, "Game")
    assert os.listdir(tmp_path) == []


def test_half_a_row_that_could_not_be_removed_goes_before_the_next(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    file = EpisodeFile(tmp_path, "Game")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), disk_full_at(file.end.size + 1):
        patch.setattr(os, "truncate", interrupt)
        file.write([5.0], [5])
    file.write([21.0], [21])
    assert load_results(tmp_path).returns.tolist() == [21]


def test_ctrl_c_at_any_instant_keeps_all_of_a_steps_rows_or_none(tmp_path):
    for instruction in itertools.count():
        folder = tmp_path / str(instruction)
        files = PoolFiles([[Place(str(folder), game)] for game in "AB"], ["level"])
        files.write([0], [1.0], [1], [{"level": "first"}])
        files.commit()
        try:
            with ctrl_c_at(instruction):
                files.write([0, 1], [5.0, 5.0], [5, 5], [{"level": "cut"}] * 2)
            break
        except KeyboardInterrupt:
            files.roll_back()
        assert [entry["rows"] for entry in files.position()] == [1, 0]
        files.write([1], [21.0], [21], [{"level": "last"}])
        rows = [line for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()[2:]]
        assert [row.split(",")[::3] for row in rows] == [["1.000000", "first"], ["21.000000", "last"]]
    assert instruction > 100
    assert load_results(folder).returns.tolist() == [1, 5, 5]


def test_a_lone_task_counts_only_what_its_step_returned(tmp_path):
    task = GymTask(Counter(1), tmp_path)
    task.reset()
    with pytest.raises(OSError), disk_full_at(next(tmp_path.iterdir()).stat().st_size + 3):
        task.step(0)
    task.reset()
    task.step(0)
    assert len(task.episode_results()) == len(load_results(tmp_path)) == 1


def test_a_pool_logs_and_saves_only_what_its_step_returned(tmp_path):
    def task_fn(name):
        task = GymTask(Counter(1))
        task.name = name
        return task

    # The short name gives the shorter file, whose row still fits.
    task_fns = [lambda: task_fn("A"), lambda: task_fn("B" * 50)]
    with ParallelizedTask(task_fns, 2, tmp_path, processes=0) as tasks:
        tasks.reset()
        tasks.step([0, 0])
        with (
            pytest.raises(OSError),
            disk_full_at(max(path.stat().st_size for path in tmp_path.iterdir()) + 3),
        ):
            tasks.step([0, 0])
        tasks.reset()
        tasks.step([0, 0])
        assert len(tasks.episode_results()) == len(load_results(tmp_path)) == 4
        snapshot = tasks.state_dict()
        tasks.step([0, 0])
        tasks.load_state_dict(snapshot)
        tasks.step([0, 0])
    assert len(load_results(tmp_path)) == 6
