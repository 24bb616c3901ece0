"""Compares the parts of nested states and infos with earlier ones: by their memory, and by their values."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

# These bound the work for a long list, and for a dict that holds itself.
_MOST_ITEMS, _MOST_LEVELS = 32, 5
# Comparing memory is slow, and a task that reuses its arrays does so from the start.
_COMPARED_CALLS = 100
# A task may take turns with a few arrays.
_KEPT_CALLS = 8

#: A short text for each number, text and array in an info, by its path.
Summary: TypeAlias = Mapping[str, str]
_Mutables: TypeAlias = dict[str, Any]


class AliasFinder:
    """Notices a state, or an info, that shares memory with a recent one or with the latest reset's."""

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
        parts = _parts_of(value, f"the {self._what}")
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


def summary_of(info: Any) -> Summary:
    """Infos may be large or unpicklable, so only this leaves the worker."""
    # Monitors put the time into each episode's record.
    parts = (each for each in _parts_of(info or {}, "info") if not each[0].endswith("['episode']['t']"))
    return {path: text for path, part in parts if (text := _text(part))}


def _text(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"an array with the checksum {zlib.crc32(value.tobytes()):08x}"
    return f"{value!r:.100}" if isinstance(value, float | int | str | np.generic | None) else None


def summaries_differ(expected: Summary, found: Summary) -> str | None:
    for path in {**expected, **found}:
        if expected.get(path) != found.get(path):
            return f"{path} is {found.get(path, 'absent')} instead of {expected.get(path, 'absent')}"
    return None


def _parts_of(value: Any, path: str, levels: int = _MOST_LEVELS) -> Iterator[tuple[str, Any]]:
    """``value`` and all that it holds, each with a path such as ``info['arm'][0]``."""
    yield path, value
    if not levels:
        return
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _parts_of(part, f"{path}[{key!r}]", levels - 1)
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        items = value.flat if isinstance(value, np.ndarray) else value
        for position, part in enumerate(items[:_MOST_ITEMS]):
            yield from _parts_of(part, f"{path}[{position}]", levels - 1)
