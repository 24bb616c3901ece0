"""Notices, as a worker builds its tasks, that they would disturb each other in one process.

They would if a constructor overwrites a setting of the process that an earlier task may rely on, or if they
run on native code with global state and are not known to keep apart. An audit hook could tell who has set
what, but it can never be removed, and doubles the time of every ``copy.deepcopy`` in the tasks.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from deeprl_tasks.common.layers import class_at, innermost, layers
from deeprl_tasks.tasks.base import BaseTask

_FOLDER = "the working directory"
_BULLET = "they may use PyBullet's default client, and so play in one world"
_BULLET_CLIENTS = 1024


class SameEnv(ValueError):
    """A task's function returned an env that another task of the process has."""


class SharingWatch:
    """Watches the constructors of one process."""

    def __init__(self) -> None:
        #: The settings that constructors have changed.
        self._changed: set[str] = set()
        self._conflict = ""
        #: The PyBullet clients that the latest constructor has opened.
        self._clients: set[int] = set()
        #: The task that has each env, by the env's id.
        self._owners: dict[int, int] = {}

    @contextmanager
    def constructor(self) -> Iterator[None]:
        """Build one task in this block."""
        before, modules, clients = _settings(), len(sys.modules), _bullet_clients()
        yield
        changed = {name for name, _ in before.items() ^ _settings().items()}
        # What an import changes, as that of cv2 does LD_LIBRARY_PATH, is changed once and for all tasks.
        in_use = before.keys() if self._owners and len(sys.modules) == modules else self._changed
        clash = min(changed.intersection(in_use), default="")
        self._conflict = clash and f"their constructors give {clash} different values"
        self._changed |= changed
        self._clients = _bullet_clients() - clients

    def conflict(self, task: BaseTask) -> str:
        """Why the task that was just built cannot share a process, as in "because ...". Empty if it can."""
        on_bullet = self._clients or any(_imports(type(layer), "pybullet") for layer in layers(task))
        return (
            task.needs_process or self._conflict or (_BULLET if on_bullet and not self._apart(task) else "")
        )

    def refuse_same_env(self, index: int, task: BaseTask, others: dict[int, Any]) -> None:
        """``others`` has the ``PooledTask`` of each index."""
        core = innermost(task)
        owner = self._owners.get(id(core))
        if owner in others and innermost(others[owner].task) is core:
            raise SameEnv(
                f"Expected a new env for each task, but task_fn gave tasks {owner} and {index} the same one. "
                "Build the env inside task_fn."
            )
        self._owners[id(core)] = index

    def _apart(self, task: BaseTask) -> bool:
        """Whether the task is known to have a PyBullet world of its own."""
        if isinstance(innermost(task), class_at("pybullet_envs_gymnasium.env_bases.MJCFBaseBulletEnv") or ()):
            return True
        kind = class_at("pybullet_utils.bullet_client.BulletClient")
        wrappers = (each for each in gc.get_objects() if issubclass(type(each), kind)) if kind else ()
        return bool(self._clients) and self._clients <= {vars(each).get("_client") for each in wrappers}


def _settings() -> dict[str, str]:
    settings = dict(os.environ)
    with suppress(OSError):
        settings[_FOLDER] = os.getcwd()
    return settings


def _bullet_clients() -> set[int]:
    bullet = sys.modules.get("pybullet")
    return set(filter(bullet.isConnected, range(_BULLET_CLIENTS))) if bullet else set()


def _imports(kind: type, name: str) -> bool:
    """Whether this module is among the globals of the methods of ``kind``."""
    if (module := sys.modules.get(name)) is None:
        return False
    members = (member for ancestor in kind.__mro__ for member in vars(ancestor).values())
    scopes = {id(each.__globals__): each.__globals__ for each in members if type(each) is type(_imports)}
    return any(value is module for scope in scopes.values() for value in scope.values())
