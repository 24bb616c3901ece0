"""The layers of an env: its wrappers, and the env inside them."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


def layers(env: Any) -> Iterator[Any]:
    """``env`` and everything that it wraps, outermost first."""
    while env is not None:
        yield env
        attributes = getattr(env, "__dict__", {})
        inner = attributes.get("env", attributes.get("aec_env"))  # the second is PettingZoo's
        env = inner if inner is not env and hasattr(inner, "step") else None


def innermost(env: Any) -> Any:
    *_, last = layers(env)
    return last


def class_at(path: str) -> type | None:
    """The class at "module.Class", or None if nothing has imported that module yet."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def derives(kind: type, base: str, package: str = "") -> bool:
    """Whether ``kind`` derives from the class at the path ``base``, in a module whose name starts so."""
    return issubclass(kind, class_at(base) or ()) and kind.__module__.startswith(package)


def library_of(kind: type) -> str:
    """The top-level package or module that defines ``kind``."""
    return str(getattr(kind, "__module__", "builtins")).partition(".")[0]


def weakly_cached(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache that lets its keys go. Each task has its own copy of a script's classes and functions."""
    found: WeakKeyDictionary[Any, T] = WeakKeyDictionary()
    return lambda key: found[key] if key in found else found.setdefault(key, function(key))
