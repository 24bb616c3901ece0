"""After a failure or an interrupt no stale result gets out, and ``reset`` makes the pool whole."""

import inspect
import random
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from gymnasium import spaces

from deeprl_tasks import BaseTask, NotReady, TaskError, WorkerDied
from tests.pool.reliability.conftest import on_workers
from tests.pool.reliability.faulty import LEVEL, TIME, Walk
from tests.pool.reliability.model import Model
from tests.pool.reliability.watching import kill, wait_until

ACTIONS = [0, 1, 2, 3]


def check_whole(pool, gain=1):
    """A seeded reset and the steps after it are exactly what new tasks would give."""
    model, seeds = Model(4), [11, 12, 13, 14]
    for task, state in enumerate(pool.reset(seed=seeds)):
        model.envs[task].length, model.envs[task].gain = 100, gain
        model.check_reset(task, state, seeds[task])
    for actions in ([3, 2, 1, 0], [1, 1, 2, 2]):
        model.check_result(range(4), actions, pool.step(actions))


@contextmanager
def signalled_when(condition, handler=signal.default_int_handler):
    """Run ``handler`` in the main thread, by a real SIGINT, as soon as ``condition`` holds."""

    def send():
        wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before, thread = signal.signal(signal.SIGINT, handler), threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("fault", "workers"),
    [("raise", "inline"), ("raise", "fork"), ("kill", "fork"), ("kill", "spawn"), ("sleep", "fork")],
)
@pytest.mark.sweep(at_most=2)
def test_after_a_failure_only_reset_goes_on(walks, traps, fault):
    pool = walks(timeout=1 if fault == "sleep" else None)
    pool.reset()
    pool.set_attr("gain", 3)
    traps.set(0, "step", fault)
    traps.set(3, "step", "dawdle")  # its reply comes after the error
    with pytest.raises(TaskError, match="Call reset"):
        pool.step(ACTIONS)
    for call in (pool.step, pool.send, lambda _: pool.recv(), lambda _: pool.rollout(len, 1)):
        with pytest.raises(NotReady, match="reset"):
            call(ACTIONS)
    with pytest.raises(NotReady):
        pool.state_dict()
    check_whole(pool, gain=3)


def test_a_reset_of_some_tasks_frees_only_those(walks, traps):
    pool = walks()
    pool.reset(options={"level": 3})
    traps.set(0, "step", "kill")
    with pytest.raises(WorkerDied):
        pool.step(ACTIONS)
    with pytest.raises(NotReady, match="lost tasks"):
        pool.call("poke")
    assert pool.reset(1)[LEVEL] == 3
    assert pool.step([0], ids=[1])[0][0, TIME] == 1
    with pytest.raises(NotReady, match="Task 0"):
        pool.step(ACTIONS)


def test_a_failure_drops_what_was_sent(walks, traps):
    pool = walks()
    pool.reset()
    pool.send([1, 1], ids=[2, 3])
    traps.set(0, "step", "raise")
    with pytest.raises(TaskError):
        pool.step([0], ids=[0])
    with pytest.raises(NotReady, match="dropped"):
        pool.recv()
    check_whole(pool)


@on_workers("inline", "fork")
def test_a_task_that_a_reset_cannot_cure_is_rebuilt(walks, traps):
    pool = walks()
    pool.reset()
    traps.set(1, "step", "raise")
    traps.set(1, "reset", "raise")
    with pytest.raises(TaskError):
        pool.step(ACTIONS)
    check_whole(pool)
    assert traps.events() == ["closed 1"]


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_failed_rebuild_is_tried_again_by_the_next_reset(walks, traps, fault):
    pool = walks()
    pool.reset()
    kill(pool.pids[0])
    traps.set(1, "build", fault)
    with pytest.raises(WorkerDied):
        pool.step(ACTIONS)
    with pytest.raises(TaskError, match="Task 1"):
        pool.reset()
    check_whole(pool)


def test_a_task_without_spaces_outlives_a_death_before_its_first_reset(open_pool):
    class Bare(BaseTask):
        def reset(self):
            return np.ones(2)

        def step(self, action):
            return np.full(2, action), 1.0, False, {}

    for mode in ("restart", "resume"):
        pool = open_pool(Bare, 2, processes=2, start_method="fork", on_failure=mode)
        kill(pool.pids[1])
        assert pool.reset().tolist() == [[1, 1], [1, 1]]
        assert pool.step([2, 3])[0].tolist() == [[2, 2], [3, 3]]


