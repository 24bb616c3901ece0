"""What a kernel consists of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, MethodType
from typing import Any, TypeAlias

#: Takes a layer, and returns the function that stands in for one of its methods. May raise `Unsupported`.
Builder: TypeAlias = Callable[[Any], Callable[..., Any]]


class Unsupported(Exception):
    """A kernel cannot play this layer exactly. The message completes "... has no kernel, because"."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A faster ``step`` or ``reset`` for the layers of one class.

    Anything may be read or changed between two calls, so the functions keep all state in the layer, and leave
    its attributes just as its own code would. They need handle only the usual case. For any other they return
    ``NotImplemented`` before they have changed anything, and the layer's own method runs.
    """

    #: Its function takes the action.
    step: Builder | None
    #: For the trial: functions that each build a new, small env whose outermost layer is like the given one.
    examples: Callable[[Any], Iterable[Callable[[], Any]]]
    #: Its function takes the seed and the options, by position.
    reset: Builder | None = None
    #: The layer's other methods and properties whose work the kernel does. It stands back if one is replaced.
    replaces: tuple[str, ...] = ()
    #: How long the trial plays each example.
    trial_steps: int = 40
    #: Whether its function only calls the method of the layer's class, which may then be anyone's code.
    wraps: bool = False


#: For a layer whose own step has nothing left to save, so that it is not reported as slow.
OWN_STEP = Kernel(attrgetter("step"), examples=lambda layer: ())


def require_known_arguments(env: Any, *known: str) -> None:
    """A later version of the env's library may add an argument, which changes what the trial did not try."""
    if unknown := set(getattr(env.spec, "kwargs", ())).difference(known, ["render_mode"]):
        raise Unsupported(f"its kernel does not know the argument {min(unknown)}")


def bound(function: Callable[..., Any]) -> Builder:
    """The builder for a function whose first argument is the layer."""
    return partial(partial if isinstance(function, BuiltinFunctionType) else MethodType, function)
