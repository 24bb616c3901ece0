"""The one owner of what may be done with each task: whether it can step, and what a failure has left."""

from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from deeprl_tasks.errors import NotReady


class Status(Enum):
    """Whether a task can step."""

    READY = auto()
    #: It was sent an action, and the caller has not received the result.
    PENDING = auto()
    NEVER_RESET = auto()
    FINISHED = auto()
    UNKNOWN = auto()
    #: It was loaded from a snapshot, and has played rollouts that the caller has yet to get.
    AHEAD = auto()


NEEDS_RESET = {
    Status.NEVER_RESET: "has not been reset yet",
    Status.FINISHED: "has finished its episode while autoreset was off",
    Status.UNKNOWN: "is in an unknown state after a failure, an interrupt or dropped rollouts",
    Status.AHEAD: "has played rollouts that its snapshot stored, and that only collect() delivers",
}


class Health:
    """Each task's status, and the marks of its failures. In most steps all of these are empty.

    ===========  =============================================  ========================================
    A task is    from                                           until
    ===========  =============================================  ========================================
    suspect      its failure is raised to the caller            a reset works; if one fails, it is damaged
    damaged      it is lost, or its past is no longer known     it is rebuilt, resumed or loaded
    restarted    it is rebuilt in the middle of an episode      the caller gets that episode's end
    ===========  =============================================  ========================================
    """

    def __init__(self, tasks: range) -> None:
        #: The tasks that are not READY.
        self.statuses = dict.fromkeys(tasks, Status.NEVER_RESET)
        self.suspect: set[int] = set()
        self.damaged: set[int] = set()
        #: The result of their next step is in the buffers already, so that step is not sent.
        self.restarted: set[int] = set()
        #: The tasks whose step is a reset, in the mode NEXT_STEP, until the caller gets its result.
        self.resetting: set[int] = set()
        #: The restarts charged to each task since it last finished an episode.
        self.restarts: dict[int, int] = {}

    def set_status(self, tasks: Iterable[int], status: Status) -> None:
        if status is not Status.READY:
            self.statuses.update(dict.fromkeys(tasks, status))
        elif self.statuses:
            for task in tasks:
                self.statuses.pop(task, None)

    def having(self, status: Status) -> list[int]:
        """The tasks with this status, which is not READY, in order."""
        return sorted(task for task, its in self.statuses.items() if its is status)

    def is_playing(self, task: int) -> bool:
        return self.statuses.get(task) not in NEEDS_RESET

    def check(self, tasks: Sequence[int], to_step: bool, allowed: Status | None = None) -> None:
        """Raise if one of these tasks is pending, or is ``to_step`` and needs a reset."""
        statuses = self.statuses
        found = [task for task in tasks if task in statuses and statuses[task] is not allowed]
        if pending := [task for task in found if statuses[task] is Status.PENDING]:
            raise NotReady(f"Task {min(pending)} is pending. Call recv() for its result first.")
        if found and to_step:
            raise NotReady(
                f"Task {found[0]} {NEEDS_RESET[statuses[found[0]]]}. Call reset() before it steps."
            )

    def note_ends(self, tasks: NDArray[Any], lengths: NDArray[Any]) -> None:
        """Note that the caller gets these tasks' ends. A length of 0 means that no episode ended."""
        self.restarted.difference_update(tasks.tolist())
        for task in tasks[lengths > 0].tolist():
            self.restarts.pop(task, None)

    def note_beginnings(self, tasks: list[int]) -> None:
        """Note that the caller gets the results of steps that were resets."""
        self.resetting.difference_update(tasks)
        self.restarted.difference_update(tasks)

    def note_load(self, tasks: Collection[int]) -> None:
        self.damaged.difference_update(tasks)
        self.restarts = {task: count for task, count in self.restarts.items() if task not in tasks}
