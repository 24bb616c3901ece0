"""Lets calls on different tasks wait at the same time, in a pool that takes one call at a time.

One thread takes the orders. It sends each step, and receives those that are over. Any other call, such as a
reset, has no form that can be left and taken up again. So it runs unchanged on a thread of its own, which
hands the pool back wherever it would wait for its task. Only one of these threads runs at any moment.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, Queue, SimpleQueue
from typing import Any

from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.caller.guard import Phase
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.scheduler import Scheduler, pause_after

_DROPPED = "Task {}'s call was dropped, after another task's failure or a cancellation. Call reset()."


class Turns:
    """``receive`` gives the result of each step that is over. A task may have one order at a time."""

    def __init__(self, scheduler: Scheduler, receive: Callable[[], dict[int, Any]]) -> None:
        self._scheduler, self._receive = scheduler, receive
        # Not a SimpleQueue, whose `get` can wait for ever if its timeout is very short.
        self._orders: Queue[Callable[[], None]] = Queue()
        self._futures: dict[int, Future[Any]] = {}
        #: For each call that waits: where to tell it to go on, or to raise an error.
        self._paused: dict[int, SimpleQueue[Exception | None]] = {}
        #: Where a call says that it has paused or ended, or what it has raised.
        self._back: SimpleQueue[Exception | None] = SimpleQueue()
        self._is_open = self._takes_orders = True
        threading.Thread(target=self._serve, name="turns", daemon=True).start()

    def order(self, task: int, work: Callable[[], Any], sends: bool = False) -> Future[Any]:
        """The result of ``work()``, or if that ``sends`` a step, of this step."""

        def begin() -> None:
            self._futures[task] = future
            if not sends:
                threading.Thread(target=self._call, args=(task, work), daemon=True).start()
            self._attempt(task, work if sends else self._take_pool_back)

        if not self._takes_orders:
            raise NotReady("The handles work only inside their `async with` block.")
        future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._orders.put(begin)
        return future

    def give_up(self, task: int) -> None:
        """End the task's order by building the task anew, unless that would cost others their worker."""
        scheduler, share = self._scheduler, self._scheduler.transport.share_of(task)

        def replace(_: None) -> None:
            scheduler.transport.abandon(share)
            self._fail(task, NotReady(_DROPPED.format(task)))
            scheduler.guard.phase = Phase.IN_CALL  # a call that raises leaves the whole pool broken
            scheduler.health.set_status(share, Status.UNKNOWN)
            scheduler.health.resetting.discard(task)
            scheduler.recovery.rebuild(share, [share])

        def begin() -> None:
            if task in self._futures and len(share) == 1:
                self._attempt(None, lambda: scheduler.guard.call(replace))

        self._orders.put(begin)

    def close(self) -> Future[None]:
        """If any order is still under way, the pool is then as after an interrupt."""

        def end() -> None:
            if self._futures and self._scheduler.guard.phase is Phase.IDLE:
                self._scheduler.guard.phase = Phase.BROKEN
            for task in list(self._futures):
                self._fail(task, NotReady(_DROPPED.format(task)))
            self._is_open = self._scheduler.transport.collects_soon = False
            future.set_result(None)

        future, self._takes_orders = Future[None](), False
        future.set_running_or_notify_cancel()
        self._orders.put(end)
        return future

    def _serve(self) -> None:
        transport, latest = self._scheduler.transport, time.monotonic()
        while self._is_open:
            with suppress(Empty):
                first = self._orders.get(
                    timeout=pause_after(time.monotonic() - latest) if self._futures else None
                )
                transport.collects_soon = True
                for begin in [first, *(self._orders.get() for _ in range(self._orders.qsize()))]:
                    begin()
                transport.collects_soon, latest = False, time.monotonic()
            if self._futures:
                self._attempt(None, self._collect)

    def _collect(self) -> None:
        if len(self._futures) == len(self._paused):
            self._scheduler.finishes_within(0)
        else:
            for task, result in self._receive().items():
                self._futures.pop(task).set_result(result)
        for task in self._paused and self._paused.keys() - self._scheduler.transport.stepping():
            if task in self._paused:  # or a failure has just dropped it
                self._paused.pop(task).put(None)
                self._attempt(task, self._take_pool_back)

    def _call(self, task: int, work: Callable[[], Any]) -> None:
        scheduler = self._scheduler

        def pause() -> None:
            # Calls on tasks of one worker could not be kept apart, and a first reset may involve all tasks.
            if len(scheduler.transport.share_of(task)) == 1 and scheduler.transport.buffers:
                news = self._paused[task] = SimpleQueue()
                scheduler.guard.phase = Phase.IDLE
                self._back.put(None)
                if error := news.get():
                    raise error
                scheduler.guard.phase, scheduler.dispatcher.meanwhile = Phase.IN_CALL, pause

        try:
            scheduler.dispatcher.meanwhile = pause
            result = work()
        except Exception as error:
            return self._back.put(error)
        scheduler.dispatcher.meanwhile = None
        self._futures.pop(task).set_result(result)
        self._back.put(None)

    def _take_pool_back(self) -> None:
        error = self._back.get()
        self._scheduler.dispatcher.meanwhile = None
        if error:
            raise error

    def _attempt(self, task: int | None, work: Callable[[], object]) -> None:
        """An error goes to the order of ``task``. One that has broken the pool ends all orders."""
        try:
            work()
        except Exception as error:
            if task is not None and self._scheduler.guard.phase is not Phase.BROKEN:
                return self._fail(task, error)
            for each in list(self._futures):
                dropped = NotReady(_DROPPED.format(each))
                dropped.__cause__ = error
                self._fail(each, dropped if isinstance(error, TaskError) and error.index != each else error)

    def _fail(self, task: int, error: Exception) -> None:
        if task in self._paused:
            self._paused.pop(task).put(error)
            self._back.get()
        self._futures.pop(task).set_exception(error)
