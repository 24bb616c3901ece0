"""The arrays that workers write their results to and the caller reads, with one row per task."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.packed import COLUMN_PLAN, PackedColumn

#: A batch of states, as one array per leaf. A loose leaf's array holds a pickle per task.
Columns: TypeAlias = list[NDArray[Any]]
#: The shape of a row, and the dtype, of each array.
_Plan: TypeAlias = Sequence[tuple[tuple[int, ...], Any]]

NUMBER, VECTOR = 1, 2
MIXED_REWARDS = (
    "Expected all tasks of a pool to give one number as the reward, or all a vector of one length, but they "
    "differ. Scalarise all of them, or use one pool for each kind."
)

_ALIGNMENT = 64
_FIXED_ARRAYS = {
    "rewards": ((), np.float64),
    "ends": ((), np.uint8),
    "returns": ((), np.float64),
    "lengths": ((), np.int64),
    "final_returns": ((), np.float64),
    "final_lengths": ((), np.int64),
    "replayed": ((), np.bool_),
    "finished": ((), np.bool_),
    "earlier_steps": ((), np.int64),
    "reward_kinds": ((), np.uint8),
}
_PACKED_COLUMNS = ("infos", "reset_infos", "given_last_states")


class Rows(NamedTuple):
    """Some tasks' rows of the arrays that a worker does not share with its caller, on their way there."""

    tasks: list[int]
    #: After a step, the tasks that ended. None after any other request.
    ended: list[int] | None
    #: One entry per array. Numbers go as bytes, which pickle several times faster than a small array.
    cells: list[Any]
    #: After a step, the values of each packed column, by task.
    packed: list[dict[int, bytes]]


