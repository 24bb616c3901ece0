"""The rows that a request changed, on their way from an actor's buffers to the caller's."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.data.buffers import Buffers

Index: TypeAlias = slice | list[int]


class Rows(NamedTuple):
    """Plain bytes, since numpy takes longer to pickle a small array than a cheap task takes to step."""

    tasks: Index
    #: After a step, the tasks that are done. None if only states changed.
    done: list[int] | None
    cells: list[bytes]

    @classmethod
    def of_states(cls, buffers: Buffers, tasks: Index) -> "Rows":
        return cls._read(buffers, tasks, None)

    @classmethod
    def of_step(cls, buffers: Buffers, tasks: Index) -> "Rows":
        positions = buffers.dones[tasks].nonzero()[0].tolist()
        if isinstance(tasks, slice):
            return cls._read(buffers, tasks, [tasks.start + position for position in positions])
        return cls._read(buffers, tasks, [tasks[position] for position in positions])

    @classmethod
    def _read(cls, buffers: Buffers, tasks: Index, done: list[int] | None) -> "Rows":
        return cls(tasks, done, [column[rows].tobytes() for column, rows in _parts(buffers, tasks, done)])

    def write(self, buffers: Buffers) -> None:
        for (column, rows), data in zip(_parts(buffers, self.tasks, self.done), self.cells, strict=True):
            if data:
                column[rows] = np.frombuffer(data, column.dtype).reshape(-1, *column.shape[1:])


def _parts(buffers: Buffers, tasks: Index, done: list[int] | None) -> list[tuple[NDArray[Any], Index]]:
    parts = [(column, tasks) for column in buffers.states]
    if done is not None:
        parts += [(buffers.rewards, tasks), (buffers.dones, tasks)]
    if done:
        parts += [(column, done) for column in (buffers.ends, *buffers.terminal_states)]
    return [part for part in parts if not part[0].dtype.hasobject]  # a reply's `cells` have the others
