"""A process whose tasks each have a thread. Its main thread hands out requests and watches the time.

A thread cannot be killed, so one that is over its limit is abandoned, and its neighbours play on. It may wake
up at any later time. That is why no thread writes to the caller's memory: its results travel in its reply,
which is dropped if it comes too late. An abandoned thread closes its task as soon as it can.
"""

import ctypes
import math
import mmap
import sys
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from queue import SimpleQueue
from typing import Any

from deeprl_tasks.common import own_generators, switches
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.pool.protocol import captured
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.failures import GivenUp
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import QUIET, Exit, Reply, Request, Step
from deeprl_tasks.pool.protocol.progress import IDLE, RUNNING, STOPPED, TICK
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.channel import Channel
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, is_overdue
from deeprl_tasks.pool.worker.factory import TaskFactory
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.pool.worker.sharing import SharingWatch
from deeprl_tasks.pool.worker.wrapper import ProcessWrapper, Surroundings

_SWITCH_SECONDS_PER_THREAD, _FILES_PER_THREAD = 0.0002, 16
# Among more threads than this, a reply waits that long for others to share its message.
_FEW_THREADS, _BUNDLING_SECONDS = 32, 0.001
_EXIT = wire.encode_request(Exit(()))
_LOOK_SHARE = 0.002
_CONFLICT = "Tasks on threads may disturb each other, because {}. Unless that is safe, drop threads=True."
_SHARED = "they draw from random or np.random in threads that they start, which seeds do not repeat"

_constructing = threading.Lock()


@dataclass(slots=True)
class Letters(Request[Any]):
    """Each has a thread's number; a request, the ticket of a rollout to stop, or None to end; and a limit."""

    letters: list[tuple[int, bytes | int | None, float | None]]


class _Thread(ProcessWrapper):
    """The worker of one task."""

    def __init__(self, surroundings: Surroundings, factory: TaskFactory) -> None:
        super().__init__(surroundings)
        self.factory = factory
        self.inbox: SimpleQueue[bytes] = SimpleQueue()
        self.progress, self.clock = surroundings.progress, Stopwatch()
        self.limit: float | None = None
        self.thread = threading.main_thread()
        self.request: Request[Any] | None = None
        self.turn = ExitStack()
        #: After a step: the buffers that have its results, and the task.
        self.stepped: tuple[Buffers | None, int] = None, 0

    def _take_step(self, step: Step) -> Reply[None]:
        """Leaves the results to the host, which takes those of many threads much faster."""
        out = self._batch.out
        self._batch.engine.step(None, step.actions)
        self.stepped = self._pool_buffers, out.tasks[0]
        return QUIET if out.unsent is None else out.take_reply()

    def _new_task(self, task: int, seed: int, appends: bool) -> PooledTask:
        """One at a time, since constructors import, and change the process. Waiting for that is no delay."""
        # While it is idle, no `GivenUp` can come between taking the lock and noting that.
        limit, self.limit, self.progress[RUNNING] = self.limit, None, IDLE
        with self.turn:
            self.turn.enter_context(_constructing)
            self.progress[TICK] += 1
            self.progress[RUNNING], self.limit = task, limit
            return super()._new_task(task, seed, appends)


