"""Signals are the parent's to act on, and however it ends, nothing outlives it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from textwrap import dedent

import psutil
import pytest

from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.family import children_of_tasks
from tests.pool.reliability.faulty import Walk
from tests.pool.reliability.watching import PATIENCE, is_running, wait_for_the_end_of, wait_until
from tests.pool.scripts import ROOT

OPENING = """
import os, signal, sys, time
from deeprl_tasks import NotReady, ParallelizedTask, WorkerDied
from tests.pool.reliability.family import Prolific
from tests.pool.reliability.faulty import TIME, Traps, Walk

signal.signal(signal.SIGINT, signal.default_int_handler)
traps = Traps(sys.argv[1])
build = lambda rank: {env}(rank, traps, 100)
pool = ParallelizedTask(build, 2, processes=2, start_method=sys.argv[2], close_timeout=3)
pool.reset()

def wait_for_the_test():
    traps.note("ready")
    input()
"""


class Program:
    """A user's program, in a session of its own, as a terminal or a scheduler would start it."""

    def __init__(self, source, env, traps, start_method):
        self.traps = traps
        self._errors = traps.folder / "stderr"
        with self._errors.open("w") as errors:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", OPENING.format(env=env) + dedent(source), traps.folder, start_method],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        self.descendants = []

    @property
    def errors(self):
        return self._errors.read_text()

    def wait_until_ready(self):
        wait_until(lambda: "ready" in self.traps.events() or self.popen.poll() is not None)
        assert self.popen.poll() is None, self.errors
        children = psutil.Process(self.popen.pid).children(recursive=True)
        self.descendants = [*children, *children_of_tasks(self.traps)]

    def finish(self):
        """Let it go on, and return its exit status."""
        self.popen.communicate(b"\n", timeout=PATIENCE)
        return self.popen.returncode


@pytest.fixture
def start(traps, workers):
    programs = []

    def start_program(source, env="Walk"):
        programs.append(program := Program(source, env, traps, workers))
        program.wait_until_ready()
        return program

    yield start_program
    for program in programs:
        program.popen.kill()
        program.popen.communicate()
        wait_for_the_end_of(program.descendants)


@on_workers("fork", "spawn")
def test_a_signal_to_every_process_leaves_the_decision_to_the_parent(start, traps, workers):
    program = start("""
        heard = set()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, frame: heard.add(number))
        pids = pool.pids
        traps.set(0, "step", "dawdle")
        pool.send([0], ids=[0])
        wait_for_the_test()
        pool.recv()
        assert pool.step([0, 0])[0][:, TIME].tolist() == [2, 1]
        pool.save(traps.folder / "snapshot")
        assert (len(heard), pool.pids) == (4, pids)
        assert pool.load(traps.folder / "snapshot")[:, TIME].tolist() == [2, 1]
        pool.close()
    """)
    assert len(program.descendants) == 3 + (workers == "spawn")  # two workers, the guardian and a template
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        for process in (psutil.Process(program.popen.pid), *program.descendants):
            process.send_signal(number)
    assert (program.finish(), program.errors) == (0, "")


@on_workers("spawn")
def test_workers_outlast_signals_from_their_first_instant(walks):
    known, signals = set(psutil.Process().children(recursive=True)), 0

    def start_and_restart():
        pool = walks(on_failure="restart", max_restarts=1, processes=1)
        pool.reset()
        psutil.Process(pool.pids[0]).kill()
        return pool, pool.step([0] * 4)[2]

    with ThreadPoolExecutor(1) as executor:
        started = executor.submit(start_and_restart)
        while not started.done():
            for newcomer in set(psutil.Process().children(recursive=True)) - known:
                with suppress(psutil.NoSuchProcess):
                    newcomer.terminate()
                signals += 1
        pool, dones = started.result()
    assert dones.all() and psutil.Process(pool.pids[0]).ppid() != os.getpid()
    assert signals > 1


def test_what_a_task_starts_can_be_terminated_as_usual(walks):
    class Terminating(Walk):
        def poke(self):
            program = subprocess.Popen(["sleep", "3600"])
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
            fork.start()
            program.terminate()
            fork.terminate()
            fork.join()
            return program.wait(), fork.exitcode

    assert walks(Terminating).call("poke", ids=[0]) == [(-signal.SIGTERM, -signal.SIGTERM)]


