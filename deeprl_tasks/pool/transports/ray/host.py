"""What runs inside a worker's actor."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from deeprl_tasks.common.guardian import guard_this_process
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import LOADING, TICK, Command, Progress, Reply, Request
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.process import thread_caps
from deeprl_tasks.pool.transports.ray import trace
from deeprl_tasks.pool.transports.ray.rows import Index, Rows
from deeprl_tasks.pool.worker import ProcessWrapper


class Whereabouts(NamedTuple):
    pid: int
    node: str
    trace_file: str


class _MirroredWrapper(ProcessWrapper):
    """A worker whose buffers are its own, so that it must tell which rows each request changed."""

    _buffers: Buffers | None = None

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress, self._own_buffers)
        self._written: list[int] = []

    def answer(self, request: Request) -> tuple[Reply, Rows | None]:
        self._written = []
        reply, buffers = self.handle(request), self._buffers
        if buffers is None:
            return reply, None
        if request[0] == Command.STEP:
            return reply, Rows.of_step(buffers, self._all() if request[1] is None else list(request[1]))
        if request[0] == Command.ROLLOUT:
            return reply, Rows.of_states(buffers, self._all())
        return reply, Rows.of_states(buffers, self._written) if self._written else None

    def _send_cells(self, tasks: Iterable[int]) -> None:
        self._written = list(tasks)
        super()._send_cells(self._written)

    def _own_buffers(self, layout: Layout, count: int) -> Buffers:
        self._buffers = Buffers(layout, count)  # the pages of other workers' rows are never touched
        return self._buffers

    def _all(self) -> Index:
        return slice(min(self._slots), max(self._slots) + 1)


class Host:
    def __init__(self) -> None:
        # Ray has set OMP_NUM_THREADS to the actor's CPUs, and no library has read it yet.
        os.environ.update(thread_caps())
        # Ray's handler raises SystemExit, which would pass for the failure of a task.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        trace_file, self._progress = trace.begin()
        self._whereabouts = Whereabouts(os.getpid(), ray.get_runtime_context().get_node_id(), trace_file)
        if sys.platform != "win32":
            self._guardian = guard_this_process()
        self._wrapper = _MirroredWrapper(self._progress)

    def whereabouts(self) -> Whereabouts:
        return self._whereabouts

    def handle(self, message: bytes, blueprint: bytes | None = None, policy: bytes | None = None) -> Any:
        """The pickled reply and rows. A rollout's states go beside them, for Ray to pass on uncopied."""
        request = wire.decode_request(message)
        command = request[0]
        if policy is not None:
            request = (command, request[1]._replace(policy=policy))
        if blueprint is not None:
            request = (Command.SETUP, pickling.load(blueprint), request)
        reply, rows = self._wrapper.answer(request)
        states = None
        if command == Command.ROLLOUT and reply.value is not None:
            states, reply.value.states = reply.value.states, []
        answer = pickling.dump_data((wire.encode_reply(reply), rows))
        if command == Command.EXIT:
            self._tidy_up()
        self._progress[TICK] = LOADING  # the time on the network is no task's
        return answer if states is None else (answer, states)

    def handle_in_pieces(self, message: bytes, count: int) -> list[bytes]:
        answer = self.handle(message)
        size = -(-len(answer) // count)
        return [answer[piece * size : (piece + 1) * size] for piece in range(count)]

    def _tidy_up(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(OSError):
            os.remove(self._whereabouts.trace_file)
