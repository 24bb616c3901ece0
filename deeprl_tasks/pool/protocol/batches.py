"""Batches of states, laid out as a pool returns them, whatever the space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeprl_tasks.pool.protocol.layout import Layout


def stacked(layout: Layout, states: Sequence[Any]) -> Any:
    """The batch of ``states``, in the space's dtypes."""
    rows = [layout.split(state, "the state") for state in states]
    columns = list(zip(*rows, strict=True)) or [()] * len(layout.leaves)
    return layout.join(
        [
            column
            if leaf.loose
            else np.array(column, leaf.dtype)
            if column
            else np.zeros((0, *leaf.shape), leaf.dtype)
            for leaf, column in zip(layout.leaves, columns, strict=True)
        ]
    )


def with_rows(layout: Layout, batch: Any, rows: list[int], states: Any) -> Any:
    """A copy of ``batch`` that has the batch ``states`` in these ``rows``."""
    columns = zip(layout.split(batch, "the states"), layout.split(states, "the states"), strict=True)
    return layout.join([_replaced(column, rows, new) for column, new in columns])


def _replaced(column: Any, rows: list[int], new: Any) -> Any:
    if isinstance(column, tuple):
        by_row = dict(zip(rows, new, strict=True))
        return tuple(by_row.get(row, old) for row, old in enumerate(column))
    column = column.copy()
    column[rows] = new
    return column
