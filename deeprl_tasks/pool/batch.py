"""Steps and resets the tasks of one process, and writes their results into the buffers."""

import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeprl_tasks.monitor.recorder import as_reward
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.actions import Actions, one_per_task
from deeprl_tasks.pool.data.buffers import Buffers, Columns
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.pickling import dump_info
from deeprl_tasks.pool.protocol import NONE_DONE, RUNNING, SOME_DONE, TICK, Progress, Reply
from deeprl_tasks.pool.slot import Slot
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.kernel import CUT_SHORT, LENGTH, RETURN

_STEPS_BETWEEN_COMPACTIONS = 256
_ARRAY, _FLOAT64 = np.ndarray, np.float64


class Batch:
    """Loops over any tasks. One task's failure is noted in the reply, and the others go on."""

    path = "plain"

    def __init__(
        self, slots: dict[int, Slot], buffers: Buffers, progress: Progress, check_finite: bool
    ) -> None:
        self.slots = slots
        self.buffers = buffers
        self.autoreset = True
        self._progress = progress
        self._check_finite = check_finite
        self._steps = 0
        self._spare_reply: Reply | None = None
        # Setting one number is twice as fast through these as through numpy.
        self._rewards: Any = buffers.rewards.data
        self._dones: Any = buffers.dones.data
        self._ends: Any = buffers.ends.data
        # A state of exactly this form is copied with no further check.
        leaf = buffers.layout.leaves[0] if buffers.layout.flat and not check_finite else None
        self._shape = leaf.shape if leaf else None
        self._dtype = leaf.dtype if leaf else None

    @contextmanager
    def opened(self, tasks: Sequence[int]) -> Iterator[None]:
        """Within this block the caller may read, change or replace these tasks."""
        try:
            yield
        finally:
            for task in tasks:
                if task in self.slots:
                    self.slots[task].bind()

    def step(self, tasks: Sequence[int] | None, actions: Actions) -> Reply:
        """Step ``tasks``, or all if None. This loop is the pool's hot path."""
        slots = self.slots.values() if tasks is None else [self.slots[task] for task in tasks]
        progress, shape, dtype = self._progress, self._shape, self._dtype
        states, rewards, dones = self.buffers.states[0], self._rewards, self._dones
        # Most steps leave their reply empty, and it serves again.
        reply, self._spare_reply = self._spare_reply or Reply(), None
        any_done = False
        infos: dict[int, bytes] = {}
        given = one_per_task(actions)
        kept = given if given and type(given[0]) is int else actions
        for slot, action, recorded in zip(slots, given, kept):  # noqa: B905 (`strict` costs time here)
            task = progress[RUNNING] = slot.index
            try:
                state, reward, done, info = slot.step(action)
                slot.journal.actions.append(recorded)
                if type(reward) is not float:
                    reward = float(reward) if type(reward) is _FLOAT64 else as_reward(reward)
                if self._check_finite and not math.isfinite(reward):
                    raise ValueError(f"Expected a finite reward, but found {reward}.")
                slot.total += reward
                slot.length += 1
                rewards[task] = reward
                if done:
                    any_done = dones[task] = True
                    self._end(slot, state, info or {}, infos, reply)
                    continue
                dones[task] = False
                if info:
                    infos[task] = dump_info(info)
                if type(state) is _ARRAY and state.shape == shape and state.dtype == dtype:
                    states[task] = state
                else:
                    self.buffers.write(self.buffers.states, task, state, self._check_finite)
            except BaseException as error:
                reply.failures.append(Failure.caught(task, "step", error))

        self._steps += 1
        if not self._steps % _STEPS_BETWEEN_COMPACTIONS:
            for slot in self.slots.values():
                slot.journal.compact()
        if dtype is None:
            reply.cells = self.buffers.loose_cells(slot.index for slot in slots)
        if reply.failures or reply.reset_infos or reply.stray_episodes or reply.cells:
            reply.any_done, reply.infos = any_done, pickle.dumps(infos)
            return reply
        self._spare_reply = reply
        if infos:
            return Reply(any_done, pickle.dumps(infos))
        return SOME_DONE if any_done else NONE_DONE

    def write(self, columns: Columns, task: int, state: Any) -> None:
        if type(state) is _ARRAY and state.shape == self._shape and state.dtype == self._dtype:
            columns[0][task] = state
        else:
            self.buffers.write(columns, task, state, self._check_finite)

    def _end(self, slot: Slot, state: Any, info: Info, infos: dict[int, bytes], reply: Reply) -> None:
        task, buffers = slot.index, self.buffers
        # Both are copied before the reset, which may reuse the env's arrays.
        self.write(buffers.terminal_states, task, state)
        if len(info) > (TRUNCATED in info):
            infos[task] = dump_info(info)
        cut_short = bool(info.get(TRUNCATED))
        episode = slot.end_episode(info)
        if self.autoreset:
            self._progress[TICK] += 1
            try:
                state = slot.reset()
            except BaseException as error:
                reply.failures.append(Failure.caught(task, "reset", error))
                return
            note_reset(slot, reply)
            if episode is None and reply.stray_episodes and reply.stray_episodes[-1][0] == task:
                episode = reply.stray_episodes.pop()[1:]  # the game ended while going on after a lost life
        self.write(buffers.states, task, state)
        ends = self._ends
        ends[task, RETURN], ends[task, LENGTH] = episode or (0.0, 0)
        ends[task, CUT_SHORT] = cut_short


def note_reset(slot: Slot, reply: Reply) -> None:
    """Add to ``reply`` what the parent must know of a reset, beside the state."""
    reset_info = getattr(slot.task, "reset_info", None)
    if reset_info or slot.had_reset_info:
        reply.reset_infos[slot.index] = pickling.dump_data(dict(reset_info or {}))
        slot.had_reset_info = bool(reset_info)
    if slot.recorders:
        reply.stray_episodes += [(slot.index, *episode) for episode in slot.claim_episodes()]
