"""``on_failure="restart"``: a failed task is built anew, and its episode ends as truncated."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from deeprl_tasks.common.notices import logger
from deeprl_tasks.pool.caller.recovery.base import RESET_ADVICE, Recovery
from deeprl_tasks.pool.caller.startup import Builder
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol.buffers import Columns
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.info_columns import NO_FORM
from deeprl_tasks.pool.protocol.messages import Reply, Request, Save, SavedTask
from deeprl_tasks.tasks.engine import End


class Restarting(Recovery):
    """Restarts a task up to ``max_restarts`` times between two of its finished episodes."""

    def __init__(
        self, table: TaskTable, builder: Builder, is_playing: Callable[[int], bool], max_restarts: int
    ) -> None:
        super().__init__(table, builder, is_playing, max_restarts)
        #: The restarts charged to each task since it last finished an episode.
        self._restarts: dict[int, int] = {}
        #: Pairs of a copy of the states that the caller got last, and their column in the buffers.
        self._seen: list[tuple[Any, Any]] = []

    def attached(self) -> None:
        self._seen = [(column.copy(), column) for column in super().last_seen()]

    def last_seen(self) -> Columns:
        return [seen for seen, _ in self._seen]

    def show(self, tasks: Sequence[int]) -> None:
        copy_states(self._seen, tasks, self._all_tasks)

    def renew_restart_results(self, tasks: list[int]) -> None:
        for share, part in self._transport.split(Save(tasks)):
            if failures := self._end_episodes(list(part.tasks)):
                self._restart(share, failures, set(part.tasks) | self._lost_with(share))

    def deliver(self, tasks: Sequence[int]) -> Reply[Any] | None:
        copy_states(self._seen, tasks, self._all_tasks)
        return None if self._step_replies is None else super().deliver(tasks)

    def note_ends(self, tasks: NDArray[Any], lengths: NDArray[Any]) -> None:
        if self._restarts or self.restarted:
            self.restarted.difference_update(tasks.tolist())
            for task in tasks[lengths > 0].tolist():
                self._restarts.pop(task, None)

    def adopt(self, saved: dict[int, SavedTask]) -> None:
        super().adopt(saved)
        for task in saved:
            self._restarts.pop(task, None)

    def release(self) -> None:
        self._seen = []

    def _recover(
        self,
        request: Request[Any],
        share: range,
        failures: list[Failure],
        affected: set[int],
        may_resume: bool,
    ) -> None:
        if fatal := [failure for failure in failures if not failure.recoverable]:
            raise self._table.error(fatal[0], RESET_ADVICE)
        hopeless = set() if may_resume else {failure.index for failure in failures}
        lost = self._resume(share, affected - hopeless, hopeless)
        for failure in failures:
            if failure.index not in lost:
                logger.warning("%s Resumed it where it was.", self._headline(failure))
        if lost:
            self._restart(share, [failure for failure in failures if failure.index in lost], lost)

    def _resume(self, share: range, tasks: set[int], hopeless: set[int]) -> set[int]:
        """Bring ``tasks`` back to where they were. Returns those that need a restart, and ``hopeless``."""
        return tasks | hopeless

    def _restart(self, share: range, failures: list[Failure], tasks: set[int]) -> None:
        while True:
            self._damaged.update(tasks)
            for failure in failures:
                self._charge(failure, len(tasks) - 1)
            playing = [task for task in sorted(tasks) if self._is_playing(task)]
            failures = self._rebuild(share) or self._end_episodes(playing)
            if not failures:
                return
            tasks = self._resume(share, self._lost_with(share) - tasks, tasks)

    def _end_episodes(self, tasks: list[int]) -> list[Failure]:
        """Give rebuilt tasks the result of a step that truncated their episode."""
        table, buffers = self._table, self._transport.buffers
        if not tasks or buffers is None:
            return []
        self._forget_results(tasks)
        if table.autoreset:
            reset = table.reset_request(tasks, {}, {}, new_game=True)
            reply = self._transport.ask(reset)
            if reply.failures:
                return reply.failures
            table.reset_infos.update(reply.reset_infos)
            self._record(reset, reply)
            self._hold(reply)
        buffers.ends[tasks] = End.TRUNCATED | End.RESTARTED
        buffers.rewards[tasks] = buffers.final_returns[tasks] = buffers.final_lengths[tasks] = 0
        buffers.part_rewards[tasks], buffers.info_ids[tasks] = 0, NO_FORM
        for (seen, state), terminal in zip(self._seen, buffers.terminal_states, strict=True):
            terminal[tasks] = seen[tasks]
            if not table.autoreset:
                state[tasks] = seen[tasks]
        self.restarted.update(tasks)
        return []

    def _charge(self, failure: Failure, bystanders: int) -> None:
        restarts = self._restarts.pop(failure.index, 0)
        if restarts >= self._max_restarts:
            failure.problem += (
                f"\nGiving up: it was restarted {restarts} times without finishing an episode "
                f"(max_restarts={self._max_restarts})."
            )
            raise self._table.error(failure, RESET_ADVICE)
        self._restarts[failure.index] = restarts + 1
        logger.warning(
            "%s Restarting it (%d of %d)%s.%s",
            self._headline(failure),
            restarts + 1,
            self._max_restarts,
            f", and {bystanders} more in its worker" if bystanders else "",
            failure.trace and f"\n{failure.trace.rstrip()}",
        )

    def _headline(self, failure: Failure) -> str:
        return failure.headline(self._table.name_of(failure.index))


def copy_states(pairs: list[tuple[Any, Any]], tasks: Sequence[int], all_tasks: range) -> None:
    """Copy these tasks' rows from the second array of each pair to the first."""
    for copy, column in pairs:
        if tasks is all_tasks:
            copy[...] = column
        else:
            copy[tasks] = column[tasks]
