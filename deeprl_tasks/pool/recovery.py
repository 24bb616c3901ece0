"""What follows a task's failure: an error, a restart, or a resumption, as ``on_failure`` says."""

from collections.abc import Sequence

from deeprl_tasks._notices import logger
from deeprl_tasks.pool.assembly import Assembly
from deeprl_tasks.pool.checkpoints import Checkpoints
from deeprl_tasks.pool.crew import Crew, Shard
from deeprl_tasks.pool.failures import Failure
from deeprl_tasks.pool.protocol import RECORDING_CALLS, Command
from deeprl_tasks.pool.roster import Roster

_RESET_ADVICE = "Call reset() to go on; it replaces lost workers."


class Recovery:
    def __init__(self, crew: Crew, roster: Roster, assembly: Assembly, mode: str, max_restarts: int) -> None:
        self.mode = mode
        self.checkpoints = Checkpoints(crew, roster, assembly) if mode == "resume" else None
        self._crew = crew
        self._roster = roster
        self._assembly = assembly
        self._max_restarts = max_restarts
        #: Tasks that must be rebuilt before anything else is asked of them.
        self.damaged: set[int] = set()
        #: Tasks whose failure was raised. One gets rebuilt if a reset alone does not cure it.
        self._suspects: set[int] = set()

    def recover(self, shard: Shard, failures: Sequence[Failure], may_resume: bool) -> list[int]:
        """Rebuild what ``failures`` took, or raise. Returns those tasks; see ``Roster.restarted``."""
        fatal = [failure for failure in failures if self.mode == "raise" or not failure.recoverable]
        if fatal:
            self._suspects.update(failure.index for failure in fatal)
            raise fatal[0].error(self._roster.name_of(fatal[0].index), _RESET_ADVICE)
        affected = self._affected(shard, failures)
        lost = set(affected)
        if self.checkpoints is not None:
            # A task that fails twice in one place would do so for ever.
            hopeless = set() if may_resume else {failure.index for failure in failures}
            hopeful = [task for task in affected if task not in hopeless]
            lost = hopeless | self._resume(self.checkpoints, shard, failures, hopeful)
        if lost:
            affected = sorted({*affected, *self._restart(shard, failures, lost)})
        return affected

    def second_chance(self, shard: Shard, failures: Sequence[Failure]) -> bool:
        """Rebuild tasks that failed before and cannot even be reset now. Returns whether it did."""
        tasks = {failure.index for failure in failures}
        if not shard.worker.alive or not tasks <= self._suspects:
            return False
        self._suspects -= tasks
        self.damaged |= tasks
        self.mend()
        return True

    def cured(self, tasks: Sequence[int]) -> None:
        self._suspects.difference_update(tasks)

    def mend(self) -> None:
        """Replace lost workers and rebuild damaged tasks, with every shard idle. They still need a reset."""
        for shard in self._crew.shards:
            if shard.in_flight is None:
                self.damaged.update(self._affected(shard, ()))
                for failure in self._rebuild(shard):
                    raise failure.error(self._roster.name_of(failure.index))

    def _affected(self, shard: Shard, failures: Sequence[Failure]) -> list[int]:
        return sorted({failure.index for failure in failures}) if shard.worker.alive else list(shard.tasks)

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
            self.damaged.difference_update(tasks)
            if self.checkpoints is not None:
                self.checkpoints.start_anew(shard, tasks)
        return failures

    def _restart(self, shard: Shard, failures: Sequence[Failure], tasks: set[int]) -> set[int]:
        roster = self._roster
        failures = [failure for failure in failures if failure.index in tasks]
        while True:
            self.damaged.update(tasks)
            for failure in failures:
                self._charge(failure, len(tasks) - 1)
            playing = [task for task in sorted(tasks) if task not in roster.unready]
            failures = self._rebuild(shard) or self._begin(shard, playing if roster.autoreset else [])
            if not failures:
                roster.restarted.update(playing)
                return tasks
            tasks = tasks | set(self._affected(shard, failures))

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
            self._suspects.add(task)
            raise failure.error(
                roster.name_of(task),
                f"Giving up: it was restarted {strikes} times without finishing an episode "
                f"(max_restarts={self._max_restarts}). {_RESET_ADVICE}",
            )
        roster.strikes[task] = strikes + 1
        logger.warning(
            "%s Restarting it (%d of %d)%s.%s",
            failure.headline(roster.name_of(task)),
            strikes + 1,
            self._max_restarts,
            f", and {bystanders} more in its worker" if bystanders else "",
            failure.trace and f"\n{failure.trace.rstrip()}",
        )

    def _resume(
        self, checkpoints: Checkpoints, shard: Shard, failures: Sequence[Failure], tasks: list[int]
    ) -> set[int]:
        """Bring ``tasks`` back to where they were. Returns those that need a restart instead."""
        roster = self._roster
        if not tasks:
            return set()
        for _ in range(self._max_restarts + 1):
            rebuilt = tasks if shard.worker.alive else list(shard.tasks)
            self.damaged.update(rebuilt)
            setbacks = self._assembly.rebuild(shard, rebuilt)
            if not setbacks:
                setbacks, reasons = checkpoints.restore(shard, tasks)
            if not setbacks:
                break
            # Another failure on the way back. The worker's other tasks may be gone now too.
            if not shard.worker.alive:
                tasks = [task for task in shard.tasks if task in tasks or task not in rebuilt]
        else:
            return set(tasks)
        resumed = [task for task in tasks if task not in reasons]
        filming = {
            task: [change for change in roster.changes[task] if change.name in RECORDING_CALLS]
            for task in resumed
        }
        if self._assembly.reapply(shard, filming):
            return set(self._affected(shard, ()) or tasks)
        self.damaged.difference_update(resumed)
        for failure in failures:
            if failure.index in resumed:
                logger.warning("%s Resumed it where it was.", failure.headline(roster.name_of(failure.index)))
        for task, reason in reasons.items():
            logger.warning(
                "Task %d (%s) cannot be resumed, and is restarted: %s", task, roster.name_of(task), reason
            )
        return set(reasons)
