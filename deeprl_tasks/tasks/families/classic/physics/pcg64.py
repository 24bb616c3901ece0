"""numpy's default generator, PCG64, in a form that compiled code can draw from."""

from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.model import compilable

#: The 128-bit state and increment, each in two halves.
FIELDS = [(name, np.uint64) for name in ("state_high", "state_low", "increment_high", "increment_low")]

# Typed, because numba mixes unsigned and plain integers as floats.
_MULTIPLIER_HIGH, _MULTIPLIER_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
_11, _32, _58, _63, _64, _LOW_32 = map(np.uint64, (11, 32, 58, 63, 64, 2**32 - 1))


def read(generator: Any) -> tuple[int, ...]:
    if type(generator) is not np.random.Generator or type(generator.bit_generator) is not np.random.PCG64:
        raise TypeError(f"Expected numpy's default generator, but found {generator!r}.")
    words = generator.bit_generator.state["state"]
    return (*divmod(words["state"], 2**64), *divmod(words["inc"], 2**64))


def write(stream: Any, generator: Any) -> None:
    state = generator.bit_generator.state
    state["state"]["state"] = int(stream["state_high"]) << 64 | int(stream["state_low"])
    generator.bit_generator.state = state


@compilable
def uniform(stream: Any, low: float, high: float) -> float:
    """What ``Generator.uniform(low, high)`` would draw."""
    upper = (
        _upper_product(stream.state_low, _MULTIPLIER_LOW)
        + stream.state_low * _MULTIPLIER_HIGH
        + stream.state_high * _MULTIPLIER_LOW
    )
    lower = stream.state_low * _MULTIPLIER_LOW + stream.increment_low
    upper += stream.increment_high + np.uint64(lower < stream.increment_low)
    stream.state_high, stream.state_low = upper, lower

    folded, turn = upper ^ lower, upper >> _58
    word = (folded >> turn) | (folded << ((_64 - turn) & _63))
    return low + (high - low) * (float(word >> _11) * 2.0**-53)


@compilable
def _upper_product(a: Any, b: Any) -> Any:
    """The upper 64 bits of ``a * b``."""
    a_high, a_low, b_high, b_low = a >> _32, a & _LOW_32, b >> _32, b & _LOW_32
    middle = a_high * b_low + ((a_low * b_low) >> _32)
    carry = (a_low * b_high + (middle & _LOW_32)) >> _32
    return a_high * b_high + (middle >> _32) + carry
