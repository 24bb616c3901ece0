"""Workers as local subprocesses: commands go through pipes, and results through shared memory.

With the compiled exchange, steps go through shared memory too. A step of all tasks is a broadcast: it is
posted to all workers in one call and awaited in another, or without the exchange in two short loops. Only if
it takes long, or a worker has more to say than the buffers hold, is it divided among their connections.
"""

import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from deeprl_tasks.common.children import kill_together
from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.errors import NotReady, TaskTimeout
from deeprl_tasks.pool.protocol.buffers import Buffers, Columns, Slot, rollout_states
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import QUIET, Request, Step
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import CLOSED, Finished, Transport
from deeprl_tasks.pool.transports.channel import SHORT_BYTES, wait_for_any
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection
from deeprl_tasks.pool.transports.local_connection import LocalConnection, Site
from deeprl_tasks.pool.transports.process import signals_held

_FORK_SECONDS, _FORK_ATTEMPTS = 10.0, 3
# With their header, these fit a pipe whether or not the worker reads.
_SHORT_ACTIONS = SHORT_BYTES - 500
# Elsewhere, shared memory is a temporary file, and this much of it would be written to disk.
_SHARES_ROLLOUTS = sys.platform == "linux"


class LocalTransport(Transport):
    """With ``forks``, workers are forks of the caller; otherwise ``recipe`` must have been packed."""

    def __init__(self, settings: Settings, recipe: TaskRecipe, forks: bool) -> None:
        super().__init__(settings)
        self.copies_task_fns = not forks
        #: The step of all tasks that is in flight, until it is collected or divided.
        self._broadcast: Step | None = None
        #: The number of tasks in each share.
        self._sizes: list[int] = []
        #: Each share's connection, if a broadcast goes through their pipes.
        self._piped: list[LocalConnection] = []
        self.site = Site(recipe, forks)
        self._exchange = self.site.exchange

    def submit(self, request: Request[Any]) -> None:
        if type(request) is Step and type(request.tasks) is range and len(request.tasks) == self._count:
            actions = request.actions
            if self.site.slots:
                self._broadcast, self.in_flight = request, self.site.slots
                if self._exchange.post_all(self.site.slots, self._sizes, actions):
                    return
                self._broadcast, self.in_flight = None, []
            elif self._piped and type(actions) is np.ndarray and actions.nbytes < _SHORT_ACTIONS:
                return self._post_by_pipes(request)
        super().submit(request)

    def collect(self, block: bool, among: Sequence[range] | None = None) -> Finished:
        if (step := self._broadcast) is not None:
            seconds = CHECK_SECONDS if block else 0
            if self._exchange:
                quiet = self._exchange.wait_for_slots(self.site.slots, True, seconds, self.site.caller_polls)
            else:
                quiet = self._wait_by_pipes(seconds)
            if quiet and not self._closed:
                self._broadcast, self.in_flight = None, []
                return [(step, QUIET)]
            self._divide_broadcast()
        return super().collect(block, among)

    def is_busy(self, tasks: Sequence[int]) -> bool:
        return self._broadcast is not None or super().is_busy(tasks)

    def stepping(self) -> set[int]:
        self._divide_broadcast()
        return super().stepping()

    def arrange(self, shares: list[range]) -> None:
        super().arrange(shares)
        # With many more workers than cores, polling would only take the core from them. Without the exchange,
        # the caller cannot tell when it keeps two workers on one core, so it needs a core of its own.
        most = 2 * self.cores() if self._exchange else self.cores() - 1
        self.site.caller_polls = len(shares) <= most and not self.site.recipe.threads
        self._list_slots()

    def replace(self, share: range) -> None:
        try:
            super().replace(share)
        finally:
            self._list_slots()

    def dismiss_set_aside(self) -> None:
        if self._set_aside:
            super().dismiss_set_aside()
            self._list_slots()

    def abandon_requests(self) -> None:
        self._divide_broadcast()
        self.in_flight = []
        super().abandon_requests()
        self._list_slots()

    def dismiss(self, shares: Iterable[range]) -> list[Failure]:
        self._divide_broadcast()
        return super().dismiss(shares)

    def allocate(self, layout: Layout) -> None:
        self.buffers = Buffers(
            layout, self._count, self.site.states.reserve(Buffers.size(layout, self._count))
        )

    def rollout_states(self, steps: int, slot: Slot) -> Columns | None:
        if _SHARES_ROLLOUTS and self.buffers and not any(leaf.loose for leaf in self.buffers.layout.leaves):
            with suppress(MemoryError):
                return rollout_states(
                    self.buffers.layout, steps, self._count, slot, self.site.rollouts.reserve
                )
        return None

    def place_for_weights(self, size: int, in_use: Sequence[range]) -> tuple[range, Any] | None:
        start = 0
        for other in sorted(in_use, key=lambda place: place.start):
            if other.start < start + size:
                start = other.stop + -other.stop % mmap.PAGESIZE
        if _SHARES_ROLLOUTS and size:
            with suppress(MemoryError):
                return range(start, start + size), self.site.weights.reserve(start + size)
        return None

    def _post_by_pipes(self, step: Step) -> None:
        for connection in self._piped:
            connection.torn = True
        self._broadcast, self.in_flight = step, self._piped
        for connection in self._piped:
            connection.post(step.actions)

    def _wait_by_pipes(self, seconds: float) -> bool:
        if quiet := all(each.answers_quietly(seconds) for each in self._piped):
            for connection in self._piped:
                connection.early_reply = None
        return quiet

    def _divide_broadcast(self) -> None:
        if (step := self._broadcast) is not None:
            self.in_flight = []
            for connection in self._local(self._connections.values()):
                connection.queue.clear()
                connection.queue.append(step.only(connection.tasks))
                connection.expect_reply(self.settings.timeout)
                self.in_flight.append(connection)
            self._broadcast = None

    def _list_slots(self) -> None:
        connections = self._local(map(self.connection, self.shares))
        self._piped = [] if self._exchange or self.site.recipe.threads else connections
        slots = [each.slot for each in connections]
        self.site.slots, self._sizes = slots if all(slots) else [], list(map(len, self.shares))

    def _launch(self, share: range) -> Connection:
        earlier = [each for each in self.site.launched if each.tasks.start == share.start]
        self._kill([each for each in earlier if each is not self._set_aside.get(share)])
        self.site.launched = [each for each in self.site.launched if each.alive]
        self.site.prepare_for(len(self.shares))
        if self._closed:  # by a signal handler
            raise NotReady(CLOSED)
        # A fork deadlocks if another thread held a library's lock just then. The next may not.
        for _ in range(_FORK_ATTEMPTS):
            with interrupts_deferred(), signals_held():
                connection = LocalConnection(self.site, share)
            if not self.site.forks or connection.boots_within(_FORK_SECONDS):
                return connection
            connection.kill()
        raise TaskTimeout(
            f"The forked worker for task {share.start} hung {_FORK_ATTEMPTS} times before it could start. "
            'This process has threads or gRPC channels that do not survive a fork. Use start_method="spawn".',
            share.start,
        )

    def _wait(self, connections: Sequence[Connection]) -> None:
        local = self._local(connections)
        slots = [each.slot for each in local]
        if all(slot and not slot.has_message for slot in slots):
            self._exchange.wait_for_slots(slots, False, CHECK_SECONDS, local[0].polls)
        else:  # with the exchange, a long reply is on its way, and the other workers can wait for it
            seconds = 0.001 if self._exchange else CHECK_SECONDS
            wait_for_any([each.channel for each in local], seconds, local[0].polls)

    def _kill(self, connections: Sequence[Connection]) -> None:
        with interrupts_deferred():
            kill_together([each.process for each in self._local(connections) if each.alive])
            super()._kill(connections)

    def _free(self) -> None:
        self._kill(self.site.launched)
        self.site.close()

    @staticmethod
    def _local(connections: Iterable[Connection]) -> list[LocalConnection]:
        return [each for each in connections if isinstance(each, LocalConnection)]
