"""What a caller sees of a task after a reset or a step, and where two such time steps differ."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class CheckError(Exception):
    """A check fails. The message is the cause."""


class Inconclusive(Exception):
    """A check cannot tell. The message says why."""


class Roles(NamedTuple):
    """For each agent of a multi-agent task, whether it must act, and whether it is in the game."""

    acting: NDArray[np.bool_]
    present: NDArray[np.bool_]


class TimeStep(NamedTuple):
    """The result of a reset or a step. As in a pool, after ``done`` the ``state`` is the next episode's."""

    state: Any
    #: A float, or an array of its parts.
    reward: Any = 0.0
    done: bool = False
    truncated: bool = False
    terminal_state: Any = None
    mask: Any = None
    #: Whether ``done`` ended an episode, and not only a life.
    ended: bool = False
    roles: Roles | None = None
    #: Whether this is the reset that starts a play.
    first: bool = False
    #: What does not fit the spaces. Only a probe looks for it.
    violation: str | None = None
    #: The info, also only from a probe. What leaves the probe has just its summary.
    info: Mapping[str, Any] = {}


_COMPARED = {
    "done": "done",
    "reward": "the reward",
    "terminal_state": "the terminal state",
    "truncated": "TimeLimit.truncated",
    "state": "the state",
    "mask": "the action mask",
    "roles": "(acting, present)",
}


def difference(expected: TimeStep, found: TimeStep) -> str | None:
    """The first thing that differs, as in "the state[2] is 0.5 instead of 0.25"; or None."""
    differences = (
        _differs(getattr(expected, key), getattr(found, key), what) for key, what in _COMPARED.items()
    )
    return next(filter(None, differences), None)


def first_of(array: Any, chosen: Any) -> tuple[str, tuple[int, ...]]:
    """The first position at which ``chosen`` is true, as text such as "[0, 3]" and as an index."""
    index = tuple(np.argwhere(np.broadcast_to(chosen, np.shape(array)))[0].tolist())
    return str(list(index)) if index else "", index


def _differs(expected: Any, found: Any, what: str) -> str | None:
    if isinstance(found, np.ndarray | np.generic | float) and expected is not None:
        return _arrays_differ(expected, np.asarray(found), what)
    if isinstance(expected, Mapping) and isinstance(found, Mapping) and expected.keys() == found.keys():
        keys = list(expected)
    elif isinstance(found, tuple | list) and hasattr(expected, "__len__") and len(expected) == len(found):
        keys = list(range(len(found)))
    else:
        return None if _equal(expected, found) else _instead(what, expected, found)
    return next(filter(None, (_differs(expected[key], found[key], f"{what}[{key!r}]") for key in keys)), None)


def _arrays_differ(expected: Any, found: np.ndarray[Any, Any], what: str) -> str | None:
    if found.dtype.hasobject:
        return _differs(np.asarray(expected, object).tolist(), found.tolist(), what)
    try:
        # A pool rounds floats to the space's dtype. The check of spaces reports that, so allow it here.
        wanted = np.asarray(expected, found.dtype if found.dtype.kind == "f" else None)
    except (TypeError, ValueError):
        return _instead(what, expected, found)
    if wanted.shape != found.shape:
        return _instead(f"the shape of {what}", wanted.shape, found.shape)
    unequal = (wanted != found) & ((wanted == wanted) | (found == found))
    if not unequal.any():
        return None
    position, index = first_of(found, unequal)
    return f"{what}{position} is {found[index]!s} instead of {wanted[index]!s}"


def _equal(one: Any, other: Any) -> bool:
    try:
        if one == other:
            return True
    except ValueError:  # it holds arrays
        pass
    # A user's own class often defines no equality.
    return pickle.dumps(one) == pickle.dumps(other)


def _instead(what: str, expected: Any, found: Any) -> str:
    return f"{what} is {found!r:.100} instead of {expected!r:.100}"
