"""Notices that tasks would disturb each other in one process.

They would if they write to a module, change a setting of the process, or run on native code that is not known
to keep them apart. This compares views, since an audit hook could never be removed, and doubles the time of
every ``copy.deepcopy`` in the tasks.
"""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from inspect import getattr_static
from itertools import product
from types import FunctionType
from typing import Any

from gymnasium import Space

from deeprl_tasks.common.layers import innermost, layers
from deeprl_tasks.pool.protocol import captured
from deeprl_tasks.pool.protocol.module_state import data_in, digest, holders, modules_with
from deeprl_tasks.pool.worker.reach import reach_of
from deeprl_tasks.tasks.base import BaseTask, envs_of

_PROCESS, _TORCH = "", "torch's global generator"


class SameEnv(ValueError):
    """A task's function returned an env that another task of the process has."""


class SharingWatch:
    """Watches one process. The caller's own, in which others write too, is not ``watched``."""

    def __init__(self, watched: bool) -> None:
        self._watched = watched
        #: The first reason found why the tasks cannot share a process, as in "because ...".
        self.conflict = ""
        #: Whether any task runs code from outside the known packages. Only then is it worth a look.
        self.has_unknown_code = False
        #: The processor's time for all looks so far.
        self.seconds = 0.0
        #: In a clean interpreter, the last module before any of the user's.
        self.last_clean_module = ""
        self._packages: set[str] = set()
        self._modules: tuple[Any, list[str]] = None, []
        self._script_classes: list[type] = []
        #: The ids of the values in the latest view.
        self._shared: set[int] = set()
        self._seen: dict[str, dict[str, Any]] = {}
        self._building = False
        self._kinds: set[tuple[str, ...]] = set()
        #: The task that has each env, by the env's id.
        self._owners: dict[int, int] = {}

    def look(self, counts: bool = True) -> None:
        """Note what has changed since the last look. Unless that ``counts``, it was no task's doing."""
        if self.conflict or not self._watched:
            return
        began, before, self._seen = time.process_time(), self._seen, self._view()
        for holder, old in before.items() if counts else ():
            for name, value in self._seen.get(holder, {}).items():
                # Constructors may set up the process, as long as none overwrites what an earlier task has.
                is_setup = self._building and not (self._owners and name in old and name != _TORCH)
                if value != old.get(name) and not (holder == _PROCESS and is_setup):
                    self.conflict = f"they change {holder}{name}"
        self.seconds += time.process_time() - began

    @contextmanager
    def importing(self) -> Iterator[None]:
        """What an import changes, as that of cv2 does LD_LIBRARY_PATH, is changed once and for all tasks."""
        is_due = self._building or self.has_unknown_code
        if is_due:
            self.look()
        try:
            yield
        finally:
            if is_due:
                self.look(counts=False)

    @contextmanager
    def constructor(self) -> Iterator[None]:
        """Build one task in this block."""
        self.look(counts=self.has_unknown_code)
        self._building = True
        try:
            yield
            self.look()
        finally:
            self._building = False

    def inspect(self, task: BaseTask, task_fn: Any = None, again: bool = False) -> None:
        """Find out what code the task runs. Tasks of the same classes need that only once, or ``again``."""
        parts = [task, *layers(task.env), *(layer for env in envs_of(task) for layer in layers(env))]
        declared = (part.needs_process for part in parts if isinstance(part, BaseTask))
        self.conflict = self.conflict or next(filter(None, declared), "")
        kinds = tuple(type(part).__qualname__ for part in parts)
        if again or kinds not in self._kinds:
            self._kinds.add(kinds)
            reach = reach_of(parts, task_fn)
            self._packages |= reach.defining
            self._script_classes = captured.shared_script_classes()
            self.has_unknown_code |= bool(reach.used)
            if reach.native and not self.conflict:
                self.conflict = f"they run on {reach.native}, whose native code may hold only one world"
            self.look(counts=False)
        # A space holds a generator, which the pool seeds.
        for part, name in product(parts, ("action_space", "observation_space")):
            if isinstance(space := getattr_static(part, name, None), Space) and id(space) in self._shared:
                setattr(part, name, deepcopy(space))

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

    def _view(self) -> dict[str, dict[str, Any]]:
        if self._modules[0] != (key := (len(sys.modules), len(self._packages))):
            self._modules = key, modules_with(self._packages, self.last_clean_module)
        namespaces = [
            (".".join((name, *path, "")), vars(holder))
            for name in self._modules[1]
            if name in sys.modules
            for path, holder in holders(sys.modules[name])
        ]
        for kind in self._script_classes:
            methods = [each for each in vars(kind).values() if type(each) is FunctionType]
            namespaces += [(f"{kind.__name__}.", vars(kind))]
            namespaces += [(f"{kind.__name__}'s global ", each.__globals__) for each in methods[:1]]
        data = {holder: dict(data_in(namespace)) for holder, namespace in namespaces}
        self._shared = {id(value) for values in data.values() for value in values.values()}
        view = {
            holder: {name: digest(value, True) for name, value in data[holder].items()} for holder in data
        }
        return view | {_PROCESS: _process_settings()}


def _process_settings() -> dict[str, Any]:
    settings: dict[str, Any] = dict(os.environ)
    with suppress(OSError):
        settings["the working directory"] = os.getcwd()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        state = generator.get_state()
        # The pool seeds it, which is no sign.
        if not state.equal(type(generator)().manual_seed(generator.initial_seed()).get_state()):
            settings[_TORCH] = zlib.crc32(state.numpy())
    return settings
