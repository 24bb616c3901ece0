"""The engine for any tasks: it calls each task's ``step`` in turn, counts the episodes, and resets."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.monitor.recorder import as_reward, reported_episode
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.actions import Actions, one_per_task
from deeprl_tasks.pool.protocol.buffers import Columns
from deeprl_tasks.pool.protocol.packed import dump_member, pack, pack_info
from deeprl_tasks.pool.protocol.progress import RUNNING, TICK, Progress
from deeprl_tasks.pool.worker.outputs import BatchOutputs
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.base import Info, five_values
from deeprl_tasks.tasks.engine import End, Engine

# Plain ints and a global, because arithmetic on an enum is slow, and so is looking up a member.
_TERMINATED, _TRUNCATED, _BEGAN = map(int, (End.TERMINATED, End.TRUNCATED, End.BEGAN))
_LOST_LIFE, _NEXT_STEP = int(End.LOST_LIFE), AutoresetMode.NEXT_STEP


class TaskLoop(Engine):
    """Steps the tasks themselves. One task's failure goes into the reply, and the others go on."""

    resets_tasks = True
    _wrap: Callable[..., Any] | None = None

    def __init__(
        self, tasks: Sequence[PooledTask], out: BatchOutputs, progress: Progress, check_finite: bool
    ) -> None:
        self._tasks = tasks
        self._out = out
        self._buffers = buffers = out.buffers
        self._progress = progress
        self._check_finite = check_finite
        self._as_given = tasks[0].hooks.as_given
        # One number is written much sooner through a memoryview.
        numbers = buffers.rewards, buffers.returns, buffers.lengths, buffers.ends, buffers.infos.sizes
        self._numbers: list[Any] = [each.data for each in numbers]
        self._steps = list(map(self._step_of, range(len(tasks))))
        # A state of exactly this form is copied with no further check.
        leaf = buffers.layout.leaves[0] if buffers.layout.flat and not check_finite else None
        self._shape = leaf.shape if leaf else None
        self._dtype = leaf.dtype if leaf else None
        if not check_finite and (module := compiled.extension()):
            split = partial(one_per_task, as_given=self._as_given)
            helpers = (split, self._store, self._step_finished, dump_member)
            self.step = module.Loop(self._steps, out, progress, self._as_given, *helpers).run  # type: ignore[method-assign]

    def step(self, rows: Sequence[int] | None, actions: Actions) -> None:
        """``loop.c`` has a faster form of this."""
        each_action = one_per_task(actions, self._as_given)
        for row, action in zip(rows or range(len(self._tasks)), each_action, strict=True):
            self._progress[RUNNING] = self._out.tasks[row]
            try:
                if self._buffers.finished[row]:
                    self._step_finished(row, action)
                else:
                    self._store(row, self._steps[row](action))
            except BaseException as error:
                self._out.fail(row, error)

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

    def follow_hooks(self) -> None:
        self._steps[:] = map(self._step_of, range(len(self._tasks)))

    def reset(
        self, row: int, seed: int | None = None, new_game: bool = False, automatic: bool = False
    ) -> bytes:
        """Reset one task, write its state, and return its packed info.

        Unless ``new_game``, a task that has lost a life plays on.
        """
        pooled, buffers = self._tasks[row], self._buffers
        task, hooks = pooled.task, pooled.hooks
        if hooks.has_lives and (
            new_game or (not hooks.as_given and (seed is not None or hooks.seed_is_pending()))
        ):
            task.abandon_game()
        if seed is not None:
            pooled.seed_globals(seed)
        keeps_origin = hooks.has_lives and pooled.in_episode and buffers.lengths[row] and task.game_continues
        if not keeps_origin:
            due = pooled.tracker.next_origin
            keeps_origin = bool(due and pooled.origin and not pooled.in_episode and time.monotonic() < due)
            self.begin_episode(row, keeps_origin)
        if not keeps_origin:
            buffers.replayed[row] = replayed = not pooled.state.surely_native
            mode, count = self._out.mode, len(self._tasks)
            pooled.origin = pooled.origin_now(seed, mode, automatic, count) if replayed else None
        elif automatic and not self._out.autoreset:
            buffers.earlier_steps[row] += 1
        state = ((automatic and hooks.automatic_reset) or hooks.reset)(seed, pooled.options)
        pooled.started = pooled.in_episode = True
        buffers.finished[row] = False
        if pooled.recorders and (episodes := pooled.claim_episodes()):
            self._out.reply.extra_episodes += [(pooled.index, *episode) for episode in episodes]
        self.write(buffers.states, row, state)
        return pack_info(info) if (info := getattr(task, "reset_info", None)) else b""

    def wrap_steps(self, wrap: Callable[..., Any] | None) -> None:
        """From now on, call ``wrap(task, step)`` in the place of each task's ``step``. None ends that."""
        self._wrap = wrap
        self.follow_hooks()

    def begin_episode(self, row: int, keeps_origin: bool) -> None:
        """Start counting a task's episode anew."""
        buffers = self._buffers
        buffers.earlier_steps[row] = (
            buffers.earlier_steps.item(row) + buffers.lengths.item(row) if keeps_origin else 0
        )
        buffers.returns[row] = buffers.lengths[row] = 0
        if parts := self._tasks[row].parts:
            parts.returns[:] = 0

    def write(self, columns: Columns, row: int, state: Any) -> None:
        if self._fits(state):
            columns[0][row] = state
        else:
            self._buffers.write(columns, row, state, self._check_finite, not self._as_given)

    def end_episode(self, row: int, info: Info, end: int) -> None:
        """After a step that ended, whose state and info are written: say what ended, and reset the task."""
        pooled, out = self._tasks[row], self._out
        # An env that is stepped past its end may say so again, but that is no second episode.
        episode = self._finished_episode(row, info) if pooled.in_episode else None
        if episode is not None:
            pooled.in_episode = False
        if not out.autoreset:
            self._buffers.finished[row] = True
        elif self._reset_automatically(row) is None:
            return
        # After a lost life, the game may end in the steps that the reset takes.
        extra = out.unsent.extra_episodes if episode is None and out.unsent else []
        if extra and extra[-1][0] == pooled.index:
            episode = extra.pop()[1:]
        out.ends[row] = end if episode else end | _LOST_LIFE
        out.final_returns[row], out.final_lengths[row] = episode or (0.0, 0)

    def reset_as_step(self, row: int) -> None:
        """In the mode ``NEXT_STEP``, this takes the place of the step that follows an end."""
        out, buffers = self._out, self._buffers
        if (info := self._reset_automatically(row)) is not None:
            out.rewards[row], out.ends[row] = 0.0, _BEGAN
            out.put(buffers.infos, row, info)
            if buffers.layout.reward_parts:
                buffers.part_rewards[row] = 0

    def _reset_automatically(self, row: int) -> bytes | None:
        """Returns the reset's packed info, or None if it has failed."""
        self._progress[TICK] += 1
        try:
            info = self.reset(row, None, False, True)
        except BaseException as error:
            self._out.fail(row, error, "reset")
            return None
        self._buffers.reset_infos.sizes[row] = 0
        if info:
            self._out.put(self._buffers.reset_infos, row, info)
        return info

    def _step_of(self, row: int) -> Callable[[Any], Any]:
        step, parts = self._tasks[row].hooks.step, self._tasks[row].parts
        step = partial(parts.summed_step, step, self._buffers, row) if parts else step
        return self._wrap(self._out.tasks[row], step) if self._wrap else step

    def _fits(self, state: Any) -> bool:
        return type(state) is np.ndarray and state.shape == self._shape and state.dtype == self._dtype

    def _step_finished(self, row: int, action: Any) -> None:
        if self._out.mode is _NEXT_STEP:
            self.reset_as_step(row)
        else:
            self._buffers.finished[row] = False
            self._store(row, self._steps[row](action))

    def _store(self, row: int, result: tuple[Any, ...]) -> None:
        """Check and write what one task's ``step`` returned."""
        out, buffers = self._out, self._buffers
        if len(result) != 5:
            result = five_values(self._tasks[row].task, result)
        state, reward, terminated, truncated, info = result
        reward = float(reward) if isinstance(reward, float) else as_reward(reward)
        if self._check_finite and not math.isfinite(reward):
            raise ValueError(f"Expected a finite reward, but found {reward}.")
        rewards, returns, lengths, ends, info_sizes = self._numbers
        rewards[row] = reward
        returns[row] += reward
        lengths[row] += 1
        # The state and the info are copied before any reset, which may reuse the env's arrays.
        info_sizes[row] = 0
        if info:
            out.set_info(row, info)
        end = (_TERMINATED if terminated else 0) | (_TRUNCATED if truncated else 0)
        if not (end and out.autoreset):
            self.write(buffers.states, row, state)
        if not end:
            ends[row] = 0
            return
        self.write(buffers.terminal_states, row, state)
        if self._as_given and out.autoreset:
            out.put(buffers.given_last_states, row, b"" if self._fits(state) and state.ndim else pack(state))
        self.end_episode(row, info or {}, end)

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
