"""The engine for any tasks: it calls each task's ``step`` in turn, counts the episodes, and resets."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deeprl_tasks.monitor.recorder import as_reward, reported_episode
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.actions import Actions, one_per_task
from deeprl_tasks.pool.protocol.buffers import Columns
from deeprl_tasks.pool.protocol.info_columns import NO_FORM
from deeprl_tasks.pool.protocol.progress import RUNNING, TICK, Progress
from deeprl_tasks.pool.worker.outputs import BatchOutputs
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import End, Engine

# Plain ints, because arithmetic on an enum is slow.
_NONE, _TERMINATED, _TRUNCATED, _LOST_LIFE = map(
    int, (End.NONE, End.TERMINATED, End.TRUNCATED, End.LOST_LIFE)
)


class TaskLoop(Engine):
    """Steps the tasks themselves. One task's failure goes into the reply, and the others go on."""

    resets_tasks = True

    def __init__(
        self, tasks: Sequence[PooledTask], out: BatchOutputs, progress: Progress, check_finite: bool
    ) -> None:
        self._tasks = tasks
        self._out = out
        self._buffers = buffers = out.buffers
        self._progress = progress
        self._check_finite = check_finite
        self._steps = list(map(self._step_of, range(len(tasks))))
        # A state of exactly this form is copied with no further check.
        leaf = buffers.layout.leaves[0] if buffers.layout.flat and not check_finite else None
        self._shape = leaf.shape if leaf else None
        self._dtype = leaf.dtype if leaf else None
        # This takes the place of the method `step`, which saves a Python call in each step.
        self.step = self.over(self._steps)  # type: ignore[assignment, method-assign]

    def over(self, steps: list[Any]) -> Callable[[Sequence[int] | None, Actions], None]:
        """A ``step`` that calls these functions, one for each task. The list may change later."""
        if self._check_finite or not (module := compiled.extension()):
            return partial(self._run_in_python, steps)
        # It stores the usual results itself, and hands all others to `_store`.
        return module.Loop(steps, self._out, self._progress, one_per_task, self._store).run  # type: ignore[no-any-return]

    def step(self, rows: Sequence[int] | None, actions: Actions) -> None:
        self._run_in_python(self._steps, rows, actions)

    def save(self, rows: Sequence[int]) -> None:
        """The tasks hold their own state all along."""

    def restore(self, rows: Sequence[int], options: Sequence[Any] = ()) -> bool:
        for row in rows:
            self._progress[TICK] += 1
            pooled = self._tasks[row]
            if not pooled.skips_inspection:
                pooled.inspect()
            self._steps[row], pooled.skips_inspection = self._step_of(row), False
        return True

    def reset(
        self, row: int, seed: int | None = None, new_game: bool = False, automatic: bool = False
    ) -> None:
        """Reset one task and write its state. Unless ``new_game``, one that has lost a life plays on."""
        pooled, buffers = self._tasks[row], self._buffers
        task, hooks = pooled.task, pooled.hooks
        if new_game or seed is not None or hooks.seed_is_pending():
            task.abandon_game()
        if not (hooks.has_lives and pooled.in_episode and buffers.lengths[row] and task.game_continues):
            self.begin_episode(row)
            buffers.replayed[row] = replayed = not pooled.state.surely_native
            pooled.origin = pooled.origin_now(seed, self._out.autoreset) if replayed else None
        state = hooks.reset(seed, pooled.options)
        pooled.started = pooled.in_episode = True
        reset_info = getattr(task, "reset_info", None)
        if reset_info or pooled.had_reset_info:
            self._out.set_reset_info(row, reset_info or {}, automatic)
            pooled.had_reset_info = bool(reset_info)
        if pooled.recorders and (episodes := pooled.claim_episodes()):
            self._out.reply.extra_episodes += [(pooled.index, *episode) for episode in episodes]
        self.write(buffers.states, row, state)

    def begin_episode(self, row: int) -> None:
        """Start counting a task's episode anew."""
        self._buffers.returns[row] = self._buffers.lengths[row] = 0
        if parts := self._tasks[row].parts:
            parts.returns[:] = 0

    def write(self, columns: Columns, row: int, state: Any) -> None:
        if type(state) is np.ndarray and state.shape == self._shape and state.dtype == self._dtype:
            columns[0][row] = state
        else:
            self._buffers.write(columns, row, state, self._check_finite)

    def end_episode(self, row: int, info: Info, truncated: bool) -> None:
        """After a step that ended, whose state and info are written: say what ended, and reset the task."""
        pooled, out = self._tasks[row], self._out
        episode = self._finished_episode(row, info)
        if episode is not None:
            pooled.in_episode = False
        if out.autoreset:
            self._progress[TICK] += 1
            try:
                self.reset(row, automatic=True)
            except BaseException as error:
                return out.fail(row, error, "reset")
            # After a lost life, the game may end in the steps that the reset takes.
            extra = out.unsent.extra_episodes if episode is None and out.unsent else []
            if extra and extra[-1][0] == pooled.index:
                episode = extra.pop()[1:]
        out.ends[row] = (_TRUNCATED if truncated else _TERMINATED) | (_NONE if episode else _LOST_LIFE)
        out.final_returns[row], out.final_lengths[row] = episode or (0.0, 0)

    def _step_of(self, row: int) -> Callable[[Any], Any]:
        step, parts = self._tasks[row].hooks.step, self._tasks[row].parts
        return partial(parts.summed_step, step, self._buffers, row) if parts else step

    def _run_in_python(self, steps: list[Any], rows: Sequence[int] | None, actions: Actions) -> None:
        for row, action in zip(rows or range(len(self._tasks)), one_per_task(actions), strict=True):
            self._progress[RUNNING] = self._out.tasks[row]
            try:
                self._store(row, steps[row](action))
            except BaseException as error:
                self._out.fail(row, error)

    def _store(self, row: int, result: tuple[Any, Any, Any, Info | None]) -> None:
        """Check and write what one task's ``step`` returned."""
        out, buffers = self._out, self._buffers
        state, reward, done, info = result
        if type(reward) is not float:
            reward = as_reward(reward)
        if self._check_finite and not math.isfinite(reward):
            raise ValueError(f"Expected a finite reward, but found {reward}.")
        out.rewards[row] = reward
        out.returns[row] += reward
        out.lengths[row] += 1
        # The state and the info are copied before any reset, which may reuse the env's arrays.
        self.write(buffers.terminal_states if done else buffers.states, row, state)
        if done and not out.autoreset:
            self.write(buffers.states, row, state)
        if done:
            info = dict(info or {})
            truncated = bool(info.pop(TRUNCATED, False))
        if info:
            out.set_info(row, info)
        else:
            buffers.info_ids[row] = NO_FORM
        if done:
            self.end_episode(row, info or {}, truncated)
        else:
            out.ends[row] = _NONE

    def _finished_episode(self, row: int, info: Info) -> tuple[float, int] | None:
        """The return and length of the episode that has ended, or None if the task only lost a life."""
        pooled = self._tasks[row]
        if pooled.parts and pooled.agents:
            return float(pooled.parts.returns.sum()), self._out.lengths.item(row)
        recorded = pooled.claim_latest_episode() if pooled.recorders else None
        if episode := ("episode" in info and reported_episode(info)) or recorded:
            return episode
        if pooled.hooks.has_lives and pooled.task.game_continues:
            return None
        if pooled.recorders and (monitor := pooled.recorders[-1]).length:
            # A monitor has the raw rewards, also if a wrapper outside it has ended the episode.
            return monitor.total, monitor.length
        return self._out.returns.item(row), self._out.lengths.item(row)
