"""The options of a task as a snapshot records them, and comparing two such records."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral, Number
from typing import Any

import numpy as np

from deeprl_tasks.tasks.state import upgrade
from deeprl_tasks.tasks.state.formats import OTHER_OPTIONS

_LONGEST_LIST = 16
_NOT_COMPARABLE = object()


def recorded(scalars: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """A record of ``scalars`` as they are, and of those ``others`` that can be compared by value."""
    values = {
        name: plain for name, value in others.items() if (plain := _plain(value)) is not _NOT_COMPARABLE
    }
    return {**scalars, OTHER_OPTIONS: values or None}


def is_scalar(value: Any) -> bool:
    """Whether this is a Python scalar that means the same on another machine, which a path does not."""
    return value is None or type(value) in (bool, int, float) or (type(value) is str and os.sep not in value)


def difference(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """How two identities, or two results of ``TaskState.settings``, differ. None if they agree."""
    if saved == current:
        return None
    before, after = flat(saved), flat(current)
    for name in {**before, **after}:
        was, now = before.get(name), after.get(name)
        if not same(was, now) and upgrade.is_comparable(name, saved, current):
            return f"its {name} is {now!r}, but the snapshot is of a task whose {name} is {was!r}"
    return None


def same(one: Any, other: Any) -> bool:
    """Whether two trees of data are equal. A NaN equals a NaN."""
    if isinstance(one, dict):
        return (
            isinstance(other, dict)
            and one.keys() == other.keys()
            and all(same(one[key], other[key]) for key in one)
        )
    if isinstance(one, list | tuple):
        return isinstance(other, list | tuple) and len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, np.ndarray | np.generic | float):
        left, right = np.asarray(one), np.asarray(other)
        return bool(np.array_equal(left, right, equal_nan=left.dtype.kind == right.dtype.kind == "f"))
    return bool(one == other)


def checksum(array: np.ndarray[Any, Any]) -> str:
    """Stands in a record for an array that is too long to show in an error."""
    return f"an array with checksum {zlib.crc32(array.tobytes()):08x}"


def flat(record: Mapping[str, Any]) -> dict[str, Any]:
    """All options of a record in one dict."""
    values = {**record, **(record.get(OTHER_OPTIONS) or {})}
    values.pop(OTHER_OPTIONS, None)
    return values


def _plain(value: Any) -> Any:
    """Numbers of any type, alone or in a sequence, as Python's own. Text likewise."""
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return _NOT_COMPARABLE if os.sep in value else str.__str__(value)
    with suppress(TypeError, ValueError):  # a complex number, or a ragged list
        if isinstance(value, Number):
            return int(value) if isinstance(value, Integral) else float(value)  # type: ignore[arg-type]
        if isinstance(value, list | tuple | np.ndarray | np.bool_):
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and array.size > _LONGEST_LIST:
                return checksum(array.astype("<f8"))
            if array.dtype.kind in "biuf" and array.size:
                return (array.astype(float) if array.dtype.kind == "f" else array).tolist()
    return _NOT_COMPARABLE
