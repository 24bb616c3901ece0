"""The arrays that workers write their results to and the parent reads, one row per task."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.layout import Layout

#: A batch of states, as one array per leaf. A loose leaf's array holds a pickle per task.
Columns: TypeAlias = list[NDArray[Any]]
#: The shape of a row, and the dtype, of each array.
Plan: TypeAlias = Sequence[tuple[tuple[int, ...], np.dtype[Any]]]

_ALIGNMENT = 64
_FLOAT = np.dtype(np.float64)


def _plan(layout: Layout) -> Plan:
    states = [(leaf.shape, leaf.dtype) for leaf in layout.leaves]
    return [((), _FLOAT), ((), np.dtype(bool)), ((3,), _FLOAT), *states, *states]


def _bytes_of(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    size = 0 if dtype.hasobject else count * math.prod(shape) * dtype.itemsize
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _arrays(plan: Plan, count: int, memory: Any) -> Columns:
    arrays: Columns = []
    offset = 0
    for shape, dtype in plan:
        if memory is None or dtype.hasobject:
            arrays.append(np.zeros((count, *shape), dtype))
        else:
            # Unlike np.ndarray(buffer=...), frombuffer keeps the memory from being unmapped under it.
            size = count * math.prod(shape)
            arrays.append(np.frombuffer(memory, dtype, size, offset).reshape(count, *shape))
        offset += _bytes_of(count, shape, dtype)
    return arrays


def history(layout: Layout, steps: int, count: int, memory_of: Callable[[int], Any]) -> Columns:
    """Time-major arrays for the states of a rollout, laid over ``memory_of(size)``."""
    plan = [((count, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
    return _arrays(plan, steps, memory_of(sum(_bytes_of(steps, *entry) for entry in plan)))


class Buffers:
    """Arrays for ``count`` tasks, laid over ``memory`` if it is given. See ``tasks.kernel.Outputs``."""

    def __init__(self, layout: Layout, count: int, memory: Any = None) -> None:
        self.layout = layout
        self.rewards, self.dones, self.ends, *states = _arrays(_plan(layout), count, memory)
        self.states = states[: len(layout.leaves)]
        self.terminal_states = states[len(layout.leaves) :]
        self._loose = [array for array in states if array.dtype.hasobject]

    @staticmethod
    def size(layout: Layout, count: int) -> int:
        return sum(_bytes_of(count, shape, dtype) for shape, dtype in _plan(layout))

    def write(self, columns: Columns, task: int, state: Any, check_finite: bool = False) -> None:
        """Put one task's state into ``columns``, or raise if it does not fit the space."""
        parts = self.layout.split(state, "the state")
        for leaf, column, part in zip(self.layout.leaves, columns, parts, strict=True):
            if leaf.loose:
                column[task] = pickling.dump_data(part)
                continue
            array = leaf.numbers(part, "the state")
            if array.dtype != leaf.dtype and not np.can_cast(array.dtype, leaf.dtype):
                array = leaf.cast(array, "the state")
            if check_finite and not np.isfinite(array).all():
                raise ValueError(f"Expected the state{leaf.path} to be finite, but found {array}.")
            column[task] = array

    def loose_cells(self, tasks: Iterable[int]) -> Any:
        """What of these tasks' rows is not in shared memory, and so must go through the pipe."""
        if not self._loose:
            return None
        rows = list(tasks)
        return rows, [column[rows] for column in self._loose]

    def put_loose_cells(self, cells: Any) -> None:
        rows, parts = cells
        for column, part in zip(self._loose, parts, strict=True):
            column[rows] = part

    def release(self) -> None:
        """Drop the arrays, so that the memory can be unmapped even if something still holds ``self``."""
        self.rewards, self.dones, self.ends = np.zeros(0), np.zeros(0, bool), np.zeros((0, 3))
        self.states, self.terminal_states, self._loose = [], [], []


def batch_of(layout: Layout, columns: Sequence[NDArray[Any]]) -> Any:
    """The states in ``columns`` as the caller sees them. Arrays are not copied."""
    return layout.join([_unpickled(column) if column.dtype.hasobject else column for column in columns])


def state_of(layout: Layout, columns: Sequence[NDArray[Any]], row: int) -> Any:
    """A copy of one task's state."""
    return layout.join(
        [pickling.load(column[row]) if column.dtype.hasobject else column[row].copy() for column in columns]
    )


def _unpickled(column: NDArray[Any]) -> tuple[Any, ...]:
    return tuple(pickling.load(cell) if column.ndim == 1 else _unpickled(cell) for cell in column)
