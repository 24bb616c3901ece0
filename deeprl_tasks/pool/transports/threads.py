"""Each task as a worker of its own, which is a thread of a local process.

To the rest of the pool a thread is like any other worker: it has one request in flight, and can be lost and
replaced. The threads of a process share its pipe, on which requests and replies travel in bundles, in both
directions at once. ``thread_host.py`` is the other end.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.errors import TaskTimeout
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import QUIET, Build, Exit, Reply, Request, Step
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.base import Finished, R, Transport
from deeprl_tasks.pool.transports.channel import wait_for_any
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection
from deeprl_tasks.pool.transports.local import LocalTransport
from deeprl_tasks.pool.transports.thread_host import Letters

# A process stops its threads by itself. Only one that has stood still for this much longer is killed.
_GRACE_SECONDS = 1.0
_BUNDLE = 64

_numbers = count()


class _Host:
    """The caller's end of one process."""

    def __init__(self, process: Any, unpack: Callable[[Reply[Any]], None]) -> None:
        self.process, self._unpack = process, unpack
        self.letters = Letters((), [])
        self.busy: dict[int, ThreadConnection] = {}
        #: Whether an exception may have lost a bundle.
        self.torn = False
        #: What ended the process.
        self.loss: Failure | None = None
        process.send(Build(process.tasks, {}), None)  # takes the recipe there

    def exchange(self) -> bool:
        """Take in the replies that have come, and send the letters. True if a thread has got its reply."""
        process, waiting, self.torn = self.process, len(self.busy), True
        limits = [each.limit for each in self.busy.values() if each.limit]
        process.limit = min(limits) + _GRACE_SECONDS if limits else None
        while (bundle := process.receive(False)) is not None and not bundle.failures:
            self._unpack(bundle)
            for number, reply in bundle.values.items():
                if number in self.busy:
                    self.busy.pop(number).take(reply or QUIET)
        letters, self.letters = self.letters, Letters((), [])
        if bundle is not None:
            self.loss, unsent = bundle.failures[0], {number for number, *_ in letters.letters}
            while self.busy:
                number, thread = self.busy.popitem()
                thread.lose(self.loss, was_running=number not in unsent)
        elif letters.letters:
            process.send(letters, process.limit)
        process.busy = self.torn = False
        return len(self.busy) < waiting


class ThreadConnection(Connection):
    """Talks to one thread. What it sends goes out in its host's next exchange."""

    def __init__(self, host: _Host, tasks: range) -> None:
        super().__init__(tasks)
        self.pid, self._host, self._number = host.process.pid, host, next(_numbers)
        self.limit: float | None = None
        self._reply: Reply[Any] | None = None
        self._is_last = False

    def __str__(self) -> str:
        return f"The thread of task {self.tasks.start}"

    def send(self, request: Request[Any], limit: float | None) -> None:
        self.busy, self.limit, self._is_last = True, limit, type(request) is Exit
        if self._host.loss:
            return self.lose(self._host.loss, was_running=False)
        self._host.busy[self._number] = self
        # Without its task, a step's header is the same for all threads, and so is encoded only once.
        self._post(wire.encode_request(Step(range(0), request.actions) if type(request) is Step else request))

    def receive(self, block: bool) -> Reply[Any] | None:
        if block and self._reply is None and not self._host.exchange():
            wait_for_any([self._host.process.channel], CHECK_SECONDS)
        reply, self._reply = self._reply, None
        if reply is not None:
            self.alive, self.busy = not self._is_last, False
        return reply

    def take(self, reply: Reply[Any] | str) -> None:
        """A thread that was over its limit has its stack in place of a reply."""
        if isinstance(reply, str):
            problem = f"went over the timeout of {self.limit:g} s, and its thread was abandoned."
            return self.lose(Failure(0, problem, reply, error_class=TaskTimeout, lost=True), True)
        self._reply = reply

    def lose(self, failure: Failure, was_running: bool) -> None:
        problem = (
            failure.problem.replace("was not running", "was running") if was_running else failure.problem
        )
        own = dataclasses.replace(failure, index=self.tasks.start, problem=problem, was_running=was_running)
        self._reply, self._is_last = Reply(failures=[own]), True

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            self._host.busy.pop(self._number, None)
            self._post(None)

    interrupt = kill

    def stop_rollout(self, ticket: int) -> None:
        self._post(ticket)

    def _post(self, content: bytes | int | None) -> None:
        self._host.letters.letters.append((self._number, content, self.limit))


class ThreadTransport(Transport):
    """``processes`` holds the threads, and ``places`` has the tasks of each of its workers."""

    def __init__(self, processes: LocalTransport, places: list[range]) -> None:
        super().__init__(processes.settings)
        self._processes, self._places, self.copies_task_fns = processes, places, processes.copies_task_fns
        self._hosts: dict[range, _Host] = {}

    def submit(self, request: Request[Any]) -> None:
        super().submit(request)
        if not self.collects_soon:
            self._exchange()

    def collect(self, block: bool, among: Sequence[range] | None = None) -> Finished:
        self._exchange()
        return super().collect(block, among)

    def split(self, request: R) -> list[tuple[range, R]]:
        if not isinstance(request, Step) or len(request.tasks) == 1:
            return super().split(request)
        shares = enumerate(map(self.share_of, request.tasks))
        return [(share, type(request)(share, request.actions[row : row + 1])) for row, share in shares]

    def stop_rollouts(self) -> None:
        super().stop_rollouts()
        self._exchange()

    def close(self) -> list[Failure]:
        if not any(each.alive for each in self._connections.values()):  # as after `terminate`
            for host in self._hosts.values():
                host.process.kill()
        return super().close()

    def _send_next(self, connection: Connection) -> None:
        super()._send_next(connection)
        if (
            len(self.in_flight) % _BUNDLE == 0
        ):  # these threads can start while the others' letters are written
            self._exchange()

    def _exchange(self) -> bool:
        has_news = False
        with interrupts_deferred():
            for host in self._hosts.values():
                if host.torn:
                    host.process.kill()
                if host.busy or host.letters.letters:
                    has_news |= host.exchange()
        return has_news

    def _launch(self, share: range) -> Connection:
        if not self._hosts:
            self._processes.arrange(self._places)
        place = self._processes.share_of(share.start)
        if not self._processes.is_alive(place):
            self._hosts[place].exchange()  # tells the threads that it had
            self._processes.replace(place)
        if place not in self._hosts or not self._hosts[place].process.alive:
            self._hosts[place] = _Host(self._processes.connection(place), self._unpack)
        return ThreadConnection(self._hosts[place], share)

    def _wait(self, connections: Sequence[Connection]) -> None:
        if not self._exchange() and (busy := [each for each in self._hosts.values() if each.busy]):
            wait_for_any([each.process.channel for each in busy], CHECK_SECONDS)
            self._exchange()

    def _free(self) -> None:
        self._hosts.clear()
        self._processes.close()
