"""Runs a family's engine while that plays every task exactly, and the loop over the tasks otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.info_columns import NO_FORM
from deeprl_tasks.pool.protocol.progress import RUNNING, TICK, Progress
from deeprl_tasks.pool.worker.loop import TaskLoop
from deeprl_tasks.pool.worker.outputs import BatchOutputs
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.engine import End, Engine, PerTaskEngine


def shared_engine(tasks: Sequence[PooledTask]) -> Callable[..., Engine] | None:
    """What builds the engine that all of these tasks offer, or None."""
    first, *others = (pooled.hooks.engine for pooled in tasks)
    return first if all(other == first for other in others) else None


class FamilyEngine(Engine):
    """While it is ``active``, the family's engine holds the state of every task that has been reset."""

    resets_tasks = True

    def __init__(
        self,
        build: Callable[..., Engine],
        tasks: Sequence[PooledTask],
        out: BatchOutputs,
        progress: Progress,
        loop: TaskLoop,
    ) -> None:
        self._build = build
        self._tasks = tasks
        self._out = out
        self._progress = progress
        self._loop = loop
        self._engine = build([pooled.task for pooled in tasks], out)
        self._per_task = self._engine if isinstance(self._engine, PerTaskEngine) else None
        if self._per_task is not None:
            self._run = loop.over(self._per_task.steps)
        self._info_ids = out.buffers.info_ids
        self._form_id = out.declared_form.id if out.declared_form else NO_FORM
        self.active = False
        #: The task that the engine refused last. It most likely still does, which saves trying the others.
        self._refused = 0
        self._activate()

    def step(self, rows: Sequence[int] | None, actions: Actions) -> None:
        if not self.active:
            return self._loop.step(rows, actions)
        self._progress[RUNNING] = self._out.tasks[0]
        try:
            if self._per_task is not None:
                return self._run(rows, self._per_task.prepare(rows, actions))
            if rows is None:
                self._info_ids.fill(self._form_id)
            else:
                self._info_ids[rows] = self._form_id
            if self._engine.resets_tasks:
                self._engine.step(rows, actions)
            else:
                self._step_and_reset(rows, actions)
        except BaseException as error:  # nothing tells which task is at fault
            for row in rows or range(len(self._tasks)):
                self._out.fail(row, error)

    def save(self, rows: Sequence[int]) -> None:
        if self.active:
            self._engine.save([row for row in rows if self._tasks[row].started])

    def restore(self, rows: Sequence[int], options: Sequence[Any] = ()) -> bool:
        self._loop.restore(rows)
        self._take_back(rows)
        if not self.active:
            self._activate()
        return True

    def _take_back(self, rows: Sequence[int]) -> None:
        """Hand tasks that the pool has worked on to the engine again. If it refuses one, it gives up all."""
        if self.active and not all(map(self._hand_over, rows)):
            self.save(sorted(set(range(len(self._tasks))) - set(rows)))
            self.active = False

    def _activate(self) -> None:
        self.active = all(map(self._hand_over, [self._refused, *range(len(self._tasks))]))

    def _hand_over(self, row: int) -> bool:
        pooled = self._tasks[row]
        self._progress[TICK] += 1
        # An engine that resets tasks by itself would not note where their replays begin.
        replayable = pooled.state.surely_native or not self._engine.resets_tasks
        fits = pooled.hooks.engine == self._build and replayable
        if fits and (not pooled.started or self._engine.restore([row], [pooled.options])):
            return True
        self._refused = row
        return False

    def _step_and_reset(self, rows: Sequence[int] | None, actions: Actions) -> None:
        """For an engine that leaves the counting and the resets to the pool."""
        out, buffers = self._out, self._out.buffers
        index: Any = slice(None) if rows is None else rows
        self._engine.step(rows, actions)
        out.returns[index] += out.rewards[index]
        out.lengths[index] += 1
        failed = out.unsent.not_done if out.unsent else ()
        ended = [rows[each] if rows else each for each in out.ends[index].nonzero()[0].tolist()]
        ended = [row for row in ended if out.tasks[row] not in failed]
        self.save(ended)
        for row in ended:
            self._progress[RUNNING] = out.tasks[row]
            for terminal, column in zip(buffers.terminal_states, buffers.states, strict=True):
                terminal[row] = column[row]
            self._loop.end_episode(row, out.get_info(row), bool(out.ends[row] & End.TRUNCATED))
        if out.autoreset:
            self._take_back(ended)
