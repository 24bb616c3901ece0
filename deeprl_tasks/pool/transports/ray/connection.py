"""The caller's end of one actor."""

import dataclasses
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError

from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import TaskError, TaskTimeout, WorkerDied
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Build, Play, Reply, Request
from deeprl_tasks.pool.protocol.progress import IDLE
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, Connection
from deeprl_tasks.pool.transports.ray.host import Address
from deeprl_tasks.pool.transports.ray.inspector import LOOKS_PER_LIMIT, SILENCE_SECONDS, Inspectors
from deeprl_tasks.pool.transports.ray.session import Session

# For when others take the room that there was, or a node is lost unnoticed. Ray would wait for ever.
_START_SECONDS = 120.0
# Fewer bytes of weights than this are quicker in the message than through the object store.
_STORED_BYTES = 1 << 16


class RayConnection(Connection):
    """Talks to one actor, and has its node's inspector look at it when it is slow or dead."""

    #: On its node, and 0 until the actor has started.
    pid = 0

    def __init__(
        self, tasks: range, actor: Any, cpus: float, recipe: Any, session: Session, inspectors: Inspectors
    ) -> None:
        super().__init__(tasks)
        #: The CPUs that it has reserved.
        self.cpus = cpus
        self.address: Address | None = None
        #: A reference to the answer that is due.
        self.due: Any = None
        self._session, self._inspectors = session, inspectors
        self._actor = actor
        self._address_reference = actor.call.remote("address")
        #: Runs from the first look at the actor.
        self._clock = Stopwatch()
        #: A reference to the recipe, until the actor has been sent it.
        self._recipe = recipe
        self._loss: Reply[Any] | None = None
        self._limit: float | None = None
        self._requests = 0
        #: A reference to an inspector's finding, and when it was asked for or the request was sent.
        self._look: Any = None
        self._looked = 0.0

    def send(self, request: Request[Any], limit: float | None) -> None:
        self.torn = self.busy = True
        self.due = self._look = None
        if self.alive and self._session.open:
            self.due = self._call(request)
        self._requests += 1
        self._limit, self._looked = limit, self._clock.read()
        self.torn = False

    def receive(self, block: bool) -> Reply[Any] | None:
        if self.alive and not self._session.open:
            self._lost(WorkerDied, "ended when Ray was shut down. Close pools before ray.shutdown().")
        if self.alive:
            try:
                if _is_ready(self.due, CHECK_SECONDS if block else 0):
                    return self._take_reply()
                self._watch()
            except RayError as error:
                self._died(error)
            if self.alive:
                return None
        self.busy = False
        return self._loss or self.loss(WorkerDied, IDLE, "was let go")

    def kill(self) -> None:
        if self.alive:
            if self._session.open:
                ray.kill(self._actor)
            self.alive = False
            self.due = self._look = self._address_reference = self._actor = self._recipe = None

    def stop_rollout(self, ticket: int) -> None:
        if self.address and self._session.open and not (self.due and _is_ready(self.due)):
            self._inspectors.stop_rollout(self.address, ticket)
            self.seconds_to_give_up = 6.0  # the inspector may have to start first

    def _call(self, request: Request[Any]) -> Any:
        if isinstance(request, Play) and len(request.policy.weights) >= _STORED_BYTES:
            stored = self._session.stored(request.policy.weights)
            request = dataclasses.replace(request, policy=request.policy._replace(weights=range(0)))
        elif isinstance(request, Build) and self._recipe:
            stored, self._recipe = self._recipe, None
        else:
            return self._actor.handle.remote(wire.encode_request(request))
        return self._actor.call.remote("handle", wire.encode_request(request), stored)

    def _take_reply(self) -> Reply[Any]:
        """Until its last lines this can be done again, so an interrupt loses nothing."""
        if self.address is None:
            self._learn_address()
        answer = ray.get(self.due)
        message, states = (answer, None) if type(answer) is bytes else answer
        reply = wire.decode_reply(message)
        if states is not None:
            reply.values[self.tasks.start].states = states
        self.busy, self.due = False, None
        return reply

    def _learn_address(self) -> None:
        address = ray.get(self._address_reference)
        self.pid, self.address = address.pid, address

    def _watch(self) -> None:
        now, limit = self._clock.read(), self._limit
        if self.address is None:
            allowed = max(limit or 0, _START_SECONDS)
            if _is_ready(self._address_reference):
                self._learn_address()
            elif now > allowed:
                advice = "Check that a node has room for its ray_options, or raise start_timeout"
                self._lost(TaskTimeout, f"got no actor from Ray in {allowed:g} s. {advice}.")
        elif limit is None:
            return
        elif self._look is None:
            if now - self._looked > limit / LOOKS_PER_LIMIT:
                self._look = self._inspectors.look(self.address, self._requests, limit)
                self._looked = now
        elif _is_ready(self._look):
            look, self._look = self._look, None
            with suppress(RayError):  # if the node is lost, the request will fail too
                if finding := ray.get(look):
                    self._give_up(self.timeout(finding.running, limit, finding.stack))
        elif now - self._looked > max(limit, SILENCE_SECONDS):
            self._lost(TaskTimeout, f"is on the Ray node {self.address.node}, which does not answer.")

    def _died(self, error: Exception) -> None:
        if self.address is None:
            with suppress(RayError):
                self._learn_address()
        if self.address is None:
            advice = "Each node needs deeprl_tasks, and what ray_options ask for."
            self._lost(WorkerDied, f"has no worker, as its Ray actor could not start. {advice}", str(error))
        elif finding := self._inspectors.examine(self.address):
            what = _cause_of_death(error, finding.stack)
            self._give_up(self.loss(WorkerDied, finding.running, what, finding.stack or str(error)))
        else:
            self._lost(WorkerDied, f"was lost with the Ray node {self.address.node}.")

    def _lost(self, error_class: type[TaskError], problem: str, trace: str = "") -> None:
        """For a loss that is no task's doing."""
        failure = Failure(self.tasks.start, problem, trace, None, error_class, lost=True, was_running=False)
        self._give_up(Reply(failures=[failure]))

    def _give_up(self, loss: Reply[Any]) -> None:
        self._loss = loss
        self.kill()


def _is_ready(reference: Any, seconds: float = 0) -> bool:
    # Not `ray.get` with a timeout, which would drop a transfer from another node that is under way.
    return bool(ray.wait([reference], timeout=seconds)[0])


def _cause_of_death(error: Exception, stack: str) -> str:
    """Completes "its worker ...". Ray keeps no exit status, but a crash in native code leaves its name."""
    if isinstance(error, OutOfMemoryError):
        return "was killed by Ray for lack of memory"
    headline, _, crash = stack.partition("\n")[0].partition(": ")
    return f"crashed ({crash})" if headline == "Fatal Python error" else "exited or was killed"
