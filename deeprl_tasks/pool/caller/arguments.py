"""Checks the arguments of calls on a pool, and brings them into the form that requests need."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import Operation


def chosen_tasks(ids: Any, count: int) -> list[int]:
    """The tasks that an index, a list of them or a mask stands for."""
    array = np.atleast_1d(ids)
    if array.dtype == bool and array.shape == (count,):
        array = array.nonzero()[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"Expected task indices, or a mask of {count} bools, but found {ids!r}.")
    tasks: list[int] = array.tolist()
    if tasks and not 0 <= min(tasks) <= max(tasks) < count:
        raise ValueError(f"Expected task indices from 0 to {count - 1}, but found {tasks}.")
    if len(set(tasks)) != len(tasks):
        raise ValueError(f"Expected each task at most once, but found {tasks}.")
    return tasks


def captures_by_task(saved: Any, tasks: Sequence[int]) -> dict[int, bytes]:
    listed, count = [saved] if isinstance(saved, bytes) else saved, len(tasks)
    if not isinstance(listed, Sequence) or not all(isinstance(each, bytes) for each in listed):
        raise TypeError(f"Expected bytes that capture() gave, or a list of them, but found {saved!r:.80}.")
    if len(listed) not in (1, count):
        raise ValueError(f"Expected one capture or {count}, one per task, but found {len(listed)}.")
    return dict(zip(tasks, cycle(listed), strict=False))


def autoreset_mode(autoreset: Any) -> AutoresetMode:
    if isinstance(autoreset, AutoresetMode):
        return autoreset
    return AutoresetMode.SAME_STEP if autoreset else AutoresetMode.DISABLED


def pickled_options(options: Any, count: int) -> list[bytes]:
    if options is None or isinstance(options, Mapping):
        return [pickling.dump_options(options)] * count
    if not isinstance(options, list | tuple):
        raise TypeError(f"options must be a dict, or a list with one per task, but is {options!r}.")
    if len(options) != count:
        raise ValueError(f"Expected one dict of options or {count}, one per task, but found {len(options)}.")
    return [pickled_options(each, 1)[0] for each in options]


def operation(kind: Any, name: str, payload: Any, lasting: bool = False) -> Operation:
    if not isinstance(name, str):
        raise TypeError(f"Expected the name of an attribute, but found {name!r}.")
    return Operation(kind, name, pickling.dump_argument(f"what was given for {name!r}", payload), lasting)
