"""The record that rebuilds a task without a native state: how its episode began, and what followed."""

from operator import attrgetter
from typing import Any

import numpy as np

from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.protocol import Access, remember
from deeprl_tasks.tasks.base import BaseTask, Options
from deeprl_tasks.tasks.state.layers import TaskState

#: The most that is kept for one task's episode. A longer one cannot be saved until it ends.
LIMIT_BYTES = 4 * 2**20
_FORM = attrgetter("dtype", "shape")


class Journal:
    """What happened to one task.

    ``events`` holds, in order, ``("reset", options)`` for going on after a lost life, ``("change", access)``,
    ``("seed", arguments)`` and ``("actions", actions)``. A batch appends each action to ``actions``, and
    ``compact`` packs them.
    """

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self.state = TaskState(task)
        #: Lasting changes from before this episode.
        self.settled: list[Access] = []
        #: How the episode began; None if it is not on record.
        self.origin: dict[str, Any] | None = None
        self.events: list[tuple[str, Any]] = []
        self.actions: list[Any] = []
        self._size = 0

    def inspect(self) -> None:
        """See again which parts of the task hold state."""
        self.state = TaskState(self._task)

    def before_reset(self, seed: int | None, options: Options, goes_on: bool) -> None:
        if goes_on:
            self._add("reset", options, 64)
            return
        self.forget()
        if not self.state.surely_native:
            self.origin = {"seed": seed, "options": options, "carried": self.state.get_origin()}

    def changed(self, change: Access) -> None:
        self._add("change", change, len(change.payload) + 64)

    def seeded(self, arguments: Any) -> None:
        self._add("seed", arguments, 64)

    def compact(self) -> None:
        """Pack the actions since the last event, and give up on the episode if it is over the limit."""
        if self.actions and self.origin is not None:
            packed = _packed(self.actions)
            self.events.append(("actions", packed))
            self._size += packed.nbytes if isinstance(packed, np.ndarray) else len(pickling.dump_data(packed))
        self.actions.clear()
        if self.origin is None or self._size > LIMIT_BYTES:
            self.forget()

    def forget(self) -> None:
        """Drop the episode's record, all but its lasting changes."""
        for kind, change in self.events:
            if kind == "change":
                remember(self.settled, change)
        self.origin = None
        self.events = []
        self.actions.clear()
        self._size = 0

    def _add(self, kind: str, event: Any, size: int) -> None:
        self.compact()
        self.events.append((kind, event))
        self._size += size
        self.compact()


def _packed(actions: list[Any]) -> Any:
    """One array, if it gives back each action with its type; else a list."""
    kinds = set(map(type, actions))
    if kinds == {int}:
        return np.array(actions)
    if kinds == {np.ndarray} and len(set(map(_FORM, actions))) == 1 and actions[0].shape:
        return np.array(actions)
    return list(actions)
