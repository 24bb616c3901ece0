"""Runs a family's engine while that plays every task exactly, and the loop over the tasks otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.actions import Actions, take
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.pool.protocol.progress import RUNNING, TICK, Progress
from deeprl_tasks.pool.worker.loop import TaskLoop
from deeprl_tasks.pool.worker.outputs import BatchOutputs
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.engine import Engine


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
        self._info_sizes = out.buffers.infos.sizes
        self.active = False
        #: The task that the engine refused last. It most likely still does, which saves trying the others.
        self._refused = 0
        self._steps_without = 0
        self._activate()

    def step(self, rows: Sequence[int] | None, actions: Actions) -> None:
        if not self.active and not self._retry():
            return self._loop.step(rows, actions)
        self._progress[RUNNING] = self._out.tasks[0]
        try:
            if self._out.autoreset:
                self.step_together(rows, actions)
            else:
                self._step_without_reset(np.array(rows or range(len(self._tasks))), actions)
        except BaseException as error:  # nothing tells which task is at fault
            for row in rows or range(len(self._tasks)):
                self._out.fail(row, error)

    def save(self, rows: Sequence[int]) -> None:
        if self.active:
            self._engine.save([row for row in rows if self._tasks[row].started])

    def restore(self, rows: Sequence[int], options: Sequence[Any] = ()) -> bool:
        self._loop.restore(rows)
        self._steps_without = 0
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

    def _retry(self) -> bool:
        """Steps may remove the cause of a refusal, so ask again before steps 2, 4, 8 and so on."""
        self._steps_without += 1
        if self._steps_without > 1 and self._steps_without.bit_count() == 1:
            self._activate()
        return self.active

    def _hand_over(self, row: int) -> bool:
        pooled = self._tasks[row]
        self._progress[TICK] += 1
        # An engine that resets tasks by itself would not note where their replays begin.
        replayable = pooled.state.surely_native or not self._engine.resets_tasks
        fits = pooled.hooks.engine == self._build and replayable
        if fits and (not pooled.started or self._engine.restore([row], [pooled.options])):
            if self._engine.resets_tasks and self._out.autoreset:  # its resets have no infos
                self._out.buffers.reset_infos.sizes[row] = 0
            return True
        self._refused = row
        return False

    def step_together(self, rows: Sequence[int] | None, actions: Actions) -> None:
        if rows is None:
            self._info_sizes.fill(0)
        else:
            self._info_sizes[rows] = 0
        self._engine.step(rows, actions)
        if self._out.columns:
            self._out.store_columns(rows or range(len(self._tasks)))
        if not self._engine.resets_tasks:
            self._count_and_reset(rows)

    def _step_without_reset(self, rows: NDArray[np.intp], actions: Actions) -> None:
        """In the modes in which a task stays finished. Engines know nothing of those."""
        finished, resets = self._out.buffers.finished, self._out.mode is AutoresetMode.NEXT_STEP
        waits = finished[rows] & resets
        waiting, playing = rows[waits].tolist(), rows[~waits].tolist()
        if playing:
            self.step_together(playing, take(actions, (~waits).nonzero()[0].tolist()))
            finished[playing] = self._out.ends[playing]
        self.save(waiting)
        for row in waiting:
            self._progress[RUNNING] = self._out.tasks[row]
            self._loop.reset_as_step(row)
        self._take_back(waiting)

    def _count_and_reset(self, rows: Sequence[int] | None) -> None:
        """For an engine that leaves that to the pool."""
        out, buffers = self._out, self._out.buffers
        index: Any = slice(None) if rows is None else rows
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
            self._loop.end_episode(row, unpack(buffers.infos.get(row)), out.ends.item(row))
        if out.autoreset:
            self._take_back(ended)
