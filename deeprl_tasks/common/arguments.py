"""Checks of plain arguments, with errors that give the expected and the found."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """``value`` as a Python int. Numpy's integers pass; bools and floats do not."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def seconds(name: str, value: Any) -> float | None:
    """A positive time limit, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds or None, but is {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds, but is {value}. Pass None for no limit.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
