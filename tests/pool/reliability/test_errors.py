"""A failure says what happened, and to which task."""

import ctypes
import threading
import time
from dataclasses import dataclass

import psutil
import pytest

from deeprl_tasks import NotReady, TaskError, TaskTimeout, WorkerDied
from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.faulty import TIME, Walk
from tests.pool.reliability.watching import kill

ACTIONS = [0, 1, 2, 3]


def fail_at(place, walks, traps, fault, **settings):
    """The error of task 3's fault at this place in a pool's life."""
    traps.set(3, place, fault)
    with pytest.raises(TaskError) as caught:
        pool = walks(**settings)
        pool.reset()
        pool.step(ACTIONS)
        pool.call("poke")
        pool.close()
    assert caught.value.index == 3
    assert str(caught.value).startswith("Task 3 " if place == "build" else "Task 3 (Walk) ")
    return caught.value


@on_workers("inline", "fork")
@pytest.mark.parametrize(
    ("place", "activity"),
    [("build", "constructor"), ("reset", "reset"), ("step", "step"), ("call", "poke"), ("close", "close")],
)
@pytest.mark.sweep
def test_an_exception_names_the_task_and_shows_its_traceback(walks, traps, place, activity):
    error = fail_at(place, walks, traps, "raise")
    assert type(error) is TaskError
    assert isinstance(error.__cause__, ZeroDivisionError)
    headline, *trace = str(error).splitlines()
    assert activity in headline
    assert "the trap has sprung" in headline
    assert any("faulty.py" in line and "in spring" in line for line in trace)


@pytest.mark.parametrize("place", ["build", "reset", "step", "call", "close"])
@pytest.mark.parametrize(
    ("fault", "text"),
    [("unpicklable", "Unpicklable: it holds a lock"), ("unloadable", "Unloadable: this and")],
)
@pytest.mark.sweep
def test_an_exception_that_cannot_cross_the_pipe_has_a_stand_in(walks, traps, place, fault, text):
    error = fail_at(place, walks, traps, fault)
    assert text in str(error)
    assert text in str(error.__cause__)
    assert "in spring" in str(error.__cause__.__cause__)


def test_an_exception_that_refuses_attributes_arrives(walks):
    @dataclass(frozen=True)
    class Frozen(Exception):
        def __reduce__(self):
            return Frozen, ()

    class Refusing(Walk):
        def step(self, action):
            raise Frozen

    pool = walks(Refusing)
    pool.reset()
    with pytest.raises(TaskError) as caught:
        pool.step(ACTIONS)
    assert type(caught.value.__cause__).__name__ == "Frozen"


@on_workers("inline", "fork")
def test_sys_exit_in_a_task_is_its_failure(walks, traps):
    assert isinstance(fail_at("step", walks, traps, "sys-exit").__cause__, SystemExit)


@on_workers("inline", "fork")
def test_a_failed_automatic_reset_says_so(walks, traps):
    pool = walks(length=1)
    pool.reset()
    traps.set(2, "reset", "raise")
    with pytest.raises(TaskError, match=r"Task 2 \(Walk\) failed in reset"):
        pool.step(ACTIONS)


@pytest.mark.parametrize(("fault", "workers"), [("raise", "spawn"), ("kill", "fork"), ("sleep", "fork")])
def test_a_failed_start_leaves_no_process(walks, traps, fault):
    before = set(psutil.Process().children(recursive=True))
    fail_at("build", walks, traps, fault, start_timeout=1 if fault == "sleep" else None)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("place", ["build", "reset", "step", "call", "close"])
@pytest.mark.parametrize(
    ("fault", "text"), [("exit", "code 7"), ("kill", "SIGKILL"), ("segfault", "SIGSEGV")]
)
@pytest.mark.sweep
def test_a_death_names_the_running_task_and_how_it_came(walks, traps, place, fault, text):
    error = fail_at(place, walks, traps, fault)
    assert isinstance(error, WorkerDied)
    assert text in str(error)
    assert ("in segfault" in str(error)) == (fault == "segfault")


