"""The C extension for the step path, and whether it is in use. Each of its parts has a twin in Python."""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.engine import End

#: Set to 0, this makes new pools and their workers take the plain Python path.
VARIABLE = "DEEPRL_TASKS_COMPILED"

_ENDED, _BEGAN = int(End.TERMINATED | End.TRUNCATED), int(End.BEGAN)


def extension() -> Any:
    """The compiled module, or None if the plain Python path is in use."""
    if os.environ.get(VARIABLE) == "0":
        return None
    try:
        return import_module("deeprl_tasks.pool.protocol.compiled._compiled")
    except ImportError:
        return None


def step_path() -> str:
    """Says "compiled" or "python"."""
    return "compiled" if extension() else "python"


def notice_if_missing() -> None:
    """Tell the user, once, if the extension could be in use and is not."""
    if os.environ.get(VARIABLE) != "0" and not extension():
        notice(
            "deeprl_tasks was installed without its C extension, so pools step more slowly, with the same "
            "results. Install a C compiler and Python's headers, then install deeprl_tasks again."
        )


def copy_rows(arrays: Sequence[NDArray[Any]], rows: Any) -> list[NDArray[Any]]:
    """Copies of these rows of each array, or of all rows if None."""
    return [array.copy() if rows is None else array.take(rows, 0) for array in arrays]


def view_rows(arrays: Sequence[NDArray[Any]], rows: Any) -> list[NDArray[Any]]:
    """``copy_rows`` for a pool with ``copy=False``, which gives views where it can."""
    return [array.view() if rows is None else array.take(rows, 0) for array in arrays]


def read_ends(ends: NDArray[np.uint8], rows: Any) -> tuple[NDArray[np.bool_], Any, Any]:
    """Whether each of these rows has ended, the rows that have, and those that began (None if none)."""
    ends = ends if rows is None else ends.take(rows)
    if ends.tobytes().count(0) == len(ends):
        return np.zeros(len(ends), bool), None, None
    dones = (ends & _ENDED).astype(bool)
    positions = dones.nonzero()[0], (ends & _BEGAN).nonzero()[0]
    ended, began = (
        None if not len(each) else each if rows is None else np.take(rows, each) for each in positions
    )
    return dones, ended, began


def read_ends_into(dones: NDArray[np.bool_], ends: NDArray[np.uint8], rows: Any) -> tuple[Any, Any, Any]:
    """``read_ends`` for a pool with ``copy=False``. A step of all tasks gives a view of ``dones``."""
    if rows is not None:
        return read_ends(ends, rows)
    dones[:], ended, began = read_ends(ends, None)
    return dones.view(), ended, began
