"""The arguments of a Gymnasium vector env's ``reset``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number


def seeds_from(seed: Any, count: int) -> Sequence[int | None]:
    """An int gives task ``i`` the seed ``seed + i``."""
    if seed is None:
        return [None] * count
    if not isinstance(seed, Sequence | np.ndarray):
        first = whole_number("seed", seed)
        return range(first, first + count)
    if len(seed) != count:
        raise ValueError(f"Expected an int or {count} seeds, one per task, but found {len(seed)}.")
    return list(seed)


def masked_rows(mask: Any, count: int) -> list[int]:
    if not (isinstance(mask, np.ndarray) and mask.dtype == bool):
        raise TypeError(f"reset_mask must be a numpy array of bools, but is {mask!r}.")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"reset_mask must have {count} bools, one or more of them True, but is {mask}.")
    rows: list[int] = mask.nonzero()[0].tolist()
    return rows
