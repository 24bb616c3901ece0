"""Finds the attribute that a pool's ``call``, ``get_attr`` or ``set_attr`` means."""

import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.state.formats import is_declared

_ABSENT = object()
# BaseTask has only defaults for these, so an env's own come first.
_DEFAULTS = ("max_steps", "get_state", "set_state")


def attributes_of(task: BaseTask) -> "Attributes":
    """A task may have rules of its own: an object with ``get`` and ``set``, as its ``attribute_access``."""
    return getattr(task, "attribute_access", None) or Attributes(task)


class Attributes:
    """Reads and writes attributes on a task, or else on the outermost layer of its env that has the name.

    A name may be a dotted path, such as "model.opt.gravity". Snapshots hold such paths, and loading one must
    not run code of the file's choice. So a path leads only to data: never to a function, into a module or
    a class, or through a special name.
    """

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        # Names that `set` added to the task. If the env creates one later, as in its first reset, that wins.
        self._added: set[str] = set()

    def get(self, name: str) -> Any:
        if "." not in name:
            return _read(self._holders(name), name, "Neither the task nor any layer of its env has")
        value = self._follow(name, _names_in(name))
        if callable(value):
            raise TypeError(
                f"Expected {name!r} to lead to data, but found {value!r:.60}. To call it, give the env a "
                "method that does."
            )
        return value

    def set(self, name: str, value: Any) -> None:
        if "." in name:
            self._set_path(name, value)
            return
        owner = _owner(self._holders(name), name)
        if owner is None:
            notice(f"Neither {self._task.name} nor its env has {name!r}, so set_attr adds it to the task.")
            self._added.add(name)
            owner = self._task
        if name == "max_steps" and owner is self._task and self._only_reports_limit():
            envs.set_time_limit(self._task.env, value)
        else:
            setattr(owner, name, value)

    def _set_path(self, path: str, value: Any) -> None:
        *steps, name = _names_in(path)
        # A new task gets its predecessor's changes before its first reset, which may create the object.
        if not self._task._was_reset and self._is_missing(steps):
            notice(
                f"{self._task.name} has no {'.'.join(steps)!r} before its first reset. {path!r} is not set."
            )
            return
        parent = self._follow(path, steps)
        layers = _layers_on_path(parent, path)
        _read(layers, name, f"{'.'.join(steps)!r} has no")
        owner = _owner(layers, name)
        setattr(parent if owner is None else owner, name, value)

    def _follow(self, path: str, steps: list[str]) -> Any:
        """The object that ``steps``, the first names of ``path``, lead to."""
        value = self.get(steps[0])
        for count, name in enumerate(steps[1:], start=1):
            value = _read(_layers_on_path(value, path), name, f"{'.'.join(steps[:count])!r} has no")
        return value

    def _is_missing(self, steps: list[str]) -> bool:
        """Whether ``steps`` run into None, or into a name that an env lacks. Anything else is a mistake."""
        holders = self._holders(steps[0])
        for name in steps:
            found = [value for holder in holders if (value := getattr(holder, name, None)) is not None]
            if not found:
                return hasattr(holders[0], name) or hasattr(holders[0], "step")
            holders = list(envs.layers(found[0]))
        return False

    def _only_reports_limit(self) -> bool:
        """Whether the task's ``max_steps`` merely shows the env's limit, so that setting it does nothing."""
        if isinstance(getattr(type(self._task), "max_steps", None), property):
            return False
        return is_declared(type(self._task)) or self._is_default("max_steps")

    def _is_default(self, name: str) -> bool:
        return name in _DEFAULTS and inspect.getattr_static(self._task, name) is vars(BaseTask)[name]

    def _holders(self, name: str) -> list[Any]:
        """The task and the layers of its env, in the order in which to look for ``name``."""
        layers = list(envs.layers(self._task.env))
        if name in self._added or self._is_default(name):
            return [*layers, self._task]
        return [self._task, *layers]


def _names_in(path: str) -> list[str]:
    names = path.split(".")
    if not all(name and not name.startswith("__") for name in names):
        raise ValueError(f"Expected names joined by single dots, none starting with __, but found {path!r}.")
    return names


def _read(holders: Iterable[Any], name: str, complaint: str) -> Any:
    for holder in holders:
        if (value := getattr(holder, name, _ABSENT)) is not _ABSENT:
            return value
    raise AttributeError(f"{complaint} {name!r}.")


def _owner(holders: Iterable[Any], name: str) -> Any:
    """The first holder on which ``name`` can be set; else one on which it is read-only; else None."""
    read_only = None
    for holder in holders:
        # A static lookup, because old Gym's wrappers forward every attribute of the env that they wrap.
        found = inspect.getattr_static(holder, name, _ABSENT)
        if isinstance(found, property) and found.fset is None:
            read_only = holder
        elif found is not _ABSENT:
            return holder
    return read_only


def _layers_on_path(value: Any, path: str) -> list[Any]:
    """Where to look for the next name of ``path``: in ``value``, and in what it wraps if it is an env."""
    if isinstance(value, ModuleType | type):
        raise TypeError(f"Expected {path!r} to stay within the task's data, but it leads into {value!r:.60}.")
    return list(envs.layers(value)) if hasattr(value, "step") else [value]
