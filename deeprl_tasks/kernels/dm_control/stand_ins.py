"""Quicker versions of what all tasks of the suite call: indexing by name, and ``rewards.tolerance``."""

import inspect
import pickle
from functools import cache, lru_cache
from itertools import product
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from dm_control.mujoco import index
from dm_control.utils import rewards

_MOST_KEYS = 64


class FieldIndexer(index.FieldIndexer):  # type: ignore[misc]
    """Remembers the indices that a key's names stand for."""

    def __init__(self, plain: Any) -> None:
        self._field_name, self._field, self._axes = plain._field_name, plain._field, plain._axes
        self._indices: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        tag: Any = key if type(key) is str else pickle.dumps(key)  # lists and slices cannot be hashed
        if (found := self._indices.get(tag)) is None:
            if len(self._indices) > _MOST_KEYS:
                self._indices.clear()
            # A copy, since the indices may be the caller's own list.
            found = self._indices[tag] = self._convert_key(key if tag is key else pickle.loads(tag))
        return self._field[found]


def remembering(named: Any) -> Any:
    """What ``physics.named`` is, with the indexers above."""
    fields = ({name: FieldIndexer(each) for name, each in part._asdict().items()} for part in named)
    return named._make(map(index.make_struct_indexer, fields))


@lru_cache(maxsize=16, typed=True)
def _scale(sigmoid: str, value_at_margin: float) -> float:
    """What stretches the sigmoid to that value. 0 for the rare sigmoids, and for values out of range."""
    if sigmoid == "gaussian" and 0 < value_at_margin < 1:
        return float(np.sqrt(-2 * np.log(value_at_margin)))
    if sigmoid in ("linear", "quadratic") and 0 <= value_at_margin < 1:
        return float(1 - value_at_margin if sigmoid == "linear" else np.sqrt(1 - value_at_margin))
    return 0.0


def tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: Any = 0.0, sigmoid: str = "gaussian", value_at_margin: Any = 0.1
) -> Any:
    """On Python's floats. Numpy squares one number with ``pow`` and an array with a product, and so do we."""
    low, high, width = float(bounds[0]), float(bounds[1]), float(margin)
    scale = _scale(sigmoid, value_at_margin)
    is_usual = scale and low <= high and width >= 0
    if is_usual and type(x) is np.float64 and sigmoid != "quadratic":
        if (is_within := low <= (x := float(x)) <= high) or not width:
            return float(is_within)
        far = (low - x if x < low else x - high) / width * scale
        if sigmoid == "linear":
            return 1 - far if far < 1 else 0.0
        return float(np.exp(-0.5 * np.float64(far) ** 2))
    is_vector = type(x) is np.ndarray and x.ndim == 1 and x.dtype == float
    if is_usual and is_vector and width and sigmoid != "linear":
        fars = [(low - y if y < low else 0.0 if y <= high else y - high) / width * scale for y in x.tolist()]
        if sigmoid == "quadratic":
            return np.array([1 - far * far if far < 1 else 0.0 for far in fars])
        return np.exp([-0.5 * (far * far) for far in fars])
    return rewards.tolerance(x, bounds, margin, sigmoid, value_at_margin)


@cache
def is_library_tolerance(function: Any) -> bool:
    """Whether it is dm_control's own, and agrees with ours. The trial's task has no arrays to show that."""
    numbers = np.random.default_rng(0).normal(size=32)
    cases = product((numbers, *numbers[:8]), [(-0.2, 0.3)], [1.5], ("gaussian", "linear", "quadratic"), [0.3])
    is_own = inspect.getfile(function) == rewards.__file__
    return is_own and all(np.array_equal(function(*case), tolerance(*case)) for case in cases)


def reward_methods(kind: type) -> dict[str, Any]:
    """The methods of a task's class that use the module ``rewards``."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return {name: method for name, method in methods if "rewards" in method.__code__.co_names}


@cache
def class_of_doubles(kind: type) -> type:
    """A subclass whose methods find our ``tolerance``. Their other globals stay their module's."""
    members = {}
    for name, own in reward_methods(kind).items():
        scope = type("Globals", (dict,), {"__missing__": own.__globals__.__getitem__})
        names = scope(
            float=float, rewards=SimpleNamespace(tolerance=tolerance), __builtins__=own.__builtins__
        )
        members[name] = FunctionType(own.__code__, names, name, own.__defaults__, own.__closure__)
    return type(kind.__name__, (kind,), members)
