"""Runs the worker in the caller's own process."""

import os
from collections.abc import Sequence

from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import IDLE, Blueprint, Reply, Request
from deeprl_tasks.pool.transports.base import Transport, Worker
from deeprl_tasks.pool.worker import ProcessWrapper


class InlineWorker(Worker):
    def __init__(self, wrapper: ProcessWrapper, first_task: int) -> None:
        self.pid = os.getpid()
        self.first_task = first_task
        self._handle = wrapper.handle
        self._reply: Reply | None = None

    def submit(self, request: Request, limit: float | None) -> None:
        self._reply = self._handle(request)
        self.busy = True

    def receive(self, block: bool) -> Reply | None:
        self.busy = False
        return self._reply

    def kill(self, grace: float = 0.0) -> None:
        self.alive = False
        self._handle = lambda request: Reply()  # lets go of the tasks


class InlineTransport(Transport):
    _buffers: Buffers

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint

    def launch(self, first_task: int) -> Worker:
        wrapper = ProcessWrapper([IDLE, 0], lambda layout, count: self._buffers, False, self._blueprint)
        return InlineWorker(wrapper, first_task)

    def allocate(self, layout: Layout, count: int) -> Buffers:
        self._buffers = Buffers(layout, count)
        return self._buffers

    def wait(self, workers: Sequence[Worker]) -> None:
        """Replies are there as soon as ``submit`` returns."""

    def close(self) -> None:
        """There is nothing to free."""