class ThreadHost:
    """Serves the threads until the caller says ``Exit``, or is gone."""

    def __init__(self, link: Channel, surroundings: Surroundings, worker: ProcessWrapper) -> None:
        self._link, self._surroundings, self._factory = link, surroundings, worker.factory
        #: By their numbers. Whoever takes a thread out of `_busy` answers for it.
        self._threads: dict[int, _Thread] = {}
        self._busy: dict[int, _Thread] = {}
        #: Abandoned ones too.
        self._unclosed: set[_Thread] = set()
        self._outbox: SimpleQueue[tuple[int, Reply[Any] | str | None, Buffers | None, int]] = SimpleQueue()
        #: Holds the buffers that new threads share.
        self._buffers: list[Buffers] = []
        self._crash: BaseException | None = None

    def serve(self) -> None:
        first: Any = wire.decode_request(self._link.receive(None) or b"")
        self._surroundings.progress[TICK] += 1
        # Every thread that waits for the GIL wakes up once an interval, and hundreds would do little else.
        sys.setswitchinterval(max(sys.getswitchinterval(), len(first.tasks) * _SWITCH_SECONDS_PER_THREAD))
        captured.allow_more_files(len(first.tasks) * _FILES_PER_THREAD)
        has_moved = switches.follow_threads()
        with suppress(Exception):  # each thread tries again, and reports the error as its own
            self._factory.prepare(first)
        captured.keep_classes_by_thread()
        has_moved()
        look = partial(_look, self._factory.watch, has_moved, len(first.tasks))
        self._start(self._send_replies)
        with suppress(EOFError, ConnectionError):
            self._hand_out(look)
        look()
        closing, clock, limit = [], Stopwatch(), self._factory.recipe.close_timeout or math.inf
        for worker in self._unclosed.copy():
            is_stuck = not isinstance(worker.request, Exit | None)  # then another thread must close its task
            closing.append(self._start(worker.handle, Exit(())) if is_stuck else worker.thread)
            worker.inbox.put(_EXIT)
        while any(thread.is_alive() for thread in closing) and clock.read() < limit:
            self._surroundings.ask_for_time(1.0)
            time.sleep(CHECK_SECONDS / 5)

    def _hand_out(self, look: Callable[[], None]) -> None:
        due = next_look = 0.0
        while self._crash is None:
            if (message := self._link.receive(CHECK_SECONDS)) is not None:
                if not isinstance(request := wire.decode_request(message), Letters):
                    return
                for letter in request.letters:
                    self._pass_on(*letter)
            if time.monotonic() > due:
                self._surroundings.progress[TICK] += 1
                self._stop_overdue()
                due = time.monotonic() + CHECK_SECONDS
                if due > next_look:
                    began = time.thread_time()
                    look()
                    next_look = due + (time.thread_time() - began) / _LOOK_SHARE
        raise RuntimeError("A thread of the worker has failed.") from self._crash

    def _pass_on(self, number: int, content: bytes | int | None, limit: float | None) -> None:
        if content is None:
            return self._abandon(number)
        if (worker := self._threads.get(number)) is None and isinstance(content, bytes):
            progress, open_buffers = array("q", [IDLE, 1, 0]), partial(_open_buffers, self._buffers)
            surroundings = Surroundings(progress, open_buffers, shares_memory=False)
            worker = self._threads[number] = _Thread(surroundings, self._factory)
            self._unclosed.add(worker)
            worker.thread = self._start(self._work, number, worker)
        if worker and isinstance(content, int):
            worker.progress[STOPPED] = content
        elif worker and isinstance(content, bytes):
            worker.limit, worker.clock, self._busy[number] = limit, Stopwatch(), worker
            worker.inbox.put(content)

    def _stop_overdue(self) -> None:
        for number, worker in self._busy.copy().items():
            limit, (running, tick, _) = worker.limit, worker.progress
            if limit and is_overdue(worker.clock, limit, running, tick, 0) and self._busy.pop(number, None):
                frame = sys._current_frames().get(worker.thread.ident or 0)  # noqa: SLF001
                self._outbox.put((number, "".join(traceback.format_stack(frame)), None, 0))
                self._abandon(number)

    def _abandon(self, number: int) -> None:
        self._busy.pop(number, None)
        if worker := self._threads.pop(number, None):
            if isinstance(worker.request, Exit):
                self._unclosed.discard(worker)
            self._buffers = []  # its successor must not share a row with it
            worker.turn.close()
            if worker.progress[RUNNING] != IDLE:  # an endless loop would slow all other threads
                interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                interrupt(ctypes.c_ulong(worker.thread.ident or 0), ctypes.py_object(GivenUp))
            worker.inbox.put(_EXIT)

    def _work(self, number: int, worker: _Thread) -> None:
        with own_generators.OwnGenerators(number).in_use:  # for the imports of `task_fn`
            while type(worker.request) is not Exit:
                with suppress(GivenUp):
                    worker.request, worker.stepped = None, (None, 0)
                    worker.request = wire.decode_request(worker.inbox.get())
                    reply = worker.handle(worker.request)
                    if self._busy.pop(number, None):
                        self._outbox.put((number, None if reply is QUIET else reply, *worker.stepped))
        self._threads.pop(number, None)
        self._unclosed.discard(worker)

    def _send_replies(self) -> None:
        with suppress(OSError):
            while True:
                replies = [self._outbox.get()]
                if len(self._busy) > _FEW_THREADS:
                    time.sleep(_BUNDLING_SECONDS)
                replies += [self._outbox.get() for _ in range(self._outbox.qsize())]
                for buffers, group in groupby(replies, itemgetter(2)):
                    numbers, values, _, tasks = zip(*group, strict=True)
                    rows = buffers and buffers.get_rows(list(tasks), after_step=True, shares_memory=False)
                    bundle = Reply(dict(zip(numbers, values, strict=True)), rows=rows)
                    self._link.send(wire.encode_reply(bundle))

    def _start(self, work: Callable[..., object], *arguments: Any) -> threading.Thread:
        def run() -> None:
            try:
                with suppress(GivenUp):
                    work(*arguments)
            except BaseException as error:
                self._crash = error

        # With the main thread's context, which has numpy's error settings and what the initializer has set.
        thread = threading.Thread(target=copy_context().run, args=(run,), daemon=True)
        thread.start()
        return thread


def _look(watch: SharingWatch, has_moved: Callable[[], bool], count: int) -> None:
    if watch.has_unknown_code and _constructing.acquire(blocking=False):
        with suppress(RuntimeError, KeyError):  # a task has changed a dict meanwhile
            watch.look()
        _constructing.release()
    if count > 1 and watch.conflict:
        notice(_CONFLICT.format(watch.conflict))
    if has_moved():
        notice(_CONFLICT.format(_SHARED))


def _open_buffers(held: list[Buffers], layout: Layout, count: int) -> Buffers:
    if not held:
        held.append(Buffers(layout, count, mmap.mmap(-1, Buffers.size(layout, count))))
    return held[0]
