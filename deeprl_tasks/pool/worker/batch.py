"""Some tasks with their engine, and the requests that act on them. A worker and a replay both use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.layers import innermost
from deeprl_tasks.kernels import has_kernel
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import Access, Configure, Operation, Reseed, Reset
from deeprl_tasks.pool.protocol.progress import Progress, running
from deeprl_tasks.pool.worker.family import FamilyEngine, shared_engine
from deeprl_tasks.pool.worker.loop import TaskLoop
from deeprl_tasks.pool.worker.outputs import BatchOutputs
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.base import envs_of

_METHODS = {"get": "get_attr", "set": "set_attr", "apply": "apply"}


class Batch:
    """``tasks`` with one row each of ``buffers``. Answers and failures go into ``out.reply``."""

    def __init__(
        self,
        tasks: Sequence[PooledTask],
        buffers: Buffers,
        progress: Progress,
        mode: AutoresetMode,
        kernels: bool = False,
        check_finite: bool = False,
    ) -> None:
        self.tasks, self.buffers, self.progress = tasks, buffers, progress
        self.row_of = {pooled.index: row for row, pooled in enumerate(tasks)}
        self.out = BatchOutputs(buffers, tasks, mode)
        self.loop = TaskLoop(tasks, self.out, progress, check_finite)
        self.engine: TaskLoop | FamilyEngine = self.loop
        if kernels and not check_finite and (build := shared_engine(tasks)):
            self.engine = FamilyEngine(build, tasks, self.out, progress, self.loop)

    def path(self, task: int) -> str:
        by_engine = isinstance(self.engine, FamilyEngine) and self.engine.active
        cores = list(map(innermost, envs_of(self.tasks[self.row_of[task]].task)))
        return "kernel" if by_engine or (cores and all(map(has_kernel, cores))) else "plain"

    def observe(self, observer: Callable[..., Any] | None) -> None:
        """Have ``observer(task, is_step, function, *arguments)`` make steps and resets. None ends that."""
        for pooled in self.tasks:
            pooled.observe(observer)
        self.loop.follow_hooks()

    def rows(self, tasks: Sequence[int]) -> list[int]:
        return [self.row_of[task] for task in tasks]

    @contextmanager
    def opened(self, tasks: Sequence[int]) -> Iterator[list[tuple[int, PooledTask]]]:
        """Gives each task with its row. In this block the tasks are up to date, and may be changed."""
        rows = self.rows(tasks)
        self.engine.save(rows)
        try:
            yield [(row, self.tasks[row]) for row in rows]
        finally:
            self.engine.restore(rows)

    def reset(self, request: Reset) -> None:
        with self.opened(request.tasks) as opened:
            for row, pooled in opened:
                with running(self.progress, self.out.reply, pooled.index, "reset"):
                    pooled.options = pickling.load_options(request.options[pooled.index])
                    # A first reset may create parts. A later one changes no more than an automatic one does.
                    pooled.skips_inspection = started = pooled.started
                    info = self.loop.reset(
                        row, request.seeds[pooled.index], request.new_game, request.automatic
                    )
                    self.out.reply.reset_infos[pooled.index] = info
                    if not started and pooled.origin and pooled.state.may_remember():
                        pooled.tracker.begin()

    def access(self, request: Access) -> None:
        operation, reply = request.operation, self.out.reply
        activity = f"{_METHODS.get(operation.kind, 'call')}({operation.name!r})"
        distinct: dict[Operation, Operation] = {}  # so that what several tasks have in common is sent once
        with self.opened(request.tasks) as opened:
            for row, pooled in opened:
                changes: list[Operation] = []
                with running(self.progress, reply, pooled.index, activity), pooled.generators.in_use:
                    result = pooled.tracker.carry_out(operation, pooled.operate, changes)
                    if operation[:2] == ("call", "reset") and not pooled.task.game_continues:
                        self.loop.begin_episode(row, keeps_origin=True)
                    reply.values[pooled.index] = pickling.dump_code(result)
                if changes:
                    reply.changes[pooled.index] = [distinct.setdefault(each, each) for each in changes]

    def reseed(self, request: Reseed) -> None:
        with self.opened(request.tasks) as opened:
            for _, pooled in opened:
                with running(self.progress, self.out.reply, pooled.index, "seed"), pooled.generators.in_use:
                    pooled.generators.seed(request.seeds[pooled.index])
                    pooled.state.reseed(request.seeds[pooled.index])

    def configure(self, request: Configure) -> None:
        self.out.set_mode(request.autoreset)
        for pooled in self.tasks:  # this request also follows an interrupt, which may have spoilt the record
            pooled.tracker.next_origin = 0.0
        with self.opened(list(request.options)) as opened:
            for _, pooled in opened:
                with running(self.progress, self.out.reply, pooled.index, "set_options"):
                    pooled.options = pickling.load_options(request.options[pooled.index])
                    pooled.skips_inspection = True
