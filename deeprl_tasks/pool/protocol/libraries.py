"""Finds the installed libraries that a pool's tasks need, which its template can import for all workers."""

import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium

from deeprl_tasks.tasks.gym import ids

#: The kinds of value that a pickle refers to by a module's name.
IMPORTED = (ModuleType, type, FunctionType)
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
# Not those on JAX, which reads variables that a task's function may set.
_GYMNASIUMS = ("classic_control", "toy_text", *ids.SIMULATORS)


class Libraries(NamedTuple):
    """Modules, in the order of their import by the caller, and an id for each of Gymnasium's simulators."""

    modules: Sequence[str] = ()
    env_ids: Sequence[str] = ()


def is_installed(module: ModuleType) -> bool:
    """False for a module of the user's own."""
    package, path = module.__name__.partition(".")[0], str(vars(module).get("__file__"))
    is_known = package in sys.stdlib_module_names or package == "deeprl_tasks"
    return is_known or path.startswith(_STANDARD_FOLDER) or "site-packages" in path or "dist-packages" in path


def libraries_of(imported: Iterable[Any], pickles: Iterable[bytes]) -> Libraries:
    """Those that these values are from, that the user's modules use, or that ``pickles`` name."""
    found: dict[str, bool] = {"__main__": False}
    pending = list(imported)
    while pending:
        module = inspect.getmodule(pending.pop())
        if module is not None and (name := module.__name__) not in found:
            found[name] = is_installed(module)
            if not found[name]:
                values = [each for each in list(vars(module).values()) if issubclass(type(each), IMPORTED)]
                # A package holds every submodule that anyone has imported, needed or not.
                pending += [each for each in values if not each.__name__.startswith(f"{name}.")]
    text = b"".join(pickles)
    named = {ids.package_of(env_id): env_id for env_id in gymnasium.registry if env_id.encode() in text}
    env_ids = [named[package] for package in _GYMNASIUMS if package in named]
    return Libraries(list(filter(found.get, list(sys.modules))), env_ids)
