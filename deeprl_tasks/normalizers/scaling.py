"""Normalisers that treat every number alike."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeprl_tasks.normalizers.base import Normalizer, Stage, as_numbers, bounds_of, box, float_type
from deeprl_tasks.tasks.gym.spaces import Space


class RescaleNormalizer(Normalizer):
    """Multiplies by ``coef``."""

    def __init__(self, coef: float = 1.0) -> None:
        if not isinstance(coef, Real):
            raise TypeError(f"coef must be a number, but is {coef!r}.")
        if not math.isfinite(coef) or coef == 0:
            raise ValueError(f"coef must be finite and not 0, but is {coef}.")
        self.coef: float = float(coef)

    def __call__(self, values: ArrayLike) -> Any:
        array = as_numbers(values)
        return np.multiply(array, self.coef, dtype=float_type(array.dtype))

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        with np.errstate(over="ignore"):  # some envs write "unbounded" as the largest float
            ends = [self(bound) for bound in bounds_of(space)]
        return self, box(np.minimum(*ends), np.maximum(*ends), ends[0].dtype)


class ImageNormalizer(RescaleNormalizer):
    """Turns pixels from 0 to 255 into floats from 0 to 1."""

    def __init__(self) -> None:
        super().__init__(1 / 255)


class SignNormalizer(Normalizer):
    """Gives -1, 0 or 1."""

    def __call__(self, values: ArrayLike) -> Any:
        array = as_numbers(values)
        return np.sign(array, dtype=float_type(array.dtype))

    def _bind(self, space: Space, path: str) -> tuple[Stage, Space]:
        low, high = map(self, bounds_of(space))
        return self, box(low, high, low.dtype)
