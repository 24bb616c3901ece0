"""Reads and writes the state of a ``MultiTask``, which consists of its tasks' states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.multi import MultiTask
from deeprl_tasks.tasks.state.layers import TaskState


def state_keeper(task: BaseTask) -> TaskState:
    """What saves and restores ``task``."""
    return MultiTaskState(task) if isinstance(task, MultiTask) else TaskState(task)


class MultiTaskState(TaskState):
    """Adds "players" to a saved state: a list with the saved state of each agent's task."""

    def __init__(self, multi: MultiTask) -> None:
        super().__init__(multi)
        self._players = list(multi._players.values())
        self._states = [TaskState(player.task) for player in self._players]
        if not self._own:  # else a subclass's `get_state` answers for all
            # A subclass may have state that nothing here knows of.
            is_plain = type(multi) is MultiTask
            self.native = is_plain and all(state.native for state in self._states)
            self.surely_native = is_plain and all(state.surely_native for state in self._states)
            self.calls_set_state = any(state.calls_set_state for state in self._states)
        else:
            self._players, self._states = [], []

    def unknown_parts(self) -> list[Any]:
        own = [] if type(self._parts[0]) is MultiTask else super().unknown_parts()
        return own + [part for state in self._states for part in state.unknown_parts()]

    def get(self) -> dict[str, Any]:
        counts = [[(each.total, each.length) for each in player.recorders()] for player in self._players]
        return self._joined(super().get(), [state.get() for state in self._states]) | {"counts": counts}

    def get_carried(self) -> dict[str, Any]:
        return self._joined(super().get_carried(), [state.get_carried() for state in self._states])

    def get_origin(self) -> dict[str, Any]:
        return self._joined(super().get_origin(), [state.get_origin() for state in self._states])

    def set(self, state: dict[str, Any]) -> None:
        super().set(state)
        for player, keeper, (seed, saved) in zip(self._players, self._states, state["players"], strict=True):
            player.next_seed = seed
            keeper.set(saved)
        for player, counts in zip(self._players, state.get("counts", ()), strict=False):
            # The saved task may have had fewer monitors, for lack of a log_dir.
            for position, recorder in enumerate(player.recorders()):
                recorder.total, recorder.length = counts[min(position, len(counts) - 1)]

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        for state, each in zip(
            self._states, np.random.SeedSequence(seed).generate_state(len(self._states)).tolist(), strict=True
        ):
            state.reseed(each % 2**31)

    def settings(self) -> dict[str, Any]:
        return {
            f"task {position}'s {name}": value
            for position, state in enumerate(self._states)
            for name, value in state.settings().items()
        }

    def replay_problem(
        self, carried: dict[str, Any], symptom: str | None = None, paths: Sequence[Any] = ()
    ) -> str | None:
        pairs = zip(self._states, carried["players"], strict=True)
        problems = (state.replay_problem(saved) for state, (_, saved) in pairs)
        return next(filter(None, problems), None) or super().replay_problem(carried, symptom, paths)

    def _joined(self, state: dict[str, Any], saved: list[dict[str, Any]]) -> dict[str, Any]:
        seeds = [player.next_seed for player in self._players]
        return {**state, "players": list(zip(seeds, saved, strict=True))}
