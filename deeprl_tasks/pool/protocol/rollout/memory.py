"""An actor's memory. The actor nests it as it likes, and the pool keeps it as a flat list of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

#: The arrays of a memory, in the order of the actor's first memory.
Leaves: TypeAlias = Sequence[NDArray[Any]]


class FirstMemory:
    """What an actor's ``start`` returned. It also sets the form of every later memory."""

    def __init__(self, memory: Any) -> None:
        self._nested = map_memory(_numbers, memory)
        self.leaves = leaves_of(self._nested)

    def for_tasks(self, count: int) -> Leaves:
        return [np.repeat(leaf[None], count, 0) for leaf in self.leaves]

    def fits(self, leaves: Leaves, rows: tuple[int, ...] = ()) -> bool:
        """Whether ``leaves`` are of this form, after the axes ``rows``."""
        found = [(leaf.shape, leaf.dtype) for leaf in leaves]
        return found == [((*rows, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def nest(self, leaves: Leaves) -> Any:
        remaining = iter(leaves)
        return map_memory(lambda _: next(remaining), self._nested)

    def split(self, memory: Any, count: int) -> Leaves:
        """Copies of the arrays in the ``memory`` of ``count`` tasks, which an actor has returned."""
        leaves: list[NDArray[Any]] = []
        _split(self._nested, memory, count, "memory", leaves)
        return leaves


def map_memory(convert: Callable[[Any], Any], memory: Any, plain: bool = False) -> Any:
    """``memory`` with each array converted. With ``plain``, named tuples become ordinary ones."""
    if isinstance(memory, np.ndarray):
        return convert(memory)
    if isinstance(memory, Mapping):
        return {key: map_memory(convert, part, plain) for key, part in memory.items()}
    if not isinstance(memory, tuple | list):
        return None if memory is None else convert(memory)
    parts = [map_memory(convert, part, plain) for part in memory]
    if hasattr(memory, "_fields") and not plain:
        return type(memory)(*parts)
    return parts if isinstance(memory, list) else tuple(parts)


def leaves_of(memory: Any) -> Leaves:
    leaves: list[NDArray[Any]] = []
    map_memory(leaves.append, memory)
    return leaves


def _numbers(value: Any) -> NDArray[Any]:
    array = np.array(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            "Expected the actor's start() to return arrays of numbers, alone or in dicts, tuples and lists, "
            f"but found {value!r:.80}."
        )
    return array


def _split(first: Any, memory: Any, count: int, path: str, leaves: list[NDArray[Any]]) -> None:
    if isinstance(first, np.ndarray):
        array, shape = np.asarray(memory), (count, *first.shape)
        if array.shape != shape or not np.can_cast(array.dtype, first.dtype, "same_kind"):
            found = "None" if memory is None else f"{array.dtype} of shape {array.shape}"
            raise _unlike_start(path, f"{first.dtype} of shape {shape}", found)
        leaves.append(array.astype(first.dtype))
    elif isinstance(first, dict):
        if not isinstance(memory, Mapping) or memory.keys() != first.keys():
            found = f"the keys {list(memory)}" if isinstance(memory, Mapping) else _kind(memory)
            raise _unlike_start(path, f"a dict with the keys {list(first)}", found)
        for key, part in first.items():
            _split(part, memory[key], count, f"{path}[{key!r}]", leaves)
    elif first is not None:
        if not isinstance(memory, tuple | list) or len(memory) != len(first):
            raise _unlike_start(path, _kind(first), _kind(memory))
        for position, part in enumerate(first):
            _split(part, memory[position], count, f"{path}[{position}]", leaves)
    elif memory is not None:
        raise _unlike_start(path, "None", _kind(memory))


def _kind(value: Any) -> str:
    name = "None" if value is None else f"a {type(value).__name__}"
    return f"{name} of {len(value)}" if isinstance(value, tuple | list) else name


def _unlike_start(path: str, expected: str, found: str) -> ValueError:
    return ValueError(
        f"Expected the {path} from act() to be {expected}, but found {found}. "
        "It must be like what start() returns, with a row per task."
    )
