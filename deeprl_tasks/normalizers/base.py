"""The class that every normaliser derives from, and what they all need to know of spaces."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.tasks.gym.spaces import Space, array_bounds

Array: TypeAlias = NDArray[Any]
#: Maps a batch of one space's values to a batch of another's.
Stage: TypeAlias = Callable[[Array], Array]
#: How the path of a part of the global states begins.
GLOBAL_PATH = "global"


class Normalizer:
    """The base of all normalisers. A subclass defines ``__call__``, and must not learn if ``read_only``."""

    read_only = False

    def __call__(self, values: ArrayLike) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def set_read_only(self) -> None:
        """Stop learning from the values that pass through."""
        self.read_only = True

    def unset_read_only(self) -> None:
        """Learn from them again."""
        self.read_only = False

    def state_dict(self) -> dict[str, Any]:
        """What has been learnt, as plain data that ``torch.load`` accepts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to where ``state_dict`` was called."""
        if state:
            raise ValueError(
                f"{type(self).__name__} learns nothing, but was given a state. Is it another normaliser's?"
            )

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        """The function for batches of ``space``, and the space of its results. ``path`` names the part.

        Called while read-only. One normaliser may be bound to many spaces.
        """
        low, high = bounds_of(space)
        return self, space_like(np.asarray(self(np.clip(np.zeros_like(low), low, high)[None]))[0])


def bounds_of(space: Space) -> tuple[Array, Array]:
    """The least and the greatest value in ``space``, in its shape and dtype."""
    if (bounds := array_bounds(space)) is None:
        raise TypeError(f"Only arrays of numbers can be normalised, but the space is {space}.")
    return bounds


def box(low: ArrayLike, high: ArrayLike, dtype: Any) -> spaces.Box:
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), np.shape(low), dtype)


def as_numbers(values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Expected numbers to normalise, but found {values!r}. For dicts, use normalize().")
    return array


def checked_clip(clip: float | None) -> float | None:
    if clip is not None and not (isinstance(clip, Real) and float(clip) > 0):
        raise ValueError(f"clip must be a positive number or None, but is {clip!r}.")
    return None if clip is None else float(clip)


def float_type(dtype: Any) -> np.dtype[Any]:
    """float32 if that holds every value of ``dtype``, else float64."""
    return np.promote_types(dtype, np.float32)
