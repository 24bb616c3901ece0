"""Builds tasks in their workers, at the start and again after a failure, and gives the workers buffers."""

from collections.abc import Collection, Mapping, Sequence

from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.agents.layout import GLOBAL
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import Attach, Build, Mismatch, Operation, Reapply, Reply, Resume
from deeprl_tasks.pool.protocol.timing import Time
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.tasks.gym.spaces import Space


class Builder:
    """Its requests go straight to the transport. They are not recorded, and their failures are returned."""

    def __init__(self, transport: Transport, table: TaskTable) -> None:
        self.transport, self.table = transport, table
        #: Whether the pool is being profiled, which a new worker must be told.
        self.times_workers = False

    def build(self, tasks: Sequence[int], may_move: bool = False) -> Reply[bytes]:
        seeds, specs = {task: self.table.seeds.built[task] for task in tasks}, self.table.specs
        appends = any(specs[task].monitor_files for task in tasks if task in specs)
        return self.transport.ask(Build(tasks, seeds, appends=appends, may_move=may_move))

    def attach(self, space: Space) -> None:
        """Make the buffers for states of ``space``, and have every worker write to them."""
        specs = self.table.specs[0]
        if specs.agents and specs.observation_space is None:  # a reset has shown the global state's form
            space = specs.agents.packed_space(space[GLOBAL])  # type: ignore[index]
        self.transport.allocate(Layout(space, len(specs.part_keys)))
        self.table.raise_first(self._attach(self.table.tasks))

    def rebuild(self, share: range, tasks: Sequence[int]) -> list[Failure]:
        """Construct ``tasks`` anew; all of ``share`` if its worker is gone or was never wholly set up."""
        if not self.transport.is_alive(share):
            self.transport.replace(share)
        if self.transport.connection(share).is_set_up:
            return self.build(tasks).failures
        return self.set_up(share)

    def set_up(self, tasks: range) -> list[Failure]:
        """Build all tasks of some new workers, and give these the buffers."""
        failures = self.build(tasks).failures or self._attach(tasks)
        for share in self.transport.shares_of(tasks):
            self.transport.connection(share).is_set_up = not failures
        return failures

    def resume(self, requests: Sequence[Resume]) -> Reply[Mismatch]:
        """Have newly built tasks replayed side by side, with one request for each worker."""
        transport, answer = self.transport, Reply[Mismatch]()
        tasks = [task for request in requests for task in request.tasks]
        for request in requests:
            transport.submit(request)
        while transport.is_busy(tasks):
            for _, reply in transport.collect(True, transport.shares_of(tasks)):
                answer.add(reply)
        return answer

    def reapply(
        self, tasks: Collection[int], changes: Mapping[int, list[Operation]] | None = None
    ) -> list[Failure]:
        """Give rebuilt tasks their lasting ``changes``, and go on with their videos."""
        needed = {task: list(changes[task]) if changes else [] for task in sorted(tasks)}
        for task in needed.keys() & self.table.filming.keys():
            needed[task].append(self.table.filming[task])
        return self.transport.ask(Reapply([task for task in needed if needed[task]], needed)).failures

    def _attach(self, tasks: range) -> list[Failure]:
        table, buffers = self.table, self.transport.buffers
        if buffers is None:
            return []
        layout = pickling.dump_code(buffers.layout)
        failures = self.transport.ask(Attach(tasks, layout, len(table.tasks), table.autoreset)).failures
        if self.times_workers and not failures:
            return self.transport.ask(Time(tasks, True)).failures
        return failures
