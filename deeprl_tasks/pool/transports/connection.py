"""The caller's end of one worker, whatever carries the messages."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import TaskError, TaskTimeout
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Reply, Request
from deeprl_tasks.pool.protocol.progress import IDLE, LOADING

#: How long a wait may go without a look at whether the worker is alive and getting on.
CHECK_SECONDS = 0.05
#: However short a limit is, loading may take this long.
LOADING_SECONDS = 60.0


class Connection(ABC):
    """Talks to the worker that holds ``tasks``. It has at most one request in flight."""

    pid: int
    #: False once the worker has been killed, or found dead.
    alive = True
    #: Whether the worker has built all its tasks, and has opened the buffers if there are any yet.
    is_set_up = False
    #: Whether a reply is due.
    busy = False
    #: Whether an interrupt may have cut a message in two, so that nothing more can be trusted.
    torn = False
    #: The code of the policy that the worker played last.
    policy_code = b""
    #: How long the worker has to answer after `interrupt`.
    seconds_to_give_up = 0.7

    def __init__(self, tasks: range) -> None:
        self.tasks = tasks
        #: The request in flight, then those that wait here for their turn. So no pipe can fill up both ways.
        self.queue: deque[Request[Any]] = deque()

    def __str__(self) -> str:
        return f"The worker with pid {self.pid}"

    @abstractmethod
    def send(self, request: Request[Any], limit: float | None) -> None:
        """Send ``request``. No task may spend more than ``limit`` seconds on any one part of it."""

    @abstractmethod
    def receive(self, block: bool) -> Reply[Any] | None:
        """The reply, or None if it has not come; with ``block``, not within ``CHECK_SECONDS``.

        A worker that has died or is over its limit is ended, and its reply has a ``lost`` failure.
        """

    @abstractmethod
    def kill(self) -> None:
        """End the worker and all that it started."""

    def stop_rollout(self, ticket: int) -> None:  # noqa: B027 (an inline worker has finished already)
        """Have the worker cut the rollout with this ticket short. This does not wait."""

    def interrupt(self) -> None:  # noqa: B027 (only a local worker can be)
        """Have the worker drop the request in flight, after which it is fit only to close its tasks."""

    def is_ending(self) -> bool:
        """After the worker has closed its tasks: whether its process is still on its way out."""
        return False

    def loss(self, error_class: type[TaskError], running: int, what: str, trace: str = "") -> Reply[Any]:
        """The reply of a worker that is gone. ``what`` completes "its worker ..."."""
        between_tasks = running == IDLE
        situation = "was not running" if between_tasks else "was running"
        failure = Failure(
            self.tasks.start if between_tasks else running,
            f"{situation} when its worker (pid {self.pid}) {what}.",
            trace,
            error_class=error_class,
            lost=True,
            was_running=not between_tasks,
        )
        return Reply(failures=[failure])

    def timeout(self, running: int, limit: float, trace: str = "") -> Reply[Any]:
        what = f"was stopped for going over the timeout of {limit:g} s"
        return self.loss(TaskTimeout, running, what, trace)


def is_overdue(clock: Stopwatch, limit: float, running: int, tick: int, sign: int, looks: int = 32) -> bool:
    """Whether a worker's progress has stood still for too long. Ask about ``looks`` times in ``limit``."""
    seconds = clock.read(running, tick, sign, every=max(limit / looks, CHECK_SECONDS))
    return seconds > (max(limit, LOADING_SECONDS) if tick == LOADING else limit)
