"""What follows a task's failure: an error, a restart, or a resumption, as ``on_failure`` says."""

from collections.abc import Collection, Sequence

from deeprl_tasks.common.notices import logger
from deeprl_tasks.pool.assembly import Assembly
from deeprl_tasks.pool.checkpoints import Checkpoints
from deeprl_tasks.pool.crew import Crew, Shard
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.protocol import RECORDING_CALLS, Command
from deeprl_tasks.pool.roster import Roster

#: How often something is tried whose failures may be chance, and for which no task is charged a restart.
ATTEMPTS = 4

_RESET_ADVICE = "Call reset() to go on; it replaces lost workers."


class Recovery:
    def __init__(self, crew: Crew, roster: Roster, assembly: Assembly, mode: str, max_restarts: int) -> None:
        self.checkpoints = Checkpoints(crew, roster, assembly) if mode == "resume" else None
        self._raises = mode == "raise"
        self._crew = crew
        self._roster = roster
        self._assembly = assembly
        self._max_restarts = max_restarts
        #: Tasks that must be rebuilt before anything else is asked of them.
        self.damaged: set[int] = set()
        #: Tasks whose failure was raised. One gets rebuilt if a reset alone does not cure it.
        self._suspects: set[int] = set()

    def recover(
        self, shard: Shard, failures: Sequence[Failure], affected: Collection[int], may_resume: bool
    ) -> None:
        """Rebuild the ``affected`` tasks of an idle shard, or raise. See ``Roster.restarted``."""
        roster = self._roster
        if fatal := [failure for failure in failures if self._raises or not failure.recoverable]:
            self._suspects.update(failure.index for failure in fatal)
            raise fatal[0].error(roster.name_of(fatal[0].index), _RESET_ADVICE)
        hopeless = set() if may_resume else {failure.index for failure in failures}
        lost = self._resume(shard, set(affected) - hopeless, hopeless)
        for failure in failures:
            if failure.index not in lost:
                logger.warning("%s Resumed it where it was.", failure.headline(roster.name_of(failure.index)))
        if lost:
            self._restart(shard, [failure for failure in failures if failure.index in lost], lost)

    def second_chance(self, shard: Shard, failures: Sequence[Failure]) -> bool:
        """Rebuild tasks that failed before and cannot even be reset now. Returns whether it did."""
        tasks = {failure.index for failure in failures}
        if not self._raises or not shard.worker.alive or not tasks <= self._suspects:
            return False
        self._suspects -= tasks
        self.damaged |= tasks
        self._mend(shard)
        return True

    def cured(self, tasks: Sequence[int]) -> None:
        self._suspects.difference_update(tasks)

    def mend(self) -> None:
        """Replace lost workers and rebuild damaged tasks, with every shard idle. They still need a reset."""
        for shard in self._crew.shards:
            self._mend(shard)

    def _mend(self, shard: Shard) -> None:
        self.damaged.update(_gone(shard))
        for failure in self._rebuild(shard):
            raise failure.error(self._roster.name_of(failure.index))

    def _rebuild(self, shard: Shard) -> list[Failure]:
        """Build the shard's damaged tasks anew, with their changes, and owe each a fresh seed."""
        tasks = [task for task in shard.tasks if task in self.damaged]
        if not tasks:
            return []
        for task in tasks:
            self._roster.seeds.renew(task)
        changes = {task: self._roster.changes[task] for task in tasks}
        failures = self._assembly.rebuild(shard, tasks) or self._assembly.reapply(shard, changes)
        if not failures:
            if self.checkpoints is not None:
                self.checkpoints.start_anew(shard, tasks)
            self.damaged.difference_update(tasks)
        return failures

    def _restart(self, shard: Shard, failures: Sequence[Failure], tasks: set[int]) -> None:
        roster = self._roster
        while True:
            self.damaged.update(tasks)
            for failure in failures:
                self._charge(failure, len(tasks) - 1)
            playing = [task for task in sorted(tasks) if task not in roster.unready]
            failures = self._rebuild(shard) or self._begin(shard, playing if roster.autoreset else [])
            if not failures:
                roster.restarted.update(playing)
                return
            tasks = self._resume(shard, _gone(shard) - tasks, tasks)

    def _begin(self, shard: Shard, tasks: list[int]) -> list[Failure]:
        roster = self._roster
        if not tasks:
            return []
        orders = {task: (roster.seeds.owed[task], roster.options[task]) for task in tasks}
        request = (Command.RESET, orders, True, None)
        if failures := self._crew.ask(shard, request).failures:
            return failures
        for task in tasks:
            roster.seeds.used(task)
        if self.checkpoints is not None:
            self.checkpoints.note(shard, tasks, request)
        return []

    def _charge(self, failure: Failure, bystanders: int) -> None:
        roster, task = self._roster, failure.index
        strikes = roster.strikes.pop(task, 0)
        if strikes >= self._max_restarts:
            failure.problem += (
                f"\nGiving up: it was restarted {strikes} times without finishing an episode "
                f"(max_restarts={self._max_restarts})."
            )
            raise failure.error(roster.name_of(task), _RESET_ADVICE)
        roster.strikes[task] = strikes + 1
        logger.warning(
            "%s Restarting it (%d of %d)%s.%s",
            failure.headline(roster.name_of(task)),
            strikes + 1,
            self._max_restarts,
            f", and {bystanders} more in its worker" if bystanders else "",
            failure.trace and f"\n{failure.trace.rstrip()}",
        )

    def _resume(self, shard: Shard, tasks: set[int], hopeless: set[int]) -> set[int]:
        """Bring ``tasks`` back to where they were. Returns those that need a restart, and ``hopeless``."""
        if self.checkpoints is None or not tasks:
            return tasks | hopeless
        for _ in range(ATTEMPTS):
            self.damaged.update(tasks, _gone(shard))
            setbacks, reasons = self._bring_back(self.checkpoints, shard, sorted(tasks))
            if not setbacks:
                break
            tasks = tasks | _gone(shard) - hopeless
        else:
            setback = setbacks[0].headline(self._roster.name_of(setbacks[0].index))
            reasons = dict.fromkeys(sorted(tasks), f"{ATTEMPTS} attempts failed. {setback}")
        self.damaged -= tasks - reasons.keys()
        for task, reason in reasons.items():
            name = self._roster.name_of(task)
            logger.warning("Task %d (%s) cannot be resumed, and is restarted: %s", task, name, reason)
        return hopeless | reasons.keys()

    def _bring_back(
        self, checkpoints: Checkpoints, shard: Shard, tasks: list[int]
    ) -> tuple[list[Failure], dict[int, str]]:
        """One attempt. Returns failures, and why some tasks came back different."""
        if failures := self._assembly.rebuild(shard, tasks):
            return failures, {}
        failures, reasons = checkpoints.restore(shard, tasks)
        filming = {
            task: [change for change in self._roster.changes[task] if change.name in RECORDING_CALLS]
            for task in tasks
            if task not in reasons
        }
        return failures or self._assembly.reapply(shard, filming), reasons


def _gone(shard: Shard) -> set[int]:
    return set() if shard.worker.alive else set(shard.tasks)
