"""What ``on_failure="resume"`` rebuilds from: a recent snapshot of each task, and the requests since."""

from collections import Counter
from collections.abc import Sequence

from deeprl_tasks.pool.assembly import Assembly
from deeprl_tasks.pool.crew import Crew, Shard
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Columns
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.protocol import RECORDING_CALLS, Command, Request
from deeprl_tasks.pool.replay import LoggedRequest
from deeprl_tasks.pool.rollout.trajectory import Trajectory
from deeprl_tasks.pool.roster import Roster

# More makes a resumption slower; fewer makes every run slower.
_REQUESTS_BETWEEN_CHECKPOINTS = 500


class Checkpoints:
    def __init__(self, crew: Crew, roster: Roster, assembly: Assembly) -> None:
        self._crew = crew
        self._roster = roster
        self._assembly = assembly
        #: Pickled. A task without one is as it was built.
        self._saved: dict[int, bytes] = {}
        self._logs: dict[Shard, list[LoggedRequest]] = {}
        self._due: set[Shard] = set()
        #: How many workers in a row were lost while each task was being saved.
        self._crashes: Counter[int] = Counter()
        #: Each task's state after its last logged request. A dying worker may overwrite the buffers' own.
        self._states: Columns = []

    def note(self, shard: Shard, tasks: Sequence[int], request: Request) -> None:
        """Log a request that ``tasks`` have carried out."""
        command, buffers = request[0], self._assembly.buffers
        if command == Command.ACCESS:
            access = request[2]
            if access.kind == "get" or access.name in ("render", *RECORDING_CALLS):
                return
            if not access.lasting:
                self._due.add(shard)  # so that it need not be repeated, as it may reach outside the task
        log = self._logs.setdefault(shard, [])
        rewards = buffers.rewards.take(tasks) if buffers and command == Command.STEP else None
        log.append(LoggedRequest(tasks, request, shard.tasks, self._roster.autoreset, rewards))
        if len(log) >= _REQUESTS_BETWEEN_CHECKPOINTS:
            self._due.add(shard)
        if command in (Command.STEP, Command.RESET):
            self.keep_states(tasks)

    def note_rollout(self, shard: Shard, trajectory: Trajectory) -> None:
        log = self._logs.setdefault(shard, [])
        for actions, rewards in zip(trajectory.actions, trajectory.rewards, strict=True):
            log.append(LoggedRequest(shard.tasks, (Command.STEP, None, actions), shard.tasks, True, rewards))
        if len(log) >= _REQUESTS_BETWEEN_CHECKPOINTS:
            self._due.add(shard)
        self.keep_states(shard.tasks)

    def outdate(self) -> None:
        """Have every shard saved soon, since tasks may have carried out requests that were never logged."""
        self._due.update(self._crew.shards)

    def keep_states(self, tasks: Sequence[int]) -> None:
        if buffers := self._assembly.buffers:
            self._states = self._states or [column.copy() for column in buffers.states]
            rows = slice(tasks.start, tasks.stop) if isinstance(tasks, range) else tasks
            for kept, column in zip(self._states, buffers.states, strict=True):
                kept[rows] = column[rows]

    def take_if_due(self, shard: Shard) -> list[Failure]:
        """Snapshot an idle shard if it is time. Returns the failure if its worker is lost meanwhile."""
        if shard not in self._due or self._assembly.buffers is None:
            return []
        unsaved = {
            task: "saving its state ends its worker" for task in shard.tasks if self._crashes[task] > 1
        }
        tasks = [task for task in shard.tasks if task not in unsaved]
        reply = self._crew.ask(shard, (Command.SNAPSHOT, tasks))
        if not shard.worker.alive:
            self._crashes.update(failure.index for failure in reply.failures if failure.was_running)
            return reply.failures
        for task in self._crashes.keys() & tasks:
            del self._crashes[task]
        unsaved.update({failure.index: f"it {failure.problem}" for failure in reply.failures})
        self.adopt(shard, reply.value | {task: _unsaved(reason) for task, reason in unsaved.items()})
        return []

    def adopt(self, shard: Shard, saved: dict[int, bytes]) -> None:
        """Take ``saved`` as where the shard's tasks are now."""
        self._saved.update(saved)
        self._logs[shard] = []
        self._due.discard(shard)
        self.keep_states(shard.tasks)

    def start_anew(self, shard: Shard, tasks: Sequence[int]) -> None:
        """Forget the past of tasks that have just been built and given their lasting changes."""
        log = [entry.without(tasks) for entry in self._logs.get(shard, ())]
        self._logs[shard] = [entry for entry in log if entry.tasks]
        for task in tasks:
            self._saved.pop(task, None)
            self._crashes.pop(task, None)
            for change in self._roster.changes[task]:
                self.note(shard, [task], (Command.ACCESS, [task], change))

    def restore(self, shard: Shard, tasks: Sequence[int]) -> tuple[list[Failure], dict[int, str]]:
        """Bring just-built tasks to where they were. Returns failures, and why some came back different."""
        saved = {task: self._saved.get(task) for task in tasks}
        expected = [column[shard.rows] for column in self._states]
        # A finished step may be waiting for delivery, and the new worker's reply blanks its terminal states.
        terminal = self._assembly.buffers.terminal_states if self._assembly.buffers else []
        loose = [(column, column.copy()) for column in terminal if column.dtype.hasobject]
        reply = self._crew.ask(shard, (Command.RESUME, saved, self._logs.get(shard, []), expected))
        for column, kept in loose:
            column[:] = kept
        return reply.failures, reply.value or {}


def _unsaved(reason: str) -> bytes:
    return pickling.dump_data({"unsaved": reason})
