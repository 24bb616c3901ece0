"""Finds the code that a task uses, by following its layers' attributes and the names in their methods."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from deeprl_tasks.pool.protocol.module_state import (
    KNOWN,
    file_of,
    function_in,
    is_own,
    module_name_of,
    modules_with,
    package_of,
    variables_of,
)

# A longer container holds data, not a simulator.
_MOST_ITEMS = 64
#: A task with an object from one of these has a PyBullet world of its own.
_BULLET_CLIENTS = {"pybullet_utils", "pybullet_envs_gymnasium"}


class Reach(NamedTuple):
    """Only code from outside the ``KNOWN`` packages counts."""

    packages: set[str]
    #: The ids of all objects that the task was seen to use.
    objects: set[int]
    #: The name of native code among it. Empty if there is none.
    native: str


def reach_of(layers: Sequence[Any], task_fn: Any) -> Reach:
    defining = {package_of(_home_of(kind)) for layer in layers for kind in type(layer).__mro__}
    roots = [*layers, task_fn]
    waiting = [*roots, *(value for root in roots for value in getattr(root, "__dict__", {}).values())]
    seen, used, native, owners = set(), set(), set(), set(defining)
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        used.add(package := package_of(name := _home_of(value)))
        owners.add(package_of(_home_of(type(value))))
        if _is_native(value):
            native.add(package if package not in (*KNOWN, "_cffi_backend") else "a library that they load")
        # Code that came by value has no module here.
        elif package not in KNOWN and (package in defining or is_own(name) or not file_of(name)):
            waiting += _members(value)
        else:
            waiting += _contents(value)
    used -= KNOWN
    # Of the user's modules, a task answers only for what it names.
    for name in modules_with(used) if used else ():
        if not is_own(name) and any(map(_is_native, [sys.modules[name], *vars(sys.modules[name]).values()])):
            native.add(package_of(name))
    if owners & _BULLET_CLIENTS:
        native.discard("pybullet")
    return Reach(used, seen, min(native, default=""))


def _home_of(value: Any) -> str:
    """A class that ``exec`` has made claims to be built in."""
    kind, name = value if issubclass(type(value), type) else type(value), module_name_of(value)
    return "__main__" if vars(kind).get("__module__") == "builtins" else name


def _is_native(value: Any) -> bool:
    name = module_name_of(value)
    if issubclass(type(value), ctypes.CDLL | vars(ctypes)["_CFuncPtr"]) or name == "_cffi_backend":
        return True
    return package_of(name) not in KNOWN and file_of(name).endswith(tuple(EXTENSION_SUFFIXES))


def _contents(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        return list(value.values() if kind is dict else value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    return [value.func, value.args, value.keywords] if kind is partial else [function_in(value)]


def _members(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return list(_named_by(value))
    if issubclass(type(value), ModuleType):
        return []
    bases = value.__bases__ if issubclass(type(value), type) else [type(value)]
    return [*bases, *getattr(value, "__dict__", {}).values()]


def _named_by(function: FunctionType) -> Iterator[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is CodeType]
    names = {name for code in codes for name in code.co_names}
    scopes = [function.__globals__, sys.modules]  # the second, for an import in the function
    for scope in scopes:
        for value in [scope[name] for name in names if name in scope]:
            yield value
            is_new = type(value) is ModuleType and not any(vars(value) is each for each in scopes)
            if is_new and is_own(value.__name__):
                scopes.append(vars(value))
    yield from variables_of(function).values()
