"""Checks the caller's actions, before any task moves."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.pool.data.layout import Layout, Leaf
from deeprl_tasks.tasks.gym.spaces import Space

#: One action per task: the rows of an array if the space is flat, else the items of a list.
Actions: TypeAlias = NDArray[Any] | list[Any]

_INT64 = np.dtype(np.int64)
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16))
# Up to these, a set checks actions faster than numpy does.
_FEW_TASKS = 128
_FEW_CHOICES = 1024


class ActionChecker:
    """Turns a batch of actions into ``Actions`` that share no memory with it."""

    def __init__(self, space: Space | None) -> None:
        self.layout = Layout(spaces.Space() if space is None else space)
        self._shape = self.layout.leaves[0].shape if self.layout.flat else None
        self._floats = self.layout.flat and self.layout.leaves[0].dtype.kind == "f"
        self._choices: frozenset[int] = frozenset()
        if isinstance(space, spaces.Discrete) and space.n <= _FEW_CHOICES:
            self._choices = frozenset(range(int(space.start), int(space.start) + int(space.n)))

    def __call__(self, actions: Any, count: int) -> Actions:
        # The usual cases first, with as few calls into numpy as can be.
        if type(actions) is np.ndarray:
            dtype = actions.dtype
            if dtype is _INT64 or dtype == _INT64:
                few = self._choices and count <= _FEW_TASKS and actions.shape == (count,)
                if few and self._choices.issuperset(actions.tolist()):
                    return actions.copy()
            elif self._floats and dtype in _FLOATS and actions.shape == (count, *self._shape):  # type: ignore[misc]
                return actions.copy()
        layout = self.layout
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
            if count and (array - space.start if space.start else array).view(np.uint64).max() >= int(
                space.n
            ):
                _refuse_outside(leaf, array, space.start, space.n)
        elif isinstance(space, spaces.MultiDiscrete):
            _refuse_outside(leaf, array, space.start, space.nvec)
        elif isinstance(space, spaces.MultiBinary):
            _refuse_outside(leaf, array, 0, 2)
        return array


def one_per_task(actions: Actions) -> list[Any]:
    """The action that each task gets. It may keep or change it without touching ``actions``."""
    if isinstance(actions, list):
        return copy.deepcopy(actions)
    if actions.ndim == 1 and actions.dtype.kind == "i":
        return actions.tolist()  # type: ignore[no-any-return]
    return list(actions.copy())


def take(actions: Actions, positions: list[int]) -> Actions:
    return [actions[position] for position in positions] if isinstance(actions, list) else actions[positions]


def _listed(actions: Any, count: int) -> list[Any]:
    if isinstance(actions, str | bytes | Mapping) or not hasattr(actions, "__len__"):
        raise TypeError(f"Expected a sequence of {count} actions, one per task, but found {actions!r}.")
    if len(actions) != count:
        raise ValueError(f"Expected {count} actions, one per task, but found {len(actions)}.")
    return list(actions)


def _refuse_outside(leaf: Leaf, array: NDArray[Any], start: Any, choices: Any) -> None:
    outside = (array < start) | (array - start >= choices)
    if outside.any():
        position = int(outside.nonzero()[0][0])
        raise ValueError(
            f"Expected actions{leaf.path} from {start} to {start + choices - 1}, for {leaf.space}, "
            f"but action {position} is {array[position]}."
        )
