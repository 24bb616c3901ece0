"""What the physics of one env consists of, and helpers for reading an env."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

#: The functions that compiled code may call.
COMPILABLE: list[Callable[..., Any]] = []


@dataclass(frozen=True, eq=False)
class Physics:
    """One env's equations, and how to move its state between the env and a kernel.

    A ``body`` is one task's record of ``fields``. A ``stream`` is its generator, for ``pcg64.uniform``.
    """

    #: The env's class, as ``module.name``.
    env_class: str
    fields: np.dtype[Any]
    #: ``read(env, options)`` gives the fields' values. It raises if the kernel cannot play the env exactly.
    read: Callable[[Any, Any], tuple[Any, ...]]
    #: ``write(body, env)`` puts into the env all that steps and resets change.
    write: Callable[[Any, Any], None]
    #: Compiled. ``advance(body, stream, action, action_bits)`` gives ``(reward, terminated)``.
    advance: Callable[..., tuple[float, bool]]
    #: Compiled. ``restart(body, stream)`` starts an episode.
    restart: Callable[[Any, Any], None]
    #: Compiled. ``observe(body)`` gives the state that the agent sees.
    observe: Callable[[Any], tuple[float, ...]]
    #: Reset options for the self-check. With them, short episodes reach the walls, goals and speed limits.
    trial_options: Mapping[str, float]
    #: ``observe_first(bodies)`` gives episodes' first states, where only numpy can compute them exactly.
    observe_first: Callable[[Any], Any] | None = None


def compilable(function: F) -> F:
    COMPILABLE.append(function)
    return function


def floats(names: str) -> np.dtype[Any]:
    """A record of float64 fields, from their names with spaces between."""
    return np.dtype([(name, np.float64) for name in names.split()], align=True)


def numbers(*values: Any, python_only: bool = False) -> tuple[float, ...]:
    """``values``, if float64 arithmetic on them gives what the env's own does.

    With ``python_only``, np.float64 fails too: unlike a Python float, it widens a float32 that it meets.
    """
    for value in values:
        kind = type(value)
        if not (kind is float or kind is int or (kind is np.float64 and not python_only)):
            raise TypeError(f"Expected a plain number, but found {value!r}.")
        if not abs(value) < 2**53:
            raise ValueError(f"Expected a number that float64 holds exactly, but found {value!r}.")
    return values


def state_array(env: Any, length: int, *dtypes: Any) -> list[float]:
    """The values in ``env.state``, if that is an array of one of ``dtypes``."""
    state = env.state
    if type(state) is not np.ndarray or state.shape != (length,) or state.dtype not in dtypes:
        raise TypeError(f"Expected an array of {length} floats as the state, but found {state!r}.")
    values: list[float] = state.tolist()
    return values


def option(options: Any, key: str, default: float) -> float:
    return default if options is None or key not in options else numbers(float(options[key]))[0]


def reset_range(options: Any, low: float, high: float) -> tuple[float, float]:
    """The range that resets draw from, which the options ``low`` and ``high`` may change."""
    low, high = option(options, "low", low), option(options, "high", high)
    if low > high:
        raise ValueError(f"Expected low <= high, but found {low} and {high}.")
    return low, high
