"""What runs inside a worker's actor."""

import dataclasses
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from deeprl_tasks.common.children import thread_caps
from deeprl_tasks.common.guardian import guard_this_process
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import Build, Exit, Play
from deeprl_tasks.pool.protocol.output import Output
from deeprl_tasks.pool.protocol.progress import LOADING, TICK
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.ray import trace
from deeprl_tasks.pool.worker.closing import accept_interrupts
from deeprl_tasks.pool.worker.wrapper import ProcessWrapper, Surroundings


class Address(NamedTuple):
    """Where a worker runs."""

    pid: int
    node: str
    trace_file: str


class Host:
    """Runs one worker inside an actor."""

    def __init__(self) -> None:
        # Ray has set OMP_NUM_THREADS to the actor's CPUs, and no library has read it yet.
        os.environ.update(thread_caps())
        # Ray's handler raises SystemExit, which would pass for the failure of a task.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        trace_file, self._progress = trace.begin()
        accept_interrupts(self._progress)
        self._address = Address(os.getpid(), ray.get_runtime_context().get_node_id(), trace_file)
        if sys.platform != "win32":
            self._guardian = guard_this_process()
        # The pages of other workers' rows are never touched, so the buffers of the whole pool cost nothing.
        self._outputs: list[Output] = []
        self._worker = ProcessWrapper(
            Surroundings(self._progress, Buffers, shares_memory=False, send_output=self._keep)
        )

    def address(self) -> Address:
        return self._address

    def handle(self, message: bytes, stored: Any = None) -> Any:
        """The encoded reply. A rollout's states go beside it, for Ray to pass on uncopied.

        ``stored`` is the request's recipe or its policy's weights, which came through Ray's object store.
        """
        request = wire.decode_request(message)
        if stored is not None and isinstance(request, Build):
            request.recipe = pickling.load(stored)
        elif stored is not None and isinstance(request, Play):
            request.policy = request.policy._replace(weights=stored)
        reply, states = self._worker.handle(request), None
        if isinstance(request, Play):
            for trajectory in reply.values.values():
                states, trajectory.states = trajectory.states, []
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            reply = dataclasses.replace(reply, outputs=outputs)
        answer = wire.encode_reply(reply)
        if isinstance(request, Exit):
            self._tidy_up()
        self._progress[TICK] = LOADING  # the time on the network is no task's
        return answer if states is None else (answer, states)

    def _keep(self, output: Output) -> None:
        self._outputs.append(output)

    def _tidy_up(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(OSError):
            os.remove(self._address.trace_file)
