"""What the supervisor needs from a transport."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.errors import TaskError, TaskTimeout
from deeprl_tasks.pool.data.buffers import Buffers, Columns
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import IDLE, LOADING, Reply, Request

#: How long a wait may go without a look at whether the worker is alive and getting on.
CHECK_SECONDS = 0.05
_LOADING_SECONDS = 60.0


class Worker(ABC):
    """The parent's end of one worker. It has at most one request in flight."""

    pid: int
    #: The first task that it holds, which is named if it is lost while none is running.
    first_task: int
    #: False once it has been killed, or found dead.
    alive = True
    #: Whether a reply is due.
    busy = False
    #: Whether an interrupt may have cut a message in two, so that nothing more can be trusted.
    torn = False

    @abstractmethod
    def submit(self, request: Request, limit: float | None) -> None:
        """Send ``request``. No task may spend more than ``limit`` seconds on any one part of it."""

    @abstractmethod
    def receive(self, block: bool) -> Reply | None:
        """The reply, or None if it has not come; with ``block``, not within ``CHECK_SECONDS``.

        A worker that has died or is over its limit is ended, and its reply has a ``lost`` failure.
        """

    @abstractmethod
    def kill(self, grace: float = 0.0) -> None:
        """End the worker and all that it started, after ``grace`` seconds for it to end by itself."""

    def loss(self, error_class: type[TaskError], running: int, what: str, trace: str = "") -> Reply:
        """The reply of a worker that is gone. ``what`` completes "its worker ..."."""
        between_tasks = running == IDLE
        situation = "was not running" if between_tasks else "was running"
        failure = Failure(
            self.first_task if between_tasks else running,
            f"{situation} when its worker (pid {self.pid}) {what}.",
            trace,
            error_class=error_class,
            lost=True,
            was_running=not between_tasks,
        )
        return Reply(failures=[failure])

    def timeout(self, running: int, limit: float, trace: str = "") -> Reply:
        what = f"was stopped for going over the timeout of {limit:g} s"
        return self.loss(TaskTimeout, running, what, trace)


class StallClock:
    """Notices a worker whose progress has stood still for too long, counted from the first look."""

    def __init__(self) -> None:
        self._seen: object = None
        self._since = 0.0

    def overdue(self, limit: float, running: int, tick: int, *other_signs: object) -> bool:
        now, progress = time.monotonic(), (running, tick, other_signs)
        if progress != self._seen:
            self._seen, self._since = progress, now
        return now - self._since > (max(limit, _LOADING_SECONDS) if tick == LOADING else limit)


class Transport(ABC):
    """Starts workers, and owns the buffers that their results appear in."""

    def cores(self) -> int:
        """How many workers can compute at once."""
        return usable_cores()

    @abstractmethod
    def launch(self, first_task: int) -> Worker:
        """Start a worker that knows the pool's blueprint, without waiting for it."""

    @abstractmethod
    def allocate(self, layout: Layout, count: int) -> Buffers:
        """The parent's buffers. Called once, before any worker is told to ATTACH."""

    def share_history(self, layout: Layout, steps: int, count: int) -> Columns | None:
        """Arrays that the workers can write a rollout's states to. With None, their replies hold these."""
        return None

    @abstractmethod
    def wait(self, workers: Sequence[Worker]) -> None:
        """Sleep until one of these busy workers may have a reply, and at most ``CHECK_SECONDS``."""

    def kill(self, workers: Sequence[Worker], grace: float = 0.0) -> None:
        """End these workers, after ``grace`` seconds in all for them to end by themselves."""
        deadline = time.monotonic() + grace
        for worker in workers:
            worker.kill(max(0.0, deadline - time.monotonic()))

    @abstractmethod
    def close(self) -> None:
        """Kill the workers that are left, and free everything."""
