"""A worker is the user's program: it has the script's settings, its output shows, and it ends as one does."""

import atexit
import io
import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from contextlib import redirect_stdout

import numpy as np
import psutil
import pytest

from deeprl_tasks import TaskError, WorkerDied
from deeprl_tasks.common import orphans
from deeprl_tasks.common.processes import own_group
from tests.pool.conftest import on_transports
from tests.pool.envs import Counter
from tests.pool.scripts import run_script

PROCESSES = on_transports("one-pipe", "fork")
EVERY_WORKER = on_transports("one-pipe", "fork", "ray")


def doing(work):
    """Gives a function that builds an env which calls ``work()`` in each step."""

    class Doing(Counter):
        def step(self, action):
            work()
            return super().step(action)

    return lambda: Doing()


def test_a_worker_gets_what_multiprocessing_hands_a_child(tmp_path, monkeypatch):
    (tmp_path / "settings.py").write_text("import sys\nlevel = sys.argv[1:]\n")
    source = """
        import multiprocessing, os, sys
        from multiprocessing import shared_memory
        sys.argv += ["--level", "7"]
        import settings
        from deeprl_tasks import ParallelizedTask

        multiprocessing.set_start_method("spawn")
        memory = shared_memory.SharedMemory(create=True, size=1)
        key, pid = bytes(multiprocessing.current_process().authkey), os.getpid()

        def look(task):
            memory.buf[0] = 5
            process = multiprocessing.current_process()
            print(settings.level, process.authkey == key, process.name != "MainProcess", end=" ")
            print(multiprocessing.parent_process().pid == pid, multiprocessing.get_start_method())

        with ParallelizedTask("FrozenLake-v1", 1) as pool:
            pool.apply(look)
        again = shared_memory.SharedMemory(memory.name)
        print(again.buf[0])
        memory.unlink()
    """
    result = run_script(tmp_path, source)
    assert result.stdout == "['--level', '7'] True True True spawn\n5\n" and not result.stderr


@PROCESSES
def test_a_replacement_starts_as_the_first_did(make_pool, tmp_path, monkeypatch):
    def surroundings(task):
        return os.getcwd(), os.environ.get("LATER"), sys.argv, str(tmp_path) in sys.path, np.geterr()["over"]

    pool = make_pool(Counter, 1, on_failure="restart")
    pool.reset()
    first, (pid,) = pool.apply(surroundings), pool.pids
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATER", "1")
    monkeypatch.setattr(sys, "argv", ["other"])
    monkeypatch.syspath_prepend(tmp_path)
    psutil.Process(pid).kill()
    with np.errstate(over="raise"):
        pool.step([0])
    assert pool.pids != [pid] and pool.apply(surroundings) == first


@EVERY_WORKER
def test_settings_for_warnings_and_numpy_hold(make_pool):
    with warnings.catch_warnings(), np.errstate(divide="raise"):
        warnings.filterwarnings("error", "loud")
        warnings.simplefilter("error", pytest.PytestWarning)  # a category that the worker has not imported
        pool = make_pool(Counter, 1)

    def warn_as_pytest(task):
        warnings.warn("late", type("Later", (__import__("pytest").PytestWarning,), {}), stacklevel=1)

    for function, kind in (
        (lambda task: warnings.warn("loud", stacklevel=1), "UserWarning"),
        (warn_as_pytest, "Later"),
        (lambda task: np.ones(1) / 0, "FloatingPointError"),
    ):
        with pytest.raises(TaskError, match=kind):
            pool.apply(function)


@EVERY_WORKER
def test_log_records_reach_the_callers_handlers_with_their_step(make_pool, caplog):
    def work():
        logger = logging.getLogger("maze.door")
        logger.debug("too quiet")
        logger.info("door %d", 3, extra={"room": 7, "lock": threading.Lock()})
        try:
            {}["key"]
        except KeyError:
            logger.exception("stuck")

    caplog.set_level(logging.INFO, "maze")
    pool = make_pool(doing(work), 1)
    pool.reset()
    for steps in (1, 2):
        pool.step([0])
        assert caplog.messages == ["door 3", "stuck"] * steps
    assert caplog.records[0].room == 7 and "KeyError: 'key'" in caplog.text


@PROCESSES
def test_the_last_record_before_a_crash_arrives(make_pool, caplog):
    pool = make_pool(doing(lambda: (logging.getLogger("maze").error("last words"), os._exit(1))), 1)
    pool.reset()
    with pytest.raises(WorkerDied):
        pool.step([0])
    assert caplog.messages == ["last words"]


def test_a_handler_that_a_module_adds_on_import_writes_once(tmp_path):
    (tmp_path / "maze.py").write_text(
        "import logging, sys\nlogger = logging.getLogger('maze')\nlogger.propagate = False\n"
        "logger.addHandler(logging.StreamHandler(sys.stdout))\n"
    )
    source = """
        import logging, maze
        from deeprl_tasks import ParallelizedTask

        maze.logger.addHandler(logging.FileHandler("run.log"))
        with ParallelizedTask("FrozenLake-v1", 1) as pool:
            pool.apply(lambda task: maze.logger.warning("door"))
    """
    assert run_script(tmp_path, source).stdout == (tmp_path / "run.log").read_text() == "door\n"


