"""Workers that are forked from a template are cheap, and behave as interpreters of their own."""

import ctypes
import importlib
import os
import random
import subprocess
import sys
from textwrap import dedent

import gymnasium
import numpy as np
import psutil
import pytest

from deeprl_tasks import WorkerDied
from deeprl_tasks.pool.transports import local_connection
from tests.pool.envs import Counter
from tests.pool.reliability.faulty import segfault
from tests.pool.reliability.watching import kill, wait_for_the_end_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")


@pytest.fixture(autouse=True)
def two_workers_share_libraries(monkeypatch):
    monkeypatch.setattr(local_connection, "_WORKERS_TO_SHARE_LIBRARIES", 2)


@pytest.fixture
def maze(tmp_path, monkeypatch):
    """Writes the installed library "engine", and gives the env class of the user's module that uses it."""

    def write(source=""):
        (library := tmp_path / "site-packages").mkdir()
        (library / "engine.py").write_text(f"import os, threading, time\nIMPORTED_BY = os.getpid()\n{source}")
        own = """
            import os, sys, threading, engine
            from tests.pool.envs import Counter
            sys.maze_imported_by = os.getpid()  # a global would get the caller's value

            class Maze(Counter):
                def __init__(self):
                    super().__init__()
                    self.engine, self.own = engine.IMPORTED_BY, sys.maze_imported_by
                    self.threads = threading.active_count()
        """
        (tmp_path / "maze.py").write_text(dedent(own))
        monkeypatch.setattr(sys, "maze_imported_by", None, raising=False)
        monkeypatch.syspath_prepend(library)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("maze").Maze

    yield write
    for name in ("maze", "engine"):
        sys.modules.pop(name, None)


def parents(pool):
    return {psutil.Process(pid).ppid() for pid in pool.pids}


def test_libraries_are_imported_once_and_the_users_modules_by_each_worker(open_pool, maze):
    pool = open_pool(maze(), 2, processes=2, on_failure="restart")
    pool.reset()
    (template,) = parents(pool) - {os.getpid()}
    kill(pool.pids[0])
    pool.step([0, 0])
    assert parents(pool) == {template} and pool.get_attr("engine") == [template] * 2
    assert pool.get_attr("own") == pool.pids


def test_workers_do_not_start_with_the_same_random_numbers(open_pool):
    def initializer():
        sys.drawn = np.random.random(), random.random()

    first, second = open_pool(Counter, 2, processes=2, initializer=initializer).apply(lambda task: sys.drawn)
    assert not set(first) & set(second)


def test_no_library_is_imported_before_the_initializer_has_run(open_pool, maze):
    pool = open_pool(maze(), 2, processes=2, initializer=os.getpid)
    assert pool.get_attr("engine") == pool.pids


@pytest.mark.parametrize(
    ("source", "threads"),
    [
        ("threading.Thread(target=time.sleep, args=(30,), daemon=True).start()", 2),
        ("FILE = os.open(__file__, os.O_RDONLY)", 1),
        ("if os.getppid() == {caller} and not os.path.exists({flag!r}):\n {crash}", 1),
    ],
    ids=["thread", "file", "crash"],
)
def test_a_library_that_cannot_be_forked_is_imported_by_each_worker(
    open_pool, maze, tmp_path, source, threads
):
    flag = str(tmp_path / "crashed")
    env_class = maze(source.format(caller=os.getpid(), flag=flag, crash=f"os.mkdir({flag!r}); os._exit(1)"))
    pool = open_pool(env_class, 2, processes=2)
    assert pool.get_attr("engine") == pool.pids and pool.get_attr("threads") == [threads] * 2


def test_the_simulator_of_an_id_is_shared_and_each_worker_tries_its_kernel(open_pool):
    def task_fn():
        env, was_loaded = gymnasium.make("CartPole-v1"), "deeprl_tasks.kernels.classic" in sys.modules
        env.unwrapped.found = was_loaded, len(vars(sys.modules["deeprl_tasks.kernels.trial"])["_faults"])
        return env

    assert open_pool(task_fn, 2, processes=2).get_attr("found") == [(True, 0)] * 2


def test_a_change_to_one_of_gymnasiums_ids_reaches_the_workers(open_pool, monkeypatch):
    monkeypatch.setattr(gymnasium.spec("CartPole-v1"), "max_episode_steps", 3)
    assert open_pool("CartPole-v1", 2, processes=2).get_attr("max_steps") == [3, 3]


def test_threads_that_blas_ends_before_a_fork_are_no_obstacle(open_pool, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    assert parents(open_pool(Counter, 1)) != {os.getpid()}


@pytest.mark.parametrize("has_templates", [True, False])
def test_how_a_worker_ended_is_reported(open_pool, monkeypatch, has_templates):
    monkeypatch.setattr(local_connection, "HAS_TEMPLATES", has_templates)
    pool = open_pool(Counter, 1)
    assert (parents(pool) != {os.getpid()}) == has_templates
    for end, report in ((lambda: os._exit(7), "exited with code 7"), (segfault, "(?s)SIGSEGV.*in segfault")):
        pool.reset()
        with pytest.raises(WorkerDied, match=report):
            pool.apply(lambda task, end=end: end())


def test_a_pool_outlives_its_template(open_pool):
    pool = open_pool(Counter, 2, processes=2, on_failure="restart")
    pool.reset()
    pids = pool.pids
    kill(*parents(pool))
    assert not pool.step([0, 0])[2].any()
    kill(pids[0])
    assert pool.step([0, 0])[2].tolist() == [True, False] and pool.pids[1] == pids[1]
    workers = list(map(psutil.Process, pool.pids))
    pool.close()
    wait_for_the_end_of(workers)


def test_what_native_code_has_written_is_flushed(open_pool, tmp_path):
    def write(task):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"unflushed", ctypes.c_void_p(libc.fopen(bytes(tmp_path / "file"), b"w")))

    with open_pool(Counter, 1) as pool:
        pool.apply(write)
    assert (tmp_path / "file").read_text() == "unflushed"


def test_many_workers_share_most_of_their_memory():
    """In a program of its own, since workers import what this one has registered with old Gym."""
    script = """
import psutil
from deeprl_tasks import ParallelizedTask
with ParallelizedTask("CartPole-v1", 12, processes=12) as tasks:
    tasks.reset(), tasks.step([0] * 12)
    memories = [psutil.Process(pid).memory_full_info() for pid in tasks.pids]
print(sum(each.uss for each in memories) / sum(each.rss for each in memories))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.4