@pytest.mark.parametrize(
    ("ending", "workers"),
    [
        ("exception", "spawn"),
        ("SIGINT", "fork"),
        ("SIGTERM", "fork"),
        ("SIGKILL", "spawn"),
    ],
)
@pytest.mark.slow
def test_nothing_outlives_the_parent_though_a_worker_is_stuck_in_native_code(start, traps, ending):
    shared = set(os.listdir("/dev/shm"))
    program = start(
        """
        traps.set(0, "step", "native")
        pool.send([0], ids=[0])
        wait_for_the_test()
        raise KeyError("the program has a bug")
        """,
        env="Prolific",
    )
    wait_until(lambda: not traps.left())
    mapped = {region.path for process in program.descendants[:4] for region in process.memory_maps()}
    if ending == "exception":
        assert program.finish() == 1
    else:
        os.killpg(program.popen.pid, getattr(signal, ending))
        assert program.popen.wait(PATIENCE) == -getattr(signal, ending)
    wait_for_the_end_of(program.descendants)
    assert program.errors.count("Traceback") == (ending in ("exception", "SIGINT"))
    assert "closed 1" in traps.events()
    assert not {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - shared} & mapped


@pytest.mark.slow
@on_workers("spawn")
@pytest.mark.parametrize(
    "work",
    [
        "pass",
        "traps.set(0, 'step', 'sleep'); pool.send([0, 0, 0, 0])",
        "pool.rollout(lambda states: (time.sleep(0.01), traps.note('ready'), [0] * 4)[2], 100_000)",
    ],
    ids=["idle", "stuck", "rollout"],
)
def test_all_tasks_are_closed_after_sigterm_to_the_parent(start, traps, work):
    program = start(f"""
        class Saver(Walk):
            def close(self):
                time.sleep(1)  # together, longer than the guardian waits for a silent worker
                self.traps.note(f"saved {{self.rank}}")

        pool.close()
        pool = ParallelizedTask(lambda rank: Saver(rank, traps), 4, processes=1)
        pool.reset()
        {work}
        wait_for_the_test()
    """)
    program.popen.terminate()
    wait_for_the_end_of(program.descendants)
    assert [event for event in traps.events() if "saved" in event] == [f"saved {task}" for task in range(4)]
    assert not program.errors


def test_time_in_which_the_job_is_suspended_counts_against_no_timeout(start, traps):
    program = start("""
        class Waiting(Walk):
            def step(self, action):
                traps.note("ready")
                while "resumed" not in traps.events():
                    time.sleep(0.01)
                return super().step(action)

        pool.close()
        with ParallelizedTask(Waiting, 1, start_method="fork", timeout=2) as pool:
            pool.reset()
            pool.step([0])
    """)
    time.sleep(0.2)  # the timeout runs from the caller's first look
    job = [psutil.Process(program.popen.pid), *program.descendants]
    for process in job:
        process.suspend()
    time.sleep(2.2)
    for process in job:
        process.resume()
    time.sleep(0.2)
    traps.note("resumed")
    assert (program.finish(), program.errors) == (0, "")


def test_ctrl_c_in_mid_step_prints_one_traceback_and_closes_the_tasks(start, traps):
    program = start("""
        traps.note("ready")
        with pool:
            while True:
                pool.step([0, 0])
    """)
    os.killpg(program.popen.pid, signal.SIGINT)
    assert program.popen.wait(PATIENCE) == -signal.SIGINT
    assert program.errors.count("Traceback") == 1
    assert not any(map(is_running, program.descendants))


def test_a_handler_may_close_the_pool_and_exit(start, traps):
    program = start("""
        signal.signal(signal.SIGTERM, lambda number, frame: (pool.close(), sys.exit(3)))
        traps.set(0, "step", *["dawdle"] * 100)
        pool.step([0, 0])
        traps.note("ready")
        while True:
            pool.step([0, 0])
    """)
    program.popen.terminate()
    assert (program.popen.wait(PATIENCE), program.errors) == (3, "")
    assert "closed 1" in traps.events()


@on_workers("fork", "spawn")
def test_a_fork_of_the_parent_does_not_close_the_pool(start, traps):
    program = start("""
        for leave in (pool.close, lambda: None):
            if (pid := os.fork()) == 0:
                try:
                    pool.step([0, 0])
                except NotReady:
                    leave()
                    sys.exit(4)  # runs the exit handlers, as os._exit would not
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 4
        assert pool.step([0, 0])[0][:, TIME].tolist() == [1, 1]
        assert not traps.events()
        wait_for_the_test()
    """)
    assert (program.finish(), program.errors) == (0, "")


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_fork_of_the_parent_does_not_keep_the_pool_alive(start, traps, fork):
    program = start(f"""
        import ctypes
        if (pid := {fork}()) == 0:
            time.sleep(3600)
        traps.note(f"child {{pid}}")
        wait_for_the_test()
    """)
    (bystander,) = children_of_tasks(traps)
    try:
        program.popen.kill()
        wait_for_the_end_of([process for process in program.descendants if process != bystander])
        assert is_running(bystander)
    finally:
        bystander.kill()


def test_a_dead_worker_is_an_error_also_where_sigpipe_is_fatal(start):
    program = start("""
        from tests.pool.reliability.watching import kill

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        wait_for_the_test()
        kill(pool.pids[0])
        try:
            pool.step([0, 0])
        except WorkerDied:
            sys.exit(6)
    """)
    assert program.finish() == 6