def test_prints_reach_a_pipe_as_they_happen(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    source = """
        import os
        from deeprl_tasks import ParallelizedTask

        with ParallelizedTask("FrozenLake-v1", 1) as pool:
            pool.apply(lambda task: print("worker"))
            os.write(1, b"caller\\n")
    """
    assert run_script(tmp_path, source).stdout == "worker\ncaller\n"


@EVERY_WORKER
def test_prints_reach_a_replaced_stdout_as_in_jupyter(make_pool):
    with redirect_stdout(io.StringIO()) as cell:
        pool = make_pool(doing(lambda: print("dör")), 1)
        pool.reset()
        pool.step([0])
        assert "dör\n" in cell.getvalue()


def test_prints_show_while_the_step_is_still_running(open_pool, tmp_path):
    class Cell(io.StringIO):
        def write(self, text):
            (tmp_path / "seen").touch()

    def work():
        print("waiting")
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)

    with redirect_stdout(Cell()):
        pool = open_pool(doing(work), 1, timeout=60)
        pool.reset()
        pool.step([0])


@PROCESSES
def test_breakpoint_points_to_processes_0(make_pool, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(TaskError, match="processes=0"):
        make_pool(Counter, 1).apply(lambda task: breakpoint())


@EVERY_WORKER
def test_the_initializer_runs_once_in_each_worker_before_its_tasks(make_pool):
    def initializer():
        sys.calls = getattr(sys, "calls", 0) + 1

    pool = make_pool(lambda: Counter(sys.calls), 4, initializer=initializer, on_failure="restart")
    pool.reset()
    psutil.Process(pool.pids[0]).kill()
    pool.step([0] * 4)
    assert pool.get_attr("length") == pool.apply(lambda task: sys.calls) == [1] * 4


def test_a_bad_initializer_is_named(open_pool):
    with pytest.raises(TaskError, match="initializer: ZeroDivisionError"):
        open_pool(Counter, 1, processes=0, initializer=lambda: 1 / 0)
    with pytest.raises(TypeError, match="initializer"):
        open_pool(Counter, 1, initializer="setup")


def test_each_task_has_its_own_time_to_close(open_pool, tmp_path, caplog):
    class Saver(Counter):
        def close(self):
            time.sleep(0.4)
            (tmp_path / str(self.rank)).touch()

    open_pool(lambda rank: Saver(rank=rank), 8, processes=1, close_timeout=2.5).close()
    assert len(list(tmp_path.iterdir())) == 8 and not caplog.messages


@PROCESSES
def test_a_worker_ends_as_a_python_program_does(make_pool, tmp_path):
    def leave_work(task):
        task.env.file = open(tmp_path / "file", "w")  # noqa: SIM115
        task.env.file.write("unflushed")
        atexit.register((tmp_path / "atexit").write_text, "ran")
        late = threading.Thread(target=lambda: (time.sleep(0.7), (tmp_path / "thread").write_text("joined")))
        late.start()

    with make_pool(Counter, 1) as pool:
        pool.apply(leave_work)
    assert [(tmp_path / name).read_text() for name in ("file", "atexit", "thread")] == [
        "unflushed",
        "ran",
        "joined",
    ]


@PROCESSES
def test_a_worker_that_does_not_end_is_killed(make_pool, caplog):
    with make_pool(Counter, 1, close_timeout=0.5) as pool:
        pool.apply(lambda task: threading.Thread(target=time.sleep, args=(600,)).start())
        worker = psutil.Process(pool.pids[0])
    assert not worker.is_running() and "close_timeout" in caplog.text


def test_a_process_that_has_only_the_id_of_a_worker_is_left_alone():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, **own_group()) as other:
        orphans.end_all([orphans.Leader(other.pid, "an earlier time", None)])
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(0.2)
        orphans.end_all([orphans.Leader(other.pid, orphans.birth_of(other.pid), None)])
        assert other.wait(60) != 0


def test_annotations_need_not_be_defined(tmp_path):
    """Since Python 3.14 they are evaluated only when something asks for them."""
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    source = f"""
        {future}
        import dataclasses
        from deeprl_tasks import ParallelizedTask
        from tests.pool.envs import Counter

        @dataclasses.dataclass
        class Config:
            device: Device = None

        class Mine(Counter):
            model: Model

            def reset(self, *, seed: Seed = None, options: Options = None) -> Pair:
                return super().reset(seed=seed)

        def build(rank: Rank, config: Config = Config()) -> Env:
            return Mine(rank=rank)

        with ParallelizedTask(build, 2, processes=1, seed=0) as pool:
            print(pool.reset()[:, 0].tolist())
    """
    result = run_script(tmp_path, source)
    assert result.stdout == "[0.0, 1.0]\n" and not result.stderr
