"""A normaliser that learns the mean and variance of what passes through it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.normalizers.base import (
    GLOBAL_PATH,
    Array,
    Normalizer,
    Stage,
    as_numbers,
    bounds_of,
    box,
    checked_clip,
    float_type,
)
from deeprl_tasks.tasks.gym.spaces import Space
from deeprl_tasks.tasks.state import upgrade

_EPSILON = 1e-6
_KEYS = ("count", "mean", "variance")


class Moments(NamedTuple):
    """The count, mean and variance of the values so far."""

    samples: float
    mean: Array
    variance: Array

    @classmethod
    def unseen(cls, shape: tuple[int, ...], weight: float = 0) -> "Moments":
        """A mean of 0 and a variance of 1, which count as much as ``weight`` values."""
        return cls(weight, np.zeros(shape), np.ones(shape))

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Moments":
        count = float(state["count"])
        mean, variance = np.array(state["mean"], float), np.array(state["variance"], float)
        return cls(int(count) if count.is_integer() else count, mean, variance)

    def as_dict(self) -> dict[str, Any]:
        return {"count": self.samples, "mean": self.mean.tolist(), "variance": self.variance.tolist()}

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays, the numbers count among a policy's weights, and its code need not be sent again.
        return Moments.from_dict, (dict(zip(_KEYS, map(np.asarray, self), strict=True)),)

    def including(self, batch: Array) -> "Moments":
        if not np.isfinite(batch).all():  # one such row would spoil the statistics for good
            batch = batch[np.isfinite(batch).reshape(len(batch), -1).all(axis=1)]
        if not len(batch):
            return self
        total = self.samples + len(batch)
        old, new = self.samples / total, len(batch) / total
        mean = batch.sum(axis=0, dtype=np.float64) / len(batch)
        variance = np.square(batch - mean, dtype=np.float64).sum(axis=0) / len(batch)
        shift = mean - self.mean
        return Moments(
            total, self.mean + new * shift, old * self.variance + new * variance + old * new * shift**2
        )


class RunningStatsNormalizer(Normalizer):
    """Gives ``(x - mean) / sqrt(variance + 1e-6)`` over all values so far, these included, within ``clip``.

    ``shape`` is that of one value. It comes from the space under ``normalize``; else the first call's
    first axis is taken as the batch. Each part of a Dict or Tuple state has statistics of its own.
    """

    def __init__(
        self, read_only: bool = False, *, shape: Sequence[int] | None = None, clip: float | None = None
    ) -> None:
        if not isinstance(read_only, bool | np.bool_):
            raise TypeError(f"read_only must be a bool, but is {read_only!r}. Pass a shape as shape=.")
        self.read_only = bool(read_only)
        self.clip = checked_clip(clip)
        self._moments: dict[str, Moments] = {}
        if shape is not None:
            self._expect("", tuple(whole_number("Each size", size) for size in np.atleast_1d(shape)))

    def __call__(self, values: ArrayLike) -> Any:
        array = as_numbers(values)
        if "" not in self._moments:
            if self._moments:
                raise ValueError(
                    f"This has statistics for the parts {list(self._moments)}, not for one array."
                )
            self._expect("", array.shape[1:])
        shape = self._moments[""].mean.shape
        if array.shape[max(array.ndim - len(shape), 0) :] != shape:
            raise ValueError(
                f"Expected values of shape {shape}, or a batch of them, but found {array.shape}."
            )
        return self._normalize("", array.reshape(-1, *shape)).reshape(array.shape)[()]

    def state_dict(self) -> dict[str, Any]:
        """For each part ("" for a plain array), the ``count``, ``mean`` and ``variance``."""
        return {path: moments.as_dict() for path, moments in self._moments.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            loaded = {path: Moments.from_dict(part) for path, part in state.items()}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"Expected what RunningStatsNormalizer.state_dict() returned, but found {repr(state)[:80]}."
            ) from error
        if self._moments:
            loaded = upgrade.without_masks(loaded, self._moments)
        # Those of the global states may begin only with the first reset, and so be missing on either side.
        of_globals = {path: part for path, part in self._moments.items() if path.startswith(GLOBAL_PATH)}
        loaded = loaded and of_globals | loaded
        expected, found = (
            {
                path: part.mean.shape
                for path, part in each.items()
                if path in of_globals or not path.startswith(GLOBAL_PATH)
            }
            for each in (self._moments, loaded)
        )
        if expected and found and expected != found:
            raise ValueError(f"Expected statistics of these parts and shapes: {expected}, but found {found}.")
        self._moments = loaded or {path: Moments.unseen(shape) for path, shape in expected.items()}

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        low, _ = bounds_of(space)
        self._expect(path, low.shape)
        limit = np.full(low.shape, self.clip or np.inf)
        return partial(self._normalize, path), box(-limit, limit, float_type(low.dtype))

    def _expect(self, path: str, shape: tuple[int, ...]) -> None:
        known = self._moments.setdefault(path, Moments.unseen(shape)).mean.shape
        if known != shape:
            raise ValueError(
                f"This RunningStatsNormalizer is for values of shape {known}, but these have shape {shape}. "
                "Give them a normaliser of their own."
            )

    def _normalize(self, path: str, batch: Array) -> Array:
        if not self.read_only:
            self._moments[path] = self._moments[path].including(batch)
        _, mean, variance = self._moments[path]
        result: Array = (batch - mean) / np.sqrt(variance + _EPSILON)
        if self.clip is not None:
            result = result.clip(-self.clip, self.clip)
        return result.astype(float_type(batch.dtype), copy=False)
