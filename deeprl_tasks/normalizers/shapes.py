"""Normalisers that change a state's shape and keep its numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.normalizers.base import Normalizer, Stage, bounds_of, box
from deeprl_tasks.tasks.gym.spaces import Space


class _Reshaping(Normalizer):
    """The base of normalisers whose direct call reshapes one state, not a batch."""

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        low, high = map(self, bounds_of(space))
        result: Space = box(low, high, low.dtype)
        if isinstance(space, spaces.MultiDiscrete):
            result = spaces.MultiDiscrete(high - low + 1, low.dtype, start=low)
        shape = low.shape
        return lambda batch: batch.reshape((len(batch), *shape)), result


class Reshape(_Reshaping):
    """Gives each state this ``shape``, in which one size may be -1. A direct call takes one state."""

    def __init__(self, shape: int | Sequence[int]) -> None:
        sizes = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        self.shape = tuple(whole_number("Each size", size, minimum=-1) for size in sizes)

    def __call__(self, values: ArrayLike) -> Any:
        try:
            return np.reshape(values, self.shape)
        except ValueError:
            raise ValueError(
                f"A state of shape {np.shape(values)} does not fit the shape {self.shape}."
            ) from None


class ExpandDims(_Reshaping):
    """Gives each state an axis of size 1 at ``axis``. A direct call takes one state."""

    def __init__(self, axis: int = 0) -> None:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise TypeError(f"axis must be an integer, but is {axis!r}.")
        self.axis = int(axis)

    def __call__(self, values: ArrayLike) -> Any:
        return np.expand_dims(values, self.axis)
