"""Finds the attribute that a pool's ``call``, ``get_attr`` or ``set_attr`` means."""

import inspect
from typing import Any

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.state.formats import is_declared

_ABSENT = object()
# BaseTask has only defaults for these, so an env's own come first.
_DEFAULTS = ("max_steps", "get_state", "set_state")


class Attributes:
    """Reads and writes attributes on a task, or else on the outermost layer of its env that has the name."""

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        # Names that `set` added to the task. If the env creates one later, as in its first reset, that wins.
        self._added: set[str] = set()

    def get(self, name: str) -> Any:
        for holder in self._holders(name):
            if (value := getattr(holder, name, _ABSENT)) is not _ABSENT:
                return value
        raise AttributeError(f"Neither the task nor any layer of its env has {name!r}.")

    def set(self, name: str, value: Any) -> None:
        task, owner = self._task, self._owner(name)
        # A task's `max_steps` only reports the env's limit, unless a user's class has defined its own.
        if name == "max_steps" and owner is task and (is_declared(type(task)) or self._is_default(name)):
            envs.set_time_limit(task.env, value)
        else:
            setattr(owner, name, value)

    def _is_default(self, name: str) -> bool:
        return name in _DEFAULTS and inspect.getattr_static(self._task, name) is vars(BaseTask)[name]

    def _holders(self, name: str) -> list[Any]:
        """The task and the layers of its env, in the order in which to look for ``name``."""
        layers = list(envs.layers(self._task.env))
        if name in self._added or self._is_default(name):
            return [*layers, self._task]
        return [self._task, *layers]

    def _owner(self, name: str) -> Any:
        read_only = None
        for holder in self._holders(name):
            # A static lookup, because old Gym's wrappers forward every attribute of the env that they wrap.
            found = inspect.getattr_static(holder, name, _ABSENT)
            if isinstance(found, property) and found.fset is None:
                read_only = holder
            elif found is not _ABSENT:
                return holder
        if read_only is not None:
            return read_only
        notice(f"Neither {self._task.name} nor its env has {name!r}, so set_attr adds it to the task.")
        self._added.add(name)
        return self._task
