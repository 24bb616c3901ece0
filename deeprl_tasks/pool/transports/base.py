"""What all transports have in common: they divide a request among the workers, and collect the replies."""

import dataclasses
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.common.notices import logger, notice
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import NotReady, TaskTimeout
from deeprl_tasks.pool.protocol.buffers import Buffers, Columns, Slot
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import QUIET, Exit, Play, Reply, Request
from deeprl_tasks.pool.protocol.output import deliver
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.connection import Connection
from deeprl_tasks.pool.worker.closing import EXTRA_SECONDS

CLOSED = "The pool is closed. Make a new ParallelizedTask."
# How long a worker may take to finish a request whose result nobody wants any more; and before it is
# interrupted, if it is to close its tasks.
_ABANDON_SECONDS, _STUCK_SECONDS = 3.0, 2.0

T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])
#: Requests to one worker each, with their replies.
Finished: TypeAlias = list[tuple[Request[Any], Reply[Any]]]


class Transport(ABC):
    """A pool's workers, and the buffers that their results appear in.

    A worker is known by its share: the consecutive tasks that it holds.
    """

    #: Whether each task gets a copy of what its function captures.
    copies_task_fns = True
    #: Set while `collect` is sure to follow, so that requests may wait for it and travel together.
    collects_soon = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        #: None until the layout of the states is known.
        self.buffers: Buffers | None = None
        self.shares: list[range] = []
        self._count = settings.num_workers
        self._connections: dict[range, Connection] = {}
        #: Workers that wait while a new one for their share is tried.
        self._set_aside: dict[range, Connection] = {}
        self._share_of: list[range] = []
        #: The connections that have a request in flight. Other code may only ask whether it is empty.
        self.in_flight: list[Any] = []
        self._closed = False

    # Requests and replies

    def submit(self, request: Request[Any]) -> None:
        """Send each worker its part of ``request``, or queue it behind the one in flight."""
        for share, part in self.split(request):
            connection = self._connections[share]
            connection.queue.append(part)
            if len(connection.queue) == 1:
                self.in_flight.append(connection)
                self._send_next(connection)

    def collect(self, block: bool, among: Sequence[range] | None = None) -> Finished:
        """The requests that have been answered; with ``block``, at least one if any is in flight.

        A worker that reports a failure is waited for until it is idle, so that it can be repaired at once.
        """
        finished: Finished = []
        chosen = None if among is None or among is self.shares else set(among)
        while busy := [each for each in self.in_flight if chosen is None or each.tasks in chosen]:
            for connection in busy:
                if (reply := connection.receive(block and len(busy) == 1)) is not None:
                    self._take(connection, reply, finished)
            if finished or not block:
                break
            if len(busy) > 1:
                self._wait(busy)
        if self._closed:  # by a signal handler
            raise NotReady(CLOSED)
        return finished

    def ask(self, request: Request[T], wait_for_all: bool = False) -> Reply[T]:
        """Have idle workers answer side by side. The first failure ends the wait, unless ``wait_for_all``."""
        answer: Reply[T] = Reply()
        shares = self.shares_of(request.tasks)
        self.submit(request)
        while self.is_busy(request.tasks) and (wait_for_all or not answer.failures):
            for _, reply in self.collect(True, shares):
                answer.add(reply)
        return answer

    def is_busy(self, tasks: Sequence[int]) -> bool:
        """Whether any of these tasks' workers has a request in flight."""
        if not self.in_flight or len(tasks) == self._count:
            return bool(self.in_flight)
        return any(self._connections[share].queue for share in self.shares_of(tasks))

    def stepping(self) -> set[int]:
        """The tasks whose requests have not been collected."""
        return {
            task for connection in self.in_flight for request in connection.queue for task in request.tasks
        }

    def stop_rollouts(self) -> None:
        """Have the workers cut short the rollouts that they are playing. This does not wait."""
        for connection in self._connections.values():
            if connection.alive and connection.queue and isinstance(request := connection.queue[0], Play):
                connection.stop_rollout(request.ticket)

    def split(self, request: R) -> list[tuple[range, R]]:
        """Each worker's part of ``request``."""
        if type(request.tasks) is range:
            return [(share, request.only(share)) for share in self.shares_of(request.tasks)]
        groups: dict[range, list[int]] = {}
        for task in request.tasks:
            groups.setdefault(self._share_of[task], []).append(task)
        return [(share, request if len(groups) == 1 else request.only(its)) for share, its in groups.items()]

    def _send_next(self, connection: Connection) -> None:
        request = connection.queue[0]
        limit = self.settings.start_timeout if request.builds else self.settings.timeout
        if type(request) is not Play:
            return connection.send(request, limit)
        code, known, connection.policy_code = request.policy.code, connection.policy_code, b""
        if code == known:
            request = dataclasses.replace(request, policy=request.policy._replace(code=b""))
        connection.send(request, limit)
        connection.policy_code = code  # only now, as an interrupt may have come before the message went

    def _take(self, connection: Connection, reply: Reply[Any] | None, finished: Finished) -> None:
        failed, queue = False, connection.queue
        while queue and (reply is not None or failed):
            if reply is not None:
                request = queue.popleft()
                finished.append((request, reply))
                if not connection.alive:
                    reply.not_done = set(request.tasks)
                    finished += [(waiting, Reply(not_done=set(waiting.tasks))) for waiting in queue]
                    queue.clear()
                elif reply is not QUIET:
                    self._unpack(reply)
                    failed = failed or bool(reply.failures or reply.move)
                if queue:
                    self._send_next(connection)
            reply = connection.receive(True) if queue and failed else None
        if not queue and connection in self.in_flight:
            self.in_flight.remove(connection)

    def _unpack(self, reply: Reply[Any]) -> None:
        """Take from a reply what is for the buffers and for the user's log."""
        if self.buffers is not None and reply.rows is not None:
            self.buffers.put_rows(reply.rows)
        for output in reply.outputs:
            deliver(output)
        for message in reply.notices:
            notice(message)

    # Workers

    def share_of(self, task: int) -> range:
        return self._share_of[task]

    def shares_of(self, tasks: Sequence[int]) -> list[range]:
        if len(tasks) == self._count:
            return self.shares
        return list(dict.fromkeys(self._share_of[task] for task in tasks))

    def connection(self, share: range) -> Connection:
        return self._connections[share]

    def is_alive(self, share: range) -> bool:
        return self._connections[share].alive

    def arrange(self, shares: list[range]) -> None:
        """Give each share a worker. A living one that holds a share's first task keeps it."""
        living = {share.start: each for share, each in self._connections.items() if each.alive}
        self.shares, self._share_of = shares, [share for share in shares for _ in share]
        self._connections = {share: living[share.start] for share in shares if share.start in living}
        for share in shares:
            if share in self._connections:
                self._connections[share].tasks = share
            else:
                self._connections[share] = self._launch(share)

    def replace(self, share: range) -> None:
        if self._closed:
            raise NotReady(CLOSED)
        self._connections[share].kill()
        self._connections[share] = self._launch(share)

    def set_aside(self, share: range) -> None:
        """Like ``replace``, but the earlier worker lives on."""
        self._set_aside[share] = self._connections[share]
        self._connections[share] = self._launch(share)

    def put_back(self, share: range) -> None:
        """Undo ``set_aside``. It is the new worker that now awaits its dismissal."""
        self._connections[share], self._set_aside[share] = self._set_aside[share], self._connections[share]

    def dismiss_set_aside(self) -> None:
        if self._set_aside:
            self._dismiss(list(self._set_aside.values()))
            self._set_aside.clear()

    def abandon_requests(self) -> None:
        """Drop all that is under way. A worker that cannot be brought back in step is killed."""
        self.dismiss_set_aside()
        self._drain(list(self._connections.values()), _ABANDON_SECONDS)

    def abandon(self, share: range) -> None:
        """The same for one worker, at once."""
        self._drain([self._connections[share]], 0)

    def dismiss(self, shares: Iterable[range]) -> list[Failure]:
        """Have these workers close their tasks and exit, in bounded time. Returns what went wrong."""
        return self._dismiss([*(self._connections[share] for share in shares), *self._set_aside.values()])

    def _dismiss(self, connections: list[Connection]) -> list[Failure]:
        limit = self.settings.recipe.close_timeout
        return self._drain(connections, min(limit, _STUCK_SECONDS) if limit else math.inf, then_exit=True)

    def close(self) -> list[Failure]:
        """End all workers and free everything. Returns the failures in closing the tasks."""
        try:
            was_closed, self._closed = self._closed, True
            return [] if was_closed else self.dismiss(list(self._connections))
        finally:
            with interrupts_deferred():
                if self.buffers is not None:
                    self.buffers.release()
                self._free()

    def _drain(self, connections: list[Connection], seconds: float, then_exit: bool = False) -> list[Failure]:
        """Wait ``seconds`` for the requests in flight, and with ``then_exit`` for the workers' ends.

        A worker has ``close_timeout`` for each task that it closes, and again to end.
        """
        clock, limit = Stopwatch(), self.settings.recipe.close_timeout or math.inf
        self.in_flight = [each for each in self.in_flight if each not in connections]
        for connection in connections:
            connection.queue.clear()
            if connection.torn:
                connection.kill()
        deadlines = {each: seconds for each in connections if each.alive}
        exiting: set[Connection] = set()
        interrupted: set[Connection] = set()
        failures: list[Failure] = []
        while deadlines:
            for connection in list(deadlines):
                reply = connection.receive(False) if connection.busy else None
                late, now = False, clock.read()
                if reply is not None and connection in exiting:
                    self._unpack(Reply(notices=reply.notices, outputs=reply.outputs))
                    late = any(failure.error_class is TaskTimeout for failure in reply.failures)
                    failures += [failure for failure in reply.failures if failure.was_running and not late]
                    deadlines[connection] = now + limit
                if then_exit and connection.alive and not connection.busy and connection not in exiting:
                    exiting.add(connection)
                    connection.send(
                        Exit(connection.tasks), limit + EXTRA_SECONDS if limit < math.inf else None
                    )
                    deadlines[connection] = now + (limit + EXTRA_SECONDS) * len(connection.tasks) + 1
                working = connection.alive and (connection.busy or (then_exit and connection.is_ending()))
                overdue = working and now > deadlines[connection]
                if overdue and then_exit and connection not in exiting | interrupted:
                    interrupted.add(connection)
                    connection.interrupt()
                    deadlines[connection] = now + connection.seconds_to_give_up
                elif overdue or late:
                    _warn_of_killing(connection, connection in exiting)
                    self._kill([connection])
                if not (working and connection.alive):
                    del deadlines[connection]
            if busy := [each for each in deadlines if each.busy]:
                self._wait(busy)
            elif deadlines:
                time.sleep(0.002)
        if then_exit:
            self._kill(connections)
        return failures

    # What each transport provides

    def cores(self) -> int:
        """How many workers can compute at once."""
        return usable_cores()

    def allocate(self, layout: Layout) -> None:
        """Make the caller's buffers."""
        self.buffers = Buffers(layout, self._count)

    def rollout_states(self, steps: int, slot: Slot) -> Columns | None:
        """Arrays that the workers can write a rollout's states to. With None, their replies hold these."""
        return None

    def place_for_weights(self, size: int, in_use: Sequence[range]) -> tuple[range, Any] | None:
        """A free place for a policy's weights, and its shared memory. With None, requests hold them."""
        return None

    @abstractmethod
    def _launch(self, share: range) -> Connection:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def _wait(self, connections: Sequence[Connection]) -> None:
        """Sleep until one of these busy workers may have a reply, and at most ``CHECK_SECONDS``."""

    def _kill(self, connections: Sequence[Connection]) -> None:
        """End these workers, and all that they started."""
        for connection in connections:
            connection.kill()

    @abstractmethod
    def _free(self) -> None:
        """Kill the workers that are left, and free everything. It may be called again."""


def _warn_of_killing(connection: Connection, closing: bool) -> None:
    remedy = " If its tasks, or threads that they started, need longer, raise close_timeout." * closing
    logger.warning("%s did not answer in time, and is killed.%s", connection, remedy)
