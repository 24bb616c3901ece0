"""numpy's scalar arithmetic in any float precision, carried out in float64.

An env computes in the precision of the caller's action and of its own state. A ``Number`` carries that
precision, in bits, beside its value. Rounding a float64 sum or product once more gives exactly the
narrower one, since float64 has over twice as many digits.
"""

import math
from typing import TypeAlias

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.model import compilable

Number: TypeAlias = tuple[float, int]

# In numpy 2, a Python number takes the precision of the other operand. In numpy 1 it is a float64.
_PYTHON_BITS = 0 if (np.float32(1) * 1.0).dtype == np.float32 else 64


@compilable
def python(value: float) -> Number:
    return float(value), _PYTHON_BITS


@compilable
def rounded(value: float, bits: int) -> float:
    if bits == 32:
        return float(np.float32(value))
    if bits != 16 or not math.isfinite(value):
        return value
    if abs(value) >= 65520:
        return math.copysign(math.inf, value)
    spacing = math.ldexp(1.0, max(math.frexp(value)[1] - 11, -24))
    return float(np.rint(value / spacing)) * spacing


@compilable
def _alike(a: Number, b: Number) -> tuple[float, float, int]:
    bits = max(a[1], b[1])
    return rounded(a[0], bits), rounded(b[0], bits), bits


@compilable
def plus(a: Number, b: Number) -> Number:
    first, second, bits = _alike(a, b)
    return rounded(first + second, bits), bits


@compilable
def times(a: Number, b: Number) -> Number:
    first, second, bits = _alike(a, b)
    return rounded(first * second, bits), bits


@compilable
def excess(a: Number, b: float) -> float:
    """Positive, zero or negative, as ``a`` compares with the Python number ``b``."""
    first, second, _ = _alike(a, python(b))
    return first - second


@compilable
def squared(a: Number, two: float) -> Number:
    """``a ** 2``, which calls ``pow`` and now and then differs from ``a * a`` in the last bit.

    ``two`` must come from memory, or the compiler replaces the call with ``a * a``.
    """
    bits = max(a[1], _PYTHON_BITS)
    if bits in (16, 32):
        return rounded(float(math.pow(np.float32(a[0]), np.float32(two))), bits), bits
    return math.pow(a[0], two), bits


@compilable
def clipped(value: float, low: float, high: float) -> float:
    """As ``np.clip``: NaN passes."""
    value = low if value < low else value
    return high if value > high else value
