"""Decides whether a call on a pool may go in: one at a time, and only for tasks that are ready."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Protocol

from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.episode_log import EpisodeLog
from deeprl_tasks.pool.caller.health import Health, Status
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.transports.base import CLOSED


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


# Looking up a member on its enum is slow, and many steps need these.
_IDLE, _BROKEN, _TO_STEP = Phase.IDLE, Phase.BROKEN, Purpose.STEP
_SAME_STEP, _NEXT_STEP, _FINISHED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, Status.FINISHED

_REFUSALS = {
    Phase.CLOSED: CLOSED,
    Phase.FORKED: "The pool belongs to the process that made it. Make another in this one.",
    Phase.IN_CALL: "The pool is in the middle of another call. Use it from one thread at a time, "
    "and have a signal handler only set a flag that your loop checks.",
    Phase.STREAMING: "The pool's collector is open, and only it may step or reset the tasks. "
    "Leave its `with` block, or close() it.",
}


class OpenStream(Protocol):
    """What the rest of the pool needs of a collector's ``Stream``."""

    single: bool

    def at_rest(self) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class CallGuard:
    """Knows what the pool as a whole is doing."""

    #: In the phase STARTED, what waits for that request.
    wait_for_started: Callable[[], object]

    def __init__(self, table: TaskTable, health: Health, log: EpisodeLog) -> None:
        self._table, self._health, self._log = table, health, log
        self.phase = _IDLE
        #: The open collector's stream, and the rollouts that have been played but not delivered.
        self.stream: OpenStream | None = None
        self.undelivered: deque[Undelivered] = deque()
        _guards.add(self)

    def admit(self, tasks: Sequence[int], purpose: Purpose) -> None:
        """Raise unless a call may go in. In an idle pool whose tasks are all ready, any may."""
        self.check_phase()
        mode = self._table.autoreset
        steps_on = mode is _NEXT_STEP or (self._table.specs[0].as_given and mode is not _SAME_STEP)
        self._health.check(tasks, purpose is _TO_STEP, _FINISHED if steps_on else None)

    def check_phase(self) -> None:
        if self.phase is Phase.STARTED:
            self.wait_for_started()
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
        return (
            self._health.having(Status.FINISHED)
            if self._health.statuses and self.phase is not _BROKEN
            else []
        )

    @property
    def is_forked(self) -> bool:
        return self.phase is Phase.FORKED

    def disown(self) -> None:
        """In a fork of the caller: refuse every call, and leave the workers to the process that has them."""
        self.phase = Phase.FORKED

    def close(self) -> None:
        if self.stream:
            self.stream.close()
        self.phase = Phase.CLOSED

    # A collector's stream, which has the pool to itself

    def begin_stream(self, stream: OpenStream) -> None:
        self.check_phase()
        if self.undelivered:
            self._health.set_status(self._table.tasks, Status.READY)
        self._health.check(self._table.tasks, to_step=True)
        self.stream, self.phase = stream, Phase.STREAMING

    def at_rest(self) -> AbstractContextManager[None]:
        """In this block an open collector has played all that it has ordered, and other calls may go in."""
        return self.stream.at_rest() if self.stream else nullcontext()

    def admit_stream(self) -> None:
        """Let the stream's own calls through, until ``resume_stream``."""
        if self.phase is Phase.STREAMING:
            self.phase = _IDLE
        self.check_phase()

    def resume_stream(self) -> bool:
        """False if the stream cannot go on, because a call has raised or the pool is closed."""
        if self.phase is _IDLE and self.stream:
            self.phase = Phase.STREAMING
        return self.phase is Phase.STREAMING

    def end_stream(self, drops: bool) -> None:
        """If the stream ``drops`` rollouts, the pool is as after an interrupt."""
        if self.phase in (Phase.STREAMING, _IDLE):
            self._log.commit()
            self._health.set_status(self._table.tasks if self.undelivered else (), Status.AHEAD)
            self.phase = _BROKEN if drops else _IDLE
        if self.phase is not _IDLE:
            self.undelivered.clear()
        self.stream = None

    def drop_undelivered(self) -> None:
        """Forget the rollouts that a snapshot stored, since the tasks will not go on from them."""
        if self.undelivered:
            logger.warning("The %d rollouts that the snapshot stored are dropped.", len(self.undelivered))
            self.undelivered.clear()
            self._health.set_status(self._health.having(Status.AHEAD), Status.READY)


_guards: "weakref.WeakSet[CallGuard]" = weakref.WeakSet()


def _disown_in_child() -> None:
    for guard in _guards:
        guard.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
