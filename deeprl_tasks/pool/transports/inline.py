"""Runs the one worker in the caller's own process."""

import os
from array import array
from collections.abc import Sequence
from typing import Any

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import QUIET, Reply, Request
from deeprl_tasks.pool.protocol.progress import IDLE
from deeprl_tasks.pool.transports.base import CLOSED, Finished, Transport
from deeprl_tasks.pool.transports.connection import Connection
from deeprl_tasks.pool.worker.wrapper import ProcessWrapper, Surroundings


class InlineConnection(Connection):
    """Calls the worker directly."""

    def __init__(self, tasks: range, worker: ProcessWrapper) -> None:
        super().__init__(tasks)
        self.pid = os.getpid()
        self.handle = worker.handle
        self._reply: Reply[Any] | None = None

    def send(self, request: Request[Any], limit: float | None) -> None:
        self._reply = self.handle(request)
        self.busy = True

    def receive(self, block: bool) -> Reply[Any] | None:
        self.busy = False
        return self._reply

    def kill(self) -> None:
        self.alive = False
        self.handle = lambda request: Reply()  # lets go of the tasks


class InlineTransport(Transport):
    """A request is carried out as it is submitted, so there is nothing to divide, queue or wait for.

    ``in_flight`` holds the finished requests, until they are collected.
    """

    copies_task_fns = False
    _connection: InlineConnection

    def submit(self, request: Request[Any]) -> None:
        if request.tasks:
            reply = self._connection.handle(request)
            if reply is not QUIET:
                self._unpack(reply)
            self.in_flight.append((request, reply))

    def collect(self, block: bool, among: Sequence[range] | None = None) -> Finished:
        if self._closed:  # by a signal handler
            raise NotReady(CLOSED)
        finished, self.in_flight = self.in_flight, []
        return finished

    def is_busy(self, tasks: Sequence[int]) -> bool:
        return bool(self.in_flight)

    def abandon_requests(self) -> None:
        self.in_flight = []

    def _launch(self, share: range) -> Connection:
        surroundings = Surroundings(array("q", [IDLE, 0, 0]), self._open_buffers, own_process=False)
        self._connection = InlineConnection(share, ProcessWrapper(surroundings, self.settings.recipe))
        return self._connection

    def _open_buffers(self, layout: Layout, count: int) -> Buffers:
        return self.buffers or Buffers(layout, count)

    def _wait(self, connections: Sequence[Connection]) -> None:
        """Replies are there as soon as ``send`` returns."""

    def _free(self) -> None:
        self._kill(list(self._connections.values()))