@pytest.mark.parametrize("mode", ["raise", "restart", "resume"])
@pytest.mark.parametrize("workers", ["inline", "fork"])
def test_ctrl_c_in_mid_step(walks, traps, mode):
    pool = walks(on_failure=mode)
    pool.reset()
    traps.set(2, "step", "dawdle")
    with pytest.raises(KeyboardInterrupt), signalled_when(lambda: not traps.left()):
        while True:
            pool.step(ACTIONS)
    with suppress(NotReady):  # a late interrupt may have fallen between two steps
        assert pool.step(ACTIONS)[0][0, TIME] >= 2
    check_whole(pool)


def test_ctrl_c_while_a_task_is_stuck_for_good(walks, traps):
    pool = walks()
    pool.reset()
    traps.set(2, "step", "native")
    with pytest.raises(KeyboardInterrupt), signalled_when(lambda: not traps.left()):
        pool.step(ACTIONS)
    with pytest.raises(NotReady):
        pool.step(ACTIONS)
    check_whole(pool)


@pytest.mark.parametrize("mode", ["restart", "resume"])
def test_ctrl_c_in_the_middle_of_a_rebuild(walks, traps, mode):
    pool = walks(on_failure=mode)
    pool.reset()
    kill(pool.pids[0])
    traps.set(1, "build", "dawdle")
    with pytest.raises(KeyboardInterrupt), signalled_when(lambda: not traps.left()):
        while True:
            pool.step(ACTIONS)
    check_whole(pool)


def interrupt_at(count):
    """A profile function that raises where a signal could: as a function begins, or a builtin returns."""

    def hook(frame, event, argument):
        nonlocal count
        # A generator is also entered as it is dropped, where an exception would be ignored.
        begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (begins or event == "c_return") and "deeprl_tasks" in frame.f_code.co_filename:
            count -= 1
            if count == 0:
                raise KeyboardInterrupt

    return hook


CALLS = {
    "step": lambda pool: pool.step(ACTIONS),
    "send and recv": lambda pool: (pool.send([0, 1], ids=[1, 2]), pool.recv()),
    "reset": lambda pool: pool.reset(),
    "call": lambda pool: pool.call("poke"),
    "rollout": lambda pool: pool.rollout(lambda states: [0] * len(states), 2),
}


@pytest.mark.parametrize(("mode", "workers"), [("raise", "inline"), ("raise", "fork"), ("resume", "fork")])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_ctrl_c_at_any_point_of_a_call(walks, mode, call):
    pool, choose = walks(on_failure=mode), random.Random(0)
    pool.reset()
    point, interrupted = 0, True
    while interrupted:
        point += choose.randint(1, 1 + point // 25)
        try:
            sys.setprofile(interrupt_at(point))
            CALLS[call](pool)
            sys.setprofile(None)
            interrupted = False
        except KeyboardInterrupt:
            # Still in the handler, whose traceback keeps the interrupted frames.
            with suppress(NotReady):
                pool.recv()  # if it came between the two calls
            check_whole(pool)
    assert point > 10


def test_a_handler_cannot_use_the_pool_in_mid_step_but_can_close_it(walks, traps):
    pool = walks()
    pool.reset()

    def handler(number, frame):
        with pytest.raises(NotReady, match="middle of another call"):
            pool.state_dict()
        pool.close()

    traps.set(0, "step", "sleep")
    traps.set(2, "step", "sleep")
    with pytest.raises(NotReady, match="closed"), signalled_when(lambda: not traps.left(), handler):
        pool.step(ACTIONS)


def test_a_request_that_kills_every_worker_is_not_tried_for_ever(open_pool):
    class Poison:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            return int, ("not a number",)

    class Unchecked(Walk):
        action_space = spaces.Space()

    for mode in ("restart", "resume"):
        pool = open_pool(lambda rank: Unchecked(rank), 2, processes=1, start_method="fork", on_failure=mode)
        pool.reset()
        with suppress(TaskError):
            assert all(info["restarted"] for info in pool.step([0, Poison()])[3])
        pool.reset()
        assert pool.step([0, 1])[0][:, TIME].tolist() == [1, 1]