class Buffers:
    """The results of ``count`` tasks, in ``memory`` if it is given.

    ``Outputs`` in ``tasks/engine.py`` explains the arrays that have no comment here.
    """

    rewards: NDArray[np.float64]
    ends: NDArray[np.uint8]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    final_returns: NDArray[np.float64]
    final_lengths: NDArray[np.int64]
    #: Whether the task is saved by a replay of its current episode, so that the caller must keep its actions.
    replayed: NDArray[np.bool_]
    #: Whether the task's latest step ended its episode, and no reset has followed.
    finished: NDArray[np.bool_]
    #: The steps since the origin of its replay that `lengths` lacks: earlier episodes, and resets as steps.
    earlier_steps: NDArray[np.int64]
    #: The parts of each reward, if it has several.
    part_rewards: NDArray[np.float64]
    #: For a task that declares parts: NUMBER or VECTOR, as its latest reward was. 0 before its first step.
    reward_kinds: NDArray[np.uint8]
    infos: PackedColumn
    #: The info of the reset that this step made, if it made one.
    reset_infos: PackedColumn
    #: With `PoolHooks.as_given`: the env's own last state, unless `terminal_states` has just that.
    given_last_states: PackedColumn

    def __init__(self, layout: Layout, count: int, memory: Any = None) -> None:
        self.layout = layout
        self._hold(_arrays(_plan(layout), count, memory))

    @staticmethod
    def size(layout: Layout, count: int) -> int:
        return sum(_bytes_of(count, shape, dtype) for shape, dtype in _plan(layout))

    def view(self, tasks: range) -> "Buffers":
        """The rows of these tasks, in the same memory."""
        part = Buffers(self.layout, 0)
        part._hold([array[tasks.start : tasks.stop] for array in self._arrays])
        return part

    def release(self) -> None:
        """Drop the arrays, so that the memory can be unmapped even if something still holds ``self``."""
        self._hold(_arrays(_plan(self.layout), 0, None))

    def write(
        self, columns: Columns, row: int, state: Any, check_finite: bool = False, exact: bool = True
    ) -> None:
        """Put one task's state into ``columns``, or raise if it does not fit the space."""
        parts = self.layout.split(state, "the state", exact)
        for leaf, column, part in zip(self.layout.leaves, columns, parts, strict=True):
            if leaf.loose:
                column[row] = pickling.dump_data(part)
                continue
            array = leaf.fitted(part, "the state")
            if check_finite and not np.isfinite(array).all():
                raise ValueError(f"Expected the state{leaf.path} to be finite, but found {array}.")
            column[row] = array

    def shown_rewards(self) -> NDArray[np.float64]:
        """The rewards as the caller sees them: with their parts, if they have several."""
        if not self.layout.reward_parts:
            return self.rewards
        kinds = self.reward_kinds.tobytes()  # much quicker to search than an array
        if NUMBER in kinds and VECTOR in kinds:
            raise ValueError(MIXED_REWARDS)
        return self.rewards if NUMBER in kinds else self.part_rewards

    def clear_results(self, rows: Any) -> None:
        """Give these rows the results of a step in which nothing happened, but leave their states."""
        for array in (self.rewards, self.part_rewards, self.ends, self.final_returns, self.final_lengths):
            array[rows] = 0
        for column in self._packed:
            column.sizes[rows] = 0

    def copy_position(self, row: int, source: "Buffers", source_row: int) -> None:
        """Take over a task's state and its episode's counts, and leave the results of the last step."""
        for name in ("returns", "lengths", "replayed", "finished", "earlier_steps"):
            getattr(self, name)[row] = getattr(source, name)[source_row]
        self.write(self.states, row, state_of(source.layout, source.states, source_row))

    def get_rows(self, tasks: list[int], after_step: bool, shares_memory: bool) -> Rows:
        """What a request has written for these tasks, as far as the caller cannot see it."""
        ended = [tasks[row] for row in self.ends[tasks].nonzero()[0].tolist()] if after_step else None
        cells = [
            array[rows] if array.dtype.hasobject else b"" if shares_memory else array[rows].tobytes()
            for array, rows in self._written(tasks, ended)
        ]
        written = [] if ended is None else [tasks, ended, ended]
        packed = [
            each.unshared(rows, shares_memory) for each, rows in zip(self._packed, written, strict=False)
        ]
        return Rows(tasks, ended, cells, packed)

    def put_rows(self, sent: Rows) -> None:
        for (array, rows), cells in zip(self._written(sent.tasks, sent.ended), sent.cells, strict=True):
            if array.dtype.hasobject:
                array[rows] = cells
            elif cells:
                array[rows] = np.frombuffer(cells, array.dtype).reshape(-1, *array.shape[1:])
        for column, values in zip(self._packed, sent.packed, strict=False):
            for task, data in values.items():
                column.put(task, data)

    def _written(self, tasks: list[int], ended: list[int] | None) -> list[tuple[NDArray[Any], Any]]:
        consecutive = tasks and tasks == list(range(tasks[0], tasks[-1] + 1))
        rows = slice(tasks[0], tasks[-1] + 1) if consecutive else tasks
        arrays = [*self.states, self.lengths, self.replayed, self.earlier_steps]
        if self.layout.reward_parts:
            arrays += [self.part_rewards, self.reward_kinds]
        if ended is not None:
            arrays += [self.rewards, self.ends]
        return [(array, rows) for array in arrays] + [(array, ended) for array in self.end_arrays if ended]

    def _hold(self, arrays: Columns) -> None:
        self._arrays = arrays
        remaining = iter(arrays)
        for name in _FIXED_ARRAYS:
            setattr(self, name, next(remaining))
        self._packed = [PackedColumn(*islice(remaining, len(COLUMN_PLAN))) for _ in _PACKED_COLUMNS]
        self.infos, self.reset_infos, self.given_last_states = self._packed
        (self.part_rewards, *states), leaves = remaining, len(self.layout.leaves)
        self.states, self.terminal_states = states[:leaves], states[leaves:]
        #: What the caller gets of every step.
        self.step_arrays = (*self.states, self.rewards)
        #: What the caller gets of a task whose step ended.
        self.end_arrays: Columns = [self.ends, self.final_returns, self.final_lengths, *self.terminal_states]


class Slot(NamedTuple):
    """The place of one rollout's states, in memory that has room for those of ``total`` rollouts."""

    position: int
    total: int


def rollout_states(
    layout: Layout, steps: int, count: int, slot: Slot, memory_of: Callable[[int], Any]
) -> Columns:
    """Time-major arrays for the states of a rollout, laid over ``memory_of(size)``."""
    plan = [((steps, count, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
    memory = memory_of(sum(_bytes_of(slot.total, *entry) for entry in plan))
    return [array[slot.position] for array in _arrays(plan, slot.total, memory)]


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


def _plan(layout: Layout) -> _Plan:
    states = [(leaf.shape, leaf.dtype) for leaf in layout.leaves]
    fixed = [
        *_FIXED_ARRAYS.values(),
        *COLUMN_PLAN * len(_PACKED_COLUMNS),
        ((layout.reward_parts,), np.float64),
    ]
    return [*((shape, np.dtype(kind)) for shape, kind in fixed), *states, *states]


def _bytes_of(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    size = 0 if dtype.hasobject else count * math.prod(shape) * dtype.itemsize
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _arrays(plan: _Plan, count: int, memory: Any) -> Columns:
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
