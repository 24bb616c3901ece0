"""The caller's end of one actor."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import OutOfMemoryError, RayError

from deeprl_tasks.errors import TaskError, TaskTimeout, WorkerDied
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.protocol import IDLE, Command, Reply, Request
from deeprl_tasks.pool.transports import wire
from deeprl_tasks.pool.transports.base import CHECK_SECONDS, Worker
from deeprl_tasks.pool.transports.ray.host import Whereabouts
from deeprl_tasks.pool.transports.ray.sentry import SILENCE_SECONDS

if TYPE_CHECKING:
    from deeprl_tasks.pool.transports.ray.transport import RayTransport

# For when others take the room that there was, or a node is lost unnoticed. Ray would wait for ever.
_START_SECONDS = 120.0
_LOOKS_PER_LIMIT = 8
# A result of over 100 kB goes through Ray's object store, which costs as much as this many small ones.
_MOST_PIECES = 8
_PIECE_BYTES = 90_000


class RayWorker(Worker):
    #: On its node, and 0 until the actor has started.
    pid = 0

    def __init__(self, transport: "RayTransport", first_task: int, actor: Any, cpus: float) -> None:
        self.first_task = first_task
        #: The CPUs that it has reserved.
        self.cpus = cpus
        self.whereabouts: Whereabouts | None = None
        #: References to the pieces of the answer that is due.
        self.due: list[Any] = []
        #: How many to ask for in a step, going by the last one.
        self._pieces = 1
        self._stepping = False
        self._transport = transport
        self._actor = actor
        self._greeting = actor.call.remote("whereabouts")
        self._launched = time.monotonic()
        self._loss: Reply | None = None
        self._limit: float | None = None
        self._requests = 0
        #: A reference to a sentry's finding, and when it was asked for or the request was sent.
        self._look: Any = None
        self._looked = 0.0

    def submit(self, request: Request, limit: float | None) -> None:
        self.torn = self.busy = True
        self.due, self._look = [], None
        self._stepping = request[0] == Command.STEP
        if self.alive and self._transport.connection.open:
            self.due = self._send_step(request) if self._stepping else [self._send(request)]
        self._requests += 1
        self._limit, self._looked = limit, time.monotonic()
        self.torn = False

    def receive(self, block: bool) -> Reply | None:
        if self.alive and not self._transport.connection.open:
            self._lost(WorkerDied, "ended when Ray was shut down. Close pools before ray.shutdown().")
        if self.alive:
            try:
                if _is_ready(self.due[0], CHECK_SECONDS if block else 0):
                    return self._take_reply()
                self._watch()
            except RayError as error:
                self._died(error)
            if self.alive:
                return None
        self.busy = False
        return self._loss or self.loss(WorkerDied, IDLE, "was let go")

    def kill(self, grace: float = 0.0) -> None:
        """An actor never ends by itself, so ``grace`` would be of no use to it."""
        if self.alive:
            if self._transport.connection.open:
                ray.kill(self._actor)
            self.alive = False
            self.due = []
            self._look = self._greeting = self._actor = None

    def _send_step(self, request: Request) -> list[Any]:
        message, count = wire.encode_request(request), self._pieces
        if count == 1:
            return [self._actor.handle.remote(message)]
        return list(self._actor.call.options(num_returns=count).remote("handle_in_pieces", message, count))

    def _send(self, request: Request) -> Any:
        blueprint, policy = None if self._requests else self._transport.blueprint, None
        if request[0] == Command.ROLLOUT:
            policy = self._transport.stored(request[1].policy)
            request = (request[0], request[1]._replace(policy=b""))
        return self._actor.call.remote("handle", wire.encode_request(request), blueprint, policy)

    def _take_reply(self) -> Reply:
        """Until its last lines this can be done again, so an interrupt loses nothing."""
        if self.whereabouts is None:
            self._greet()
        pieces = ray.get(self.due)
        pickled, states = (b"".join(pieces), None) if type(pieces[0]) is bytes else pieces[0]
        if self._stepping:
            count = -(-len(pickled) // _PIECE_BYTES)
            self._pieces = count if count <= _MOST_PIECES else 1
        message, rows = pickling.load(pickled)
        reply = wire.decode_reply(message)
        if states is not None:
            reply.value.states = states
        if rows is not None:
            rows.write(self._transport.buffers)
        self.busy = False
        self.due = []
        return reply

    def _greet(self) -> None:
        whereabouts = ray.get(self._greeting)
        self.pid, self.whereabouts = whereabouts.pid, whereabouts

    def _watch(self) -> None:
        now, limit = time.monotonic(), self._limit
        if self.whereabouts is None:
            allowed = max(limit or 0, _START_SECONDS)
            if _is_ready(self._greeting):
                self._greet()
            elif now - self._launched > allowed:
                advice = "Check that a node has room for its ray_options, or raise start_timeout"
                self._lost(TaskTimeout, f"got no actor from Ray in {allowed:g} s. {advice}.")
        elif limit is None:
            return
        elif self._look is None:
            if now - self._looked > limit / _LOOKS_PER_LIMIT:
                self._look = self._transport.sentries.look(self.whereabouts, self._requests, limit)
                self._looked = now
        elif _is_ready(self._look):
            look, self._look = self._look, None
            with suppress(RayError):  # if the node is lost, the request will fail too
                if finding := ray.get(look):
                    self._give_up(self.timeout(finding.running, limit, finding.stack))
        elif now - self._looked > max(limit, SILENCE_SECONDS):
            self._lost(TaskTimeout, f"is on the Ray node {self.whereabouts.node}, which does not answer.")

    def _died(self, error: Exception) -> None:
        if self.whereabouts is None:
            with suppress(RayError):
                self._greet()
        if self.whereabouts is None:
            advice = "Each node needs deeprl_tasks, and what ray_options ask for."
            self._lost(WorkerDied, f"has no worker, as its Ray actor could not start. {advice}", str(error))
        elif finding := self._transport.sentries.examine(self.whereabouts):
            what = _cause_of_death(error, finding.stack)
            self._give_up(self.loss(WorkerDied, finding.running, what, finding.stack or str(error)))
        else:
            self._lost(WorkerDied, f"was lost with the Ray node {self.whereabouts.node}.")

    def _lost(self, error_class: type[TaskError], problem: str, trace: str = "") -> None:
        """For a loss that is no task's doing."""
        failure = Failure(self.first_task, problem, trace, None, error_class, lost=True, was_running=False)
        self._give_up(Reply(failures=[failure]))

    def _give_up(self, loss: Reply) -> None:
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
