"""Normalisers that place each number between its bounds."""

from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from deeprl_tasks.common.notices import notice
from deeprl_tasks.normalizers.base import Array, Normalizer, Stage, as_numbers, bounds_of, box, float_type
from deeprl_tasks.tasks.gym.spaces import Space

#: A number, an array of them, or a list in which None stands for the space's own bound.
Bound: TypeAlias = Any

# Many spaces write "unbounded" as the largest int64 or float32.
_UNBOUNDED = 2.0**63


class _Range:
    """Bounds, with what is needed to place a number between them."""

    def __init__(self, low: Array, high: Array) -> None:
        low, high = np.broadcast_arrays(low, high)
        if (low > high).any():
            raise ValueError(f"Expected low to be at most high, but found low={low} and high={high}.")
        self.low = np.where(low <= -_UNBOUNDED, -np.inf, low)
        self.high = np.where(high >= _UNBOUNDED, np.inf, high)
        self.finite = np.isfinite(self.low) & np.isfinite(self.high)
        self.all_finite = bool(self.finite.all())
        self.start = np.where(self.finite, self.low, 0.0)
        width = np.where(self.finite, self.high, 1.0) - self.start
        self.width = np.where(width > 0, width, 1.0)

    def offsets(self, values: Array) -> Array:
        """How far each number, once clipped, is above its low bound; the number itself if it is unbounded."""
        _check_fit("bounds", self.low, values.shape)
        return np.minimum(np.maximum(values, self.low), self.high) - self.start


class _Bounded(Normalizer):
    """The base of normalisers that need bounds. Those that are not given come from the space."""

    def __init__(self, low: Bound = None, high: Bound = None) -> None:
        if isinstance(low, spaces.Space) and high is None:
            low, high = bounds_of(low)
        # None becomes NaN, which marks what is left to the space.
        self._given = [np.array(bound, np.float64) for bound in (low, high)]
        self._range = _Range(*self._given)
        self._complete = not any(np.isnan(bound).any() for bound in self._given)

    def _own_range(self) -> _Range:
        if not self._complete:
            raise ValueError(
                f"{type(self).__name__} needs low and high, or a space, unless it is passed to normalize()."
            )
        return self._range

    def _range_in(self, space: Space, path: str, treatment: str) -> _Range:
        bounds = []
        for given, own in zip(self._given, bounds_of(space), strict=True):
            _check_fit("bounds", given, own.shape)
            bounds.append(np.where(np.isnan(given), own, given))
        found = _Range(*bounds)
        if not found.all_finite:
            notice(
                f"{type(self).__name__} has no finite bounds for {np.count_nonzero(~found.finite)} of the "
                f"{found.finite.size} numbers in {space}{path and f' at {path}'}, so it {treatment}. "
                "Give it low and high."
            )
        return found


class MinMaxNormalizer(_Bounded):
    """Gives ``(x - low) / (high - low)``. Bounds that are None come from the space.

    Numbers are clipped to their bounds. Equal bounds give 0. A number with an infinite bound is not scaled.
    """

    def __call__(self, values: ArrayLike) -> Any:
        return _scale(self._own_range(), as_numbers(values))

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        found = self._range_in(space, path, "leaves them unscaled")
        low, high = np.where(found.finite, 0.0, found.low), np.where(found.finite, 1.0, found.high)
        return partial(_scale, found), box(low, high, float_type(space.dtype))


class EqualWidthBinner(_Bounded):
    """Gives each number's bin, from 0 to ``bins - 1``. ``bins`` is one count, or one for each number.

    Bounds that are None come from the space. Numbers beyond them get the outer bins, and equal bounds give 0.
    An infinite range is first squeezed into a finite one by ``x / (1 + |x|)``.
    """

    def __init__(self, bins: ArrayLike, low: Bound = None, high: Bound = None) -> None:
        super().__init__(low, high)
        counts = np.asarray(bins)
        if counts.dtype.kind not in "iu":
            raise TypeError(f"bins must be an integer, or one for each number in a state, but is {bins!r}.")
        if (counts < 1).any():
            raise ValueError(f"bins must be at least 1, but is {bins!r}.")
        self.bins = counts.astype(np.int64)

    def __call__(self, values: ArrayLike) -> Any:
        return self._bin(self._own_range(), as_numbers(values))

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        found = self._range_in(space, path, "gives them bins that widen outwards")
        _check_fit("bins", self.bins, found.low.shape)
        counts = np.broadcast_to(self.bins, found.low.shape)
        return partial(self._bin, found), (
            spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))
        )

    def _bin(self, bounds: _Range, values: Array) -> Array:
        if np.isnan(values).any():
            raise ValueError(f"NaN belongs in no bin, but the values are {values}.")
        _check_fit("bins", self.bins, values.shape)
        offsets = bounds.offsets(values)
        # Multiplied first, so that whole numbers on an edge are not rounded into the bin below.
        with np.errstate(over="ignore"):
            places = offsets * self.bins / bounds.width
        if not bounds.all_finite:
            places = np.where(bounds.finite, places, _squeezed(bounds, offsets) * self.bins)
        return np.minimum(places.astype(np.int64), self.bins - 1)


def _scale(bounds: _Range, values: Array) -> Array:
    return (bounds.offsets(values) / bounds.width).astype(float_type(values.dtype))


def _squeezed(bounds: _Range, values: Array) -> Array:
    """From 0 to 1, by the distance from the one finite bound, or else from 0."""
    has_low, has_high = np.isfinite(bounds.low), np.isfinite(bounds.high)
    distance = values - np.where(has_low, bounds.low, np.where(has_high, bounds.high, 0.0))
    squeezed = np.sign(distance) * (1 - 1 / (1 + np.abs(distance)))
    share: Array = np.where(has_low, squeezed, np.where(has_high, 1 + squeezed, (1 + squeezed) / 2))
    return share


def _check_fit(name: str, given: Array, shape: tuple[int, ...]) -> None:
    if given.shape != shape[len(shape) - given.ndim :] and (
        given.ndim > len(shape)
        or any(size not in (1, other) for size, other in zip(given.shape[::-1], shape[::-1], strict=False))
    ):
        raise ValueError(
            f"The {name} have the shape {given.shape}, which does not fit values of shape {shape}."
        )
