"""A pool's workers: starting them, queueing their requests, and collecting their replies.

Each worker has one request in flight. The others wait here, in the parent, so no pipe can deadlock.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from deeprl_tasks.common.notices import logger
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.protocol import Command, Reply, Request
from deeprl_tasks.pool.transports.base import Transport, Worker

# How long a worker may take to finish a request whose result nobody wants any more.
_SETTLE_SECONDS = 3.0
# How long all workers together may take to finish their requests and close their tasks.
_CLOSE_SECONDS = 3.0
_EXIT_SECONDS = 0.5
_STEP = int(Command.STEP)


class Shard:
    """Some consecutive tasks, and the worker that holds them now."""

    def __init__(self, tasks: range, worker: Worker) -> None:
        self.tasks = tasks
        self.rows = slice(tasks.start, tasks.stop)
        self.worker = worker
        #: Whether the worker is a replacement that has yet to build its tasks and open the buffers.
        self.new = False
        self.queue: deque[Job] = deque()
        self.in_flight: Job | None = None


@dataclass(eq=False)
class Job:
    """A request for some of a shard's tasks."""

    shard: Shard
    tasks: Sequence[int]
    request: Request
    reply: Reply | None = None
    #: How many attempts at this job have failed, and which tasks were running then.
    setbacks: int = 0
    culprits: set[int] = field(default_factory=set)


class Crew:
    """``absorb`` is given the replies that no job is made for, as they arrive."""

    def __init__(
        self,
        transport: Transport,
        timeout: float | None,
        start_timeout: float | None,
        absorb: Callable[[Reply], None],
    ) -> None:
        self.transport = transport
        self.shards: list[Shard] = []
        self._shard_of: list[Shard] = []
        self._timeout = timeout
        self._start_timeout = start_timeout
        self.absorb = absorb

    def arrange(self, shares: Sequence[range]) -> None:
        """Give each share a worker. A living one that holds a share's first task keeps it."""
        earlier = {shard.tasks.start: shard for shard in self.shards if shard.worker.alive}
        self.shards = []
        for share in shares:
            kept = earlier.get(share.start)
            self.shards.append(Shard(share, kept.worker if kept else self.transport.launch(share.start)))
        self._shard_of = [shard for shard in self.shards for _ in shard.tasks]

    def replace_worker(self, shard: Shard) -> None:
        shard.worker.kill()
        shard.new = True
        shard.worker = self.transport.launch(shard.tasks.start)

    def group(self, tasks: Sequence[int]) -> dict[Shard, list[int]]:
        groups: dict[Shard, list[int]] = {}
        for task in tasks:
            groups.setdefault(self._shard_of[task], []).append(task)
        return groups

    def step_all(self, actions: Actions) -> list[Reply] | None:
        """The short cut for stepping every task while nothing else is under way.

        None means that it took long or failed, and is now a job in flight on each shard.
        """
        shards, limit = self.shards, self._timeout
        for shard in shards:
            shard.worker.submit((_STEP, None, actions[shard.rows]), limit)
        replies: list[Reply] = []
        for shard in shards:
            reply = shard.worker.receive(True)
            if reply is None or reply.failures:
                for each, early in zip(shards, [*replies, reply, *[None] * len(shards)], strict=False):
                    each.in_flight = Job(each, each.tasks, (_STEP, None, actions[each.rows]), early)
                return None
            replies.append(reply)
        for reply in replies:
            if reply.reset_infos or reply.cells or reply.stray_episodes or reply.notices:
                self.absorb(reply)
        return replies

    def submit(self, job: Job) -> None:
        job.shard.queue.append(job)
        self._advance(job.shard)

    def collect(self, block: bool, handle: Callable[[Job, Reply], None]) -> None:
        """Pass each finished job to ``handle``, while its shard is idle. ``block`` waits for at least one."""
        while True:
            busy = [(shard, shard.in_flight) for shard in self.shards if shard.in_flight]
            finished = False
            for shard, job in busy:
                job.reply = job.reply or shard.worker.receive(block and len(busy) == 1)
                if job.reply is not None:
                    finished, shard.in_flight = True, None
                    handle(job, job.reply)
                    self._advance(shard)
            if finished or not block or not busy:
                return
            if len(busy) > 1:
                self.transport.wait([shard.worker for shard, _ in busy])

    def ask(self, shard: Shard, request: Request) -> Reply:
        """Have an idle shard answer at once, ahead of its queue."""
        return self.ask_each({shard: request})[shard]

    def ask_each(self, requests: Mapping[Shard, Request]) -> dict[Shard, Reply]:
        """Have these idle shards answer side by side. The first failure ends the wait for the others."""
        for shard, request in requests.items():
            self._send(shard, request)
        replies: dict[Shard, Reply] = {}
        while waiting := [shard for shard in requests if shard not in replies]:
            self.transport.wait([shard.worker for shard in waiting])
            for shard in waiting:
                if (reply := shard.worker.receive(False)) is not None:
                    replies[shard] = reply
                    self.absorb(reply)
                    if reply.failures:
                        return replies
        return replies

    def settle(self) -> None:
        """Drop all that is under way. A worker that cannot be brought back in step is killed."""
        self._drain(self.shards, time.monotonic() + _SETTLE_SECONDS)

    def dismiss(self, shards: Sequence[Shard]) -> list[Failure]:
        """Have these workers close their tasks and exit, in bounded time. Returns what went wrong."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        failures = self._drain(shards, deadline, then_exit=True)
        self.transport.kill([shard.worker for shard in shards], _EXIT_SECONDS)
        return failures

    def _drain(self, shards: Sequence[Shard], deadline: float, then_exit: bool = False) -> list[Failure]:
        for shard in shards:
            shard.queue.clear()
            shard.in_flight = None
            if shard.worker.torn:
                shard.worker.kill()
        waiting = [shard.worker for shard in shards if shard.worker.alive]
        exiting: set[Worker] = set()
        failures: list[Failure] = []
        while True:
            for worker in waiting:
                reply = worker.receive(False) if worker.busy else None
                if reply is not None and worker in exiting:
                    failures += [failure for failure in reply.failures if failure.was_running]
                if then_exit and worker.alive and not worker.busy and worker not in exiting:
                    exiting.add(worker)
                    worker.submit((Command.EXIT,), None)
            waiting = [worker for worker in waiting if worker.alive and worker.busy]
            if not waiting or time.monotonic() > deadline:
                break
            self.transport.wait(waiting)
        for worker in waiting:
            logger.warning("The worker with pid %s did not answer in time, and is killed.", worker.pid)
        self.transport.kill(waiting)
        return failures

    def _advance(self, shard: Shard) -> None:
        if shard.in_flight is None and shard.queue:
            shard.in_flight = job = shard.queue.popleft()
            self._send(shard, job.request)

    def _send(self, shard: Shard, request: Request) -> None:
        builds = request[0] in (Command.SPECS, Command.ATTACH, Command.STAGE)
        shard.worker.submit(request, self._start_timeout if builds else self._timeout)