@on_workers("spawn")
def test_a_clean_interpreter_shows_the_stack_of_a_crash(walks, traps):
    assert "in segfault" in str(fail_at("step", walks, traps, "segfault"))


def test_a_death_on_step_100(walks, traps):
    pool = walks(length=1000)
    pool.reset()
    traps.set(3, "step", *["pass"] * 99, "kill")
    for _ in range(99):
        pool.step(ACTIONS)
    with pytest.raises(WorkerDied, match=r"Task 3 .*SIGKILL"):
        pool.step(ACTIONS)


def test_a_death_is_reported_while_another_worker_is_stuck(walks, traps):
    pool = walks()
    pool.reset()
    stuck = psutil.Process(pool.pids[0])
    traps.set(0, "step", "sleep")
    traps.set(3, "step", "kill")
    with pytest.raises(WorkerDied, match="Task 3"):
        pool.step(ACTIONS)
    stuck.kill()  # only so that closing is quick


def test_a_death_is_seen_though_another_process_holds_the_pipe(walks, traps):
    class Forking(Walk):
        def poke(self):
            libc = ctypes.PyDLL(None)
            if libc.fork() == 0:  # past Python's hooks, as native code does it
                while True:
                    libc.sleep(3600)

    pool = walks(Forking)
    pool.reset()
    pool.call("poke", ids=[3])
    traps.set(3, "step", "kill")
    with pytest.raises(WorkerDied, match="Task 3"):
        pool.step(ACTIONS)


def test_a_death_between_steps_blames_no_task(walks):
    pool = walks()
    pool.reset()
    kill(pool.pids[3])
    with pytest.raises(WorkerDied, match=r"Task 2 \(Walk\) was not running .*SIGKILL"):
        pool.step(ACTIONS)


@pytest.mark.parametrize(
    ("place", "fault", "frame", "workers"),
    [
        ("build", "sleep", "sleep_for_ever", "fork"),
        ("reset", "sleep", "sleep_for_ever", "fork"),
        ("call", "sleep", "sleep_for_ever", "fork"),
        ("step", "native", "hold_the_gil", "fork"),
        ("step", "native", "hold_the_gil", "spawn"),
    ],
)
def test_a_stuck_task_is_named_and_shown(walks, traps, place, fault, frame):
    limit = {"start_timeout" if place == "build" else "timeout": 1}
    error = fail_at(place, walks, traps, fault, **limit)
    assert isinstance(error, TaskTimeout)
    assert f"in {frame}" in str(error)


def test_the_timeout_is_for_each_task_and_not_for_the_caller_or_the_constructor(walks, traps):
    traps.set(0, "build", "dawdle")
    pool = walks(processes=1, timeout=1.4)
    pool.reset()
    for task in range(4):
        traps.set(task, "step", "dawdle")
    pool.step(ACTIONS)
    pool.send(ACTIONS)
    time.sleep(1.5)
    assert pool.recv()[1][0][:, TIME].tolist() == [2] * 4


@on_workers("inline", "fork")
@pytest.mark.parametrize("mode", ["raise", "restart", "resume"])
def test_a_failed_call_fails_alone(walks, traps, mode):
    class Locking(Walk):
        lock = threading.Lock()

    pool = walks(Locking, on_failure=mode)
    pool.reset()
    traps.set(1, "call", "raise")
    for call in (lambda: pool.get_attr("lock"), lambda: pool.get_attr("absent"), lambda: pool.call("poke")):
        with pytest.raises(TaskError):
            call()
    states, _, dones, _ = pool.step(ACTIONS)
    assert states[:, TIME].tolist() == [1] * 4
    assert not dones.any()


@on_workers("inline", "fork")
def test_two_actions_for_four_tasks_move_nothing(walks):
    pool = walks()
    pool.reset()
    with pytest.raises(ValueError, match="4") as caught:
        pool.step([0, 1])
    assert not isinstance(caught.value, NotReady)
    assert pool.step(ACTIONS)[0][:, TIME].tolist() == [1] * 4
