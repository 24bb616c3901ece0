"""Notices, as a worker builds its tasks, that they would disturb each other in one process."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs

_FOLDER = "the working directory"
_BULLET = "they use PyBullet's default client, and so would play in one world"
# One task is enough to decide, so the first few clients tell all that is needed.
_BULLET_CLIENTS = 64


class SameEnv(ValueError):
    """A task's function returned an env that another task of the process has."""


class SharingWatch:
    """Watches the constructors of one process."""

    def __init__(self) -> None:
        #: The variables that constructors have set, and the working directory if one has changed it.
        self._set: set[str] = set()
        self._conflict = ""
        self._connected = False
        #: The task that has each env, by the env's id.
        self._owners: dict[int, int] = {}

    @contextmanager
    def constructor(self) -> Iterator[None]:
        """Build one task in this block."""
        before, clients = {name: _value_of(name) for name in self._set}, _bullet_clients()
        folder = _value_of(_FOLDER)
        with _noting_calls("putenv") as variables, _noting_calls("chdir") as folders:
            yield
        changed = sorted(name for name, value in before.items() if _value_of(name) != value)
        self._conflict = f"their constructors give {changed[0]} different values" if changed else ""
        self._set.update(name for name in map(os.fsdecode, variables) if name in os.environ)
        if folders or _value_of(_FOLDER) != folder:
            self._set.add(_FOLDER)
        self._connected = _bullet_clients() > clients

    def conflict(self, task: BaseTask) -> str:
        """Why the task that was just built cannot share a process, as in "because ...". Empty if it can."""
        return task.needs_process or self._conflict or (_BULLET if self._on_default_client(task) else "")

    def refuse_same_env(self, index: int, task: BaseTask, others: dict[int, Any]) -> None:
        """``others`` has the ``PooledTask`` of each index."""
        core = envs.innermost(task)
        owner = self._owners.get(id(core))
        if owner in others and envs.innermost(others[owner].task) is core:
            raise SameEnv(
                f"Expected a new env for each task, but task_fn gave tasks {owner} and {index} the same one. "
                "Build the env inside task_fn."
            )
        self._owners[id(core)] = index

    def _on_default_client(self, task: BaseTask) -> bool:
        """A call does not show which client it goes to, so this judges by the names in the task's code."""
        if "pybullet" not in sys.modules:
            return False
        layers = list(envs.layers(task))
        names = {name for layer in layers for name in _names_in(type(layer))}
        if not (self._connected or "stepSimulation" in names):
            return False
        return not (names & {"physicsClientId", "BulletClient"} or _holds_bullet_client(layers, 3))


def _value_of(name: str) -> str | None:
    with suppress(OSError):
        return os.getcwd() if name == _FOLDER else os.environ.get(name)
    return None


@contextmanager
def _noting_calls(name: str) -> Iterator[list[Any]]:
    """Gives the first argument of each call of this function of ``os``.

    Comparing before and after would miss a first task that sets the value which the process started with.
    """
    function = getattr(os, name)
    arguments: list[Any] = []

    def noted(*args: Any, **kwargs: Any) -> Any:
        arguments.extend(args[:1])
        return function(*args, **kwargs)

    setattr(os, name, noted)
    try:
        yield arguments
    finally:
        if getattr(os, name) is noted:
            setattr(os, name, function)


def _bullet_clients() -> int:
    bullet = sys.modules.get("pybullet")
    return sum(map(bullet.isConnected, range(_BULLET_CLIENTS))) if bullet else 0


def _holds_bullet_client(values: Iterable[Any], depth: int) -> bool:
    held = [each for value in values if not isinstance(value, type) for each in _attributes(value)]
    found = any(type(each).__name__ == "BulletClient" for each in held)
    return found or (depth > 1 and _holds_bullet_client(held, depth - 1))


def _attributes(value: Any) -> Iterable[Any]:
    with suppress(Exception):
        return list(vars(value).values()) if type(value) is not type(sys) else ()
    return ()


def _names_in(kind: type) -> Iterator[str]:
    """The attributes, globals and keywords that the methods of a class and its ancestors mention."""
    members = (member for ancestor in kind.__mro__ for member in vars(ancestor).values())
    pending: list[Any] = [member.__code__ for member in members if type(member) is type(_names_in)]
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType):
            pending += [*item.co_names, *item.co_consts]
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, str):
            yield item
