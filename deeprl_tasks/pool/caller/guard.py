"""What surrounds every call on a pool: one goes in at a time, and only for tasks that are ready.

Ctrl-C, or an exception from a signal handler, can come between any two lines. Some workers have then got a
request and others have not, and a reply may be half read. Undoing that on the spot would be open to the next
interrupt. So ``call`` only marks the pool as broken, which cannot fail, and takes back the episodes that the
caller will not get. The next call cleans up. It takes every task's status as unknown, waits for or replaces
each busy worker, and refuses to step until the tasks have been reset. An error from a task is handled in the
same way.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from functools import cache
from typing import Any, TypeVar

from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.episode_log import EpisodeLog
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.recovery import Recovery
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol.messages import Request
from deeprl_tasks.pool.transports.base import CLOSED

T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])


class Purpose(Enum):
    """What a call does with its tasks, which decides the statuses that it accepts."""

    STEP = auto()
    INSPECT = auto()
    #: Lost workers are replaced first. For the other two purposes, they are an error.
    RESET = auto()


class Phase(Enum):
    """What the pool as a whole is doing."""

    IDLE = auto()
    IN_CALL = auto()
    #: A collector is open, and between two of its calls.
    STREAMING = auto()
    #: A request has been started, and nobody has waited for it yet. The next call does.
    STARTED = auto()
    BROKEN = auto()
    CLOSED = auto()
    #: This process is a fork of the one that made the pool.
    FORKED = auto()


# Looking up a member on its enum is slow, and every step needs these.
_IDLE, _IN_CALL, _BROKEN, _TO_STEP = Phase.IDLE, Phase.IN_CALL, Phase.BROKEN, Purpose.STEP
_SAME_STEP, _NEXT_STEP, _FINISHED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, Status.FINISHED

_REFUSALS = {
    Phase.CLOSED: CLOSED,
    Phase.FORKED: "The pool belongs to the process that made it. Make another in this one.",
    Phase.IN_CALL: "The pool is in the middle of another call. Use it from one thread at a time, "
    "and have a signal handler only set a flag that your loop checks.",
    Phase.STREAMING: "The pool's collector is open, and only it may step or reset the tasks. "
    "Leave its `with` block, or close() it.",
}


class CallGuard:
    """Knows what the pool as a whole is doing."""

    #: In the phase STARTED, what waits for that request.
    _wait_for_started: Callable[[], object]

    def __init__(self, table: TaskTable, recovery: Recovery, log: EpisodeLog) -> None:
        self._table, self._health, self._log = table, table.health, log
        self._recovery, self._dispatcher = recovery, recovery.dispatcher
        self.phase = _IDLE
        #: The open collector's `Stream`, and the rollouts that have been played but not delivered.
        self.stream: Any = None
        self.undelivered: deque[Undelivered] = deque()
        _guards.add(self)

    def call(
        self,
        work: Callable[[Any], T],
        argument: Any = None,
        tasks: Sequence[int] = (),
        purpose: Purpose = Purpose.INSPECT,
    ) -> T:
        """Return ``work(argument)``. Any exception from it leaves all tasks in need of a reset."""
        phase = self.phase
        if phase is not _IDLE or self._health.statuses:
            self.admit(tasks, purpose)
        if self._log.uncommitted:
            self._log.commit()
        try:
            self.phase = _IN_CALL
            if phase is _BROKEN:
                self._recovery.clean_up(may_rebuild=purpose is Purpose.RESET)
            result = work(argument)
            if self._dispatcher.commanded:
                self._dispatcher.compact_if_due(self._dispatcher.commanded)
            if self.phase is not _IN_CALL:  # a signal handler has closed the pool
                raise NotReady(CLOSED)
            self.phase = _IDLE
            return result
        except BaseException:
            if self.phase is _IN_CALL or self.phase is _IDLE:
                self.phase = _BROKEN
            self._log.roll_back()
            raise

    def start(
        self, request_of: Callable[[], R], finish: Callable[[R], T], tasks: Sequence[int], purpose: Purpose
    ) -> Callable[[], T]:
        """Send a request, and return the function that waits for it. ``finish`` must ask with ``started``."""

        @cache
        def wait() -> T:
            if self.phase is Phase.STARTED:
                self.phase = _IDLE
            return self.call(finish, request)

        request = self.call(lambda _: self._dispatcher.start(request_of()), None, tasks, purpose)
        self._wait_for_started, self.phase = wait, Phase.STARTED
        return wait

    def admit(self, tasks: Sequence[int], purpose: Purpose) -> None:
        """Raise unless a call may go in. In an idle pool whose tasks are all ready, any may."""
        self.check_phase()
        mode = self._table.autoreset
        steps_on = mode is _NEXT_STEP or (self._table.specs[0].as_given and mode is not _SAME_STEP)
        self._health.check(tasks, purpose is _TO_STEP, _FINISHED if steps_on else None)

    def check_phase(self) -> None:
        if self.phase is Phase.STARTED:
            self._wait_for_started()
        if self.phase in _REFUSALS:
            raise NotReady(_REFUSALS[self.phase])
        if self.phase is _BROKEN:
            self._health.set_status(self._table.tasks, Status.UNKNOWN)
            self._health.resetting.clear()
            self.undelivered.clear()
            self._log.roll_back()  # a second interrupt may have cut the first attempt short

    def status(self, task: int) -> Status:
        return Status.UNKNOWN if self.phase is _BROKEN else self._health.statuses.get(task, Status.READY)

    def finished(self) -> list[int]:
        return self._health.having(_FINISHED) if self._health.statuses and self.phase is not _BROKEN else []

    def at_rest(self) -> AbstractContextManager[None]:
        """In this block an open collector has played all that it has ordered, and other calls may go in."""
        return self.stream.at_rest() if self.stream else nullcontext()

    def drop_undelivered(self) -> None:
        """Forget the rollouts that a snapshot stored, since the tasks will not go on from them."""
        if self.undelivered:
            logger.warning("The %d rollouts that the snapshot stored are dropped.", len(self.undelivered))
            self.undelivered.clear()
            self._health.set_status(self._health.having(Status.AHEAD), Status.READY)


_guards: "weakref.WeakSet[CallGuard]" = weakref.WeakSet()


def _disown_in_child() -> None:
    """In a fork of the caller, pools refuse every call, and leave the workers to their owner."""
    for guard in _guards:
        guard.phase = Phase.FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
