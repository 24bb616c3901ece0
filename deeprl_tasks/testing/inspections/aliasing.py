"""Notices a state or an info that shares memory with an earlier one, which a replay buffer may still hold."""

from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.testing.inspections.parts import parts_of

# Comparing is slow, and a task that reuses its arrays does so from the start.
_COMPARED_CALLS = 100
# A task may take turns with a few arrays.
_KEPT_CALLS = 8

_Mutables: TypeAlias = dict[str, Any]


class AliasFinder:
    """Compares one kind of result, the states or the infos, with the latest ones and the latest reset's."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._recent: deque[_Mutables] = deque(maxlen=_KEPT_CALLS)
        self._of_reset: _Mutables = {}
        self._calls = 0
        self._found = False

    def faults(self, value: Any, method: str) -> Iterator[str]:
        self._calls += 1
        if self._found or (self._calls > _COMPARED_CALLS and method != "reset"):
            return
        parts = parts_of(value, f"the {self._what}")
        mutables = {path: part for path, part in parts if isinstance(part, np.ndarray | dict | list | set)}
        for earlier in (self._of_reset, *self._recent):
            for path, part in mutables.items():
                if path in earlier and _share(earlier[path], part):
                    self._found = True
                    yield (
                        f"In what {method} returns, {path} shares its memory with that of an earlier call. "
                        f"A change to one alters the {self._what}s that a caller has kept. Return a copy."
                    )
                    return
        self._recent.append(mutables)
        if method == "reset":
            self._of_reset = mutables


def _share(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.shares_memory(one, other))
    return one is other
