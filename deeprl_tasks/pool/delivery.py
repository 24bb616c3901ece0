"""The point at which a step counts: its results are copied out for the caller, and its episodes logged."""

import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Buffers, Columns, batch_of, state_of
from deeprl_tasks.pool.infos import Endings, Infos
from deeprl_tasks.pool.ledger import Ledger
from deeprl_tasks.pool.protocol import Reply
from deeprl_tasks.pool.roster import FINISHED, Roster
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.kernel import LENGTH

StepResult: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], Infos]


class Delivery:
    """With ``keeps_states`` it also holds each task's last delivered state, which a restart hands back."""

    def __init__(
        self, buffers: Buffers, roster: Roster, ledger: Ledger, copy: bool, keeps_states: bool
    ) -> None:
        self.buffers = buffers
        self._layout = buffers.layout
        self._roster = roster
        self._ledger = ledger
        self._copy = copy
        self._usual = copy and buffers.layout.flat and not keeps_states
        self._last_states = [column.copy() for column in buffers.states] if keeps_states else None
        names = [roster.specs[task].name for task in roster.tasks]
        self.games = names if len(set(names)) > 1 else None

    def states(self, tasks: Sequence[int] | None) -> Any:
        """The current states of ``tasks``, or of all if None."""
        columns = self.buffers.states
        if self._last_states is not None:
            rows = slice(None) if tasks is None else tasks
            for last, column in zip(self._last_states, columns, strict=True):
                last[rows] = column[rows]
        if tasks is not None:
            return batch_of(self._layout, [column.take(tasks, 0) for column in columns])
        if self._layout.flat:
            return columns[0].copy() if self._copy else columns[0].view()
        return batch_of(self._layout, [column.copy() if self._copy else column.view() for column in columns])

    def last_seen(self, tasks: Sequence[int]) -> Columns:
        """Copies of the states that the caller last got for ``tasks``."""
        return [column.take(tasks, 0) for column in self._last_states or self.buffers.states]

    def step(self, tasks: Sequence[int] | None, replies: Sequence[Reply]) -> StepResult:
        buffers, roster = self.buffers, self._roster
        if tasks is None and self._usual:
            for reply in replies:
                if reply.any_done:
                    break
            else:
                infos = Infos(roster.tasks, replies, None)
                return buffers.states[0].copy(), buffers.rewards.copy(), buffers.dones.copy(), infos
        restarted = self._end_restarted(tasks) if roster.restarted else ()
        if tasks is not None:
            rewards, dones = buffers.rewards.take(tasks), buffers.dones.take(tasks)
        elif self._copy:
            rewards, dones = buffers.rewards.copy(), buffers.dones.copy()
        else:
            rewards, dones = buffers.rewards.view(), buffers.dones.view()
        any_done = bool(restarted)
        for reply in replies:
            any_done |= reply.any_done
        if not any_done:
            return (
                self.states(tasks),
                rewards,
                dones,
                Infos(roster.tasks if tasks is None else tasks, replies, None),
            )

        positions = dones.nonzero()[0]
        done = positions if tasks is None else np.array(tasks, np.intp)[positions]
        ends = buffers.ends.take(done, 0)
        terminal_states = [column.take(done, 0) for column in buffers.terminal_states]
        now = time.monotonic() - self._ledger.started
        endings = Endings(done, ends, terminal_states, self._layout, now, roster.autoreset, self.games)
        infos = Infos(roster.tasks if tasks is None else tasks, replies, endings)
        for position, task in restarted:
            infos[position] = self._restart_info(task)
        self.count(done, ends, now, infos[positions] if self._ledger.keywords else ())
        return self.states(tasks), rewards, dones, infos

    def count(
        self, done: NDArray[np.intp], ends: NDArray[np.float64], now: float, infos: Sequence[Any]
    ) -> None:
        """Take note of tasks that were done."""
        roster = self._roster
        self._ledger.record(done, ends, now, infos)
        if roster.strikes:
            for task in done[ends[:, LENGTH] > 0].tolist():
                roster.strikes.pop(task, None)
        if not roster.autoreset:
            roster.unready.update(dict.fromkeys(done.tolist(), FINISHED))

    def _end_restarted(self, tasks: Sequence[int] | None) -> list[tuple[int, int]]:
        """Write a truncated end for each restarted one of ``tasks``, and return their (position, task)."""
        buffers, roster = self.buffers, self._roster
        found = [
            pair
            for pair in enumerate(roster.tasks if tasks is None else tasks)
            if pair[1] in roster.restarted
        ]
        rows = [task for _, task in found]
        roster.restarted.difference_update(rows)
        buffers.rewards[rows], buffers.dones[rows], buffers.ends[rows] = 0.0, True, (0.0, 0, True)
        for last, state, terminal in zip(
            self.last_seen(rows), buffers.states, buffers.terminal_states, strict=True
        ):
            terminal[rows] = last
            if not roster.autoreset:
                state[rows] = last
        return found

    def _restart_info(self, task: int) -> dict[str, Any]:
        last_state = state_of(self._layout, self.buffers.terminal_states, task)
        info = {"restarted": True, TRUNCATED: True, "terminal_observation": last_state}
        if self._roster.autoreset:
            info["reset_info"] = pickling.load(self._roster.reset_infos[task])
        return info
