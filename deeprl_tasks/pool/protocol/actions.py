"""Checks the caller's actions, before any task moves."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.layout import Layout, Leaf
from deeprl_tasks.tasks.gym.spaces import Space

#: One action per task: the rows of an array if the space is flat, else the items of a list.
Actions: TypeAlias = NDArray[Any] | list[Any]

_INT64 = np.dtype(np.int64)
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16))


class ActionChecker:
    """Turns a batch of actions into ``Actions`` that share no memory with it."""

    def __init__(self, space: Space | None) -> None:
        self.layout = Layout(spaces.Space() if space is None else space)
        # A task that declares no space may be written for torch's tensors.
        self._keeps_torch = space is None

    def __call__(self, actions: Any, count: int) -> Actions:
        layout, actions = self.layout, to_numpy(actions, self._keeps_torch)
        if not layout.nested:
            return self._column(layout.leaves[0], actions, count)
        if isinstance(actions, Mapping if isinstance(layout.space, spaces.Dict) else tuple):
            columns = layout.split(actions, "actions")
        else:
            rows = [layout.split(action, "each action") for action in _listed(actions, count)]
            columns = [[row[position] for row in rows] for position in range(len(layout.leaves))]
        checked = [
            self._column(leaf, column, count) for leaf, column in zip(layout.leaves, columns, strict=True)
        ]
        each = [one_per_task(column) for column in checked]
        return [layout.join([column[row] for column in each]) for row in range(count)]

    def _column(self, leaf: Leaf, actions: Any, count: int) -> Actions:
        if leaf.loose:
            return copy.deepcopy(_listed(actions, count))
        array = leaf.numbers(actions, "actions", count)
        if leaf.dtype.kind == "f":
            return array.copy() if array.dtype in _FLOATS else array.astype(leaf.dtype)
        space = leaf.space
        dtype = _INT64 if isinstance(space, spaces.Discrete) else leaf.dtype
        array = array.copy() if array.dtype == dtype else leaf.cast(array, "actions", dtype)
        if isinstance(space, spaces.Discrete):
            # As unsigned, a number below the range is above it too, so one pass finds both.
            start, choices = int(space.start), int(space.n)
            if count and (array - start if start else array).view(np.uint64).max() >= choices:
                _refuse_outside(leaf, array, start, choices)
        elif isinstance(space, spaces.MultiDiscrete):
            _refuse_outside(leaf, array, space.start, space.nvec)
        elif isinstance(space, spaces.MultiBinary):
            _refuse_outside(leaf, array, 0, 2)
        return array


def action_checker(space: Space | None) -> Callable[[Any, int], Actions]:
    """An ``ActionChecker``, behind a compiled check that passes the usual arrays by itself."""
    checker, module = ActionChecker(space), compiled.extension()
    if isinstance(space, spaces.Discrete):
        if not module:
            return partial(_copy_choices, checker, int(space.start), int(space.start) + int(space.n))
        return partial(module.copy_actions, checker, (), int(space.start), int(space.n))
    if module and isinstance(space, spaces.MultiDiscrete) and space.dtype == _INT64:
        starts, choices = np.unique(space.start), np.unique(space.nvec)
        if len(starts) == len(choices) == 1:  # as for several agents with one Discrete space
            return partial(module.copy_actions, checker, space.shape, starts.item(), choices.item())
    if module and checker.layout.flat and checker.layout.leaves[0].dtype.kind == "f":
        return partial(module.copy_actions, checker, checker.layout.leaves[0].shape, 0, 0)
    return checker


def _copy_choices(checker: ActionChecker, start: int, stop: int, actions: Any, count: int) -> Actions:
    """A few numbers are checked sooner in a list than in an array."""
    is_usual = type(actions) is np.ndarray and actions.dtype == _INT64 and actions.shape == (count,)
    if is_usual and 0 < count <= 64 and start <= min(listed := actions.tolist()) and max(listed) < stop:
        return actions.copy()  # type: ignore[no-any-return]
    return checker(actions, count)


def actions_as_given(space: Space | None, actions: Any, count: int) -> Actions:
    """In place of a check: a copy from which each task gets what iterating over ``actions`` gives."""
    shape = getattr(space, "shape", None)
    is_numbers = type(actions) is np.ndarray and actions.dtype.kind in "biuf"
    if is_numbers and shape is not None and actions.shape == (count, *shape):
        return actions.copy()  # type: ignore[no-any-return]
    listed = list(map(copy.deepcopy, actions))
    if len(listed) != count:
        raise ValueError(f"Expected {count} actions, one per env, but found {len(listed)}.")
    return listed


def one_per_task(actions: Actions, as_given: bool = False) -> list[Any]:
    """The action that each task gets. It may keep or change it without touching ``actions``."""
    if isinstance(actions, list):
        return copy.deepcopy(actions)
    if actions.ndim == 1 and actions.dtype.kind == "i" and not as_given:
        return actions.tolist()  # type: ignore[no-any-return]
    return list(actions.copy())


def take(actions: Actions, positions: slice | list[int]) -> Actions:
    if isinstance(actions, list) and isinstance(positions, list):
        return [actions[position] for position in positions]
    return actions[positions]  # type: ignore[index]


def _listed(actions: Any, count: int) -> list[Any]:
    if isinstance(actions, str | bytes | Mapping) or not hasattr(actions, "__len__"):
        raise TypeError(f"Expected a sequence of {count} actions, one per task, but found {actions!r}.")
    if len(actions) != count:
        raise ValueError(f"Expected {count} actions, one per task, but found {len(actions)}.")
    return list(actions)


def _refuse_outside(leaf: Leaf, array: NDArray[Any], start: Any, choices: Any) -> None:
    # The last choice fits the dtype. A difference from the first, or the one after the last, may not.
    last = start + (choices - 1)
    outside = (array < start) | (array > last)
    if outside.any():
        position = int(outside.nonzero()[0][0])
        raise ValueError(
            f"Expected actions{leaf.path} from {start} to {last}, for {leaf.space}, "
            f"but action {position} is {array[position]}."
        )
