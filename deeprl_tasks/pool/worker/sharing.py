"""Notices that tasks would disturb each other in one process.

They would if they write to a module, change a setting of the process, or run on native code that is not known
to keep them apart. This compares views, since an audit hook could never be removed, and doubles the time of
every ``copy.deepcopy`` in the tasks.
"""

import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from inspect import getattr_static
from itertools import product
from typing import Any

from gymnasium import Space

from deeprl_tasks.common.layers import layers
from deeprl_tasks.common.own_generators import GeneratorsWithTorch
from deeprl_tasks.pool.protocol import captured
from deeprl_tasks.pool.protocol.module_state import data_in, digest, function_in, holders, modules_with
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
        #: Whether no task has run since the look after a constructor, which can then serve the next one too.
        self.has_just_built = False
        self._packages: set[str] = set()
        self._modules: tuple[Any, list[str]] = None, []
        self._script_classes: list[type] = []
        #: The ids of the values in the latest view.
        self._shared: set[int] = set()
        self._seen: dict[str, dict[str, Any]] = {}
        self._building = False
        #: The classes of the layers of each kind of task so far, and the ids of the objects that tasks use.
        self._kinds: set[tuple[str, ...]] = set()
        self._reached: set[int] = set()

    def look(self, counts: bool = True) -> None:
        """Note what has changed since the last look. Unless that ``counts``, it was no task's doing."""
        if self.conflict or not self._watched:
            return
        began, before, self._seen = time.process_time(), self._seen, self._view()
        for holder, old in before.items() if counts else ():
            new = self._seen.get(holder, old)
            for name in old | new if new != old else ():
                # Constructors may set up the process, as long as none overwrites what an earlier task has.
                is_setup = self._building and not (self._kinds and name in old and name != _TORCH)
                is_excused = holder == _PROCESS and (is_setup or (name == _TORCH and name not in new))
                if new.get(name) != old.get(name) and not is_excused:
                    self.conflict = f"they change {holder}{name}"
        self.seconds += time.process_time() - began

    @contextmanager
    def importing(self) -> Iterator[None]:
        """What an import changes, as that of cv2 does LD_LIBRARY_PATH, is changed once and for all tasks."""
        is_due = self._watched and not self.conflict and (self._building or self.has_unknown_code)
        # Nothing is judged here, since the task may yet undo what it has changed for the import's sake.
        before = self._view() if is_due else {}
        try:
            yield
        finally:
            for holder, new in self._view().items() if is_due else ():
                old = before.get(holder, {})
                seen = self._seen.setdefault(holder, dict(old))
                seen |= {name: new.get(name) for name in old | new if seen.get(name) == old.get(name)}

    @contextmanager
    def constructor(self) -> Iterator[None]:
        """Build one task in this block."""
        if not (self.has_just_built and self.has_unknown_code):
            self.look(counts=self.has_unknown_code)
        self._building, self.has_just_built = True, False
        try:
            yield
            self.look()
            self.has_just_built = True
        finally:
            self._building = False

    def inspect(self, task: BaseTask, task_fn: Any) -> None:
        """After a constructor. What code a task runs is worked out only for the first of its kind."""
        parts = _parts_of(task)
        declared = (part.needs_process for part in parts if isinstance(part, BaseTask))
        self.conflict = self.conflict or next(filter(None, declared), "")
        if _kind_of(parts) not in self._kinds:
            self._follow(parts, task_fn)
            self.look(counts=False)
        # A space holds a generator, which the pool seeds.
        for part, name in product(parts, ("action_space", "observation_space")):
            if isinstance(space := getattr_static(part, name, None), Space) and id(space) in self._shared:
                setattr(part, name, deepcopy(space))

    def look_anew(self, tasks: Iterable[BaseTask]) -> None:
        """A look that first finds out what code ``tasks`` run now, since they may have loaded more."""
        began = time.process_time()
        for parts in {_kind_of(parts): parts for parts in map(_parts_of, tasks)}.values():
            self._follow(parts, None)
        self.seconds += time.process_time() - began
        self.look()

    def _follow(self, parts: list[Any], task_fn: Any) -> None:
        reach = reach_of(parts, task_fn)
        self._kinds.add(_kind_of(parts))
        self._packages |= reach.packages
        self._reached |= reach.objects
        self._script_classes = captured.shared_script_classes()
        self.has_unknown_code = bool(self._packages)
        if reach.native and not self.conflict:
            self.conflict = f"they run on {reach.native}, whose native code may hold only one world"

    def _view(self) -> dict[str, dict[str, Any]]:
        """The digest of each value that tasks share, by what holds it and by its name."""
        if self._modules[0] != (key := (len(sys.modules), len(self._packages))):
            self._modules = key, modules_with(self._packages, self.last_clean_module)
        namespaces = {
            ".".join((name, *path, "")): vars(holder)
            for name in self._modules[1]
            if name in sys.modules
            for path, holder in holders(sys.modules[name]).items()
        }
        for kind in self._script_classes:
            namespaces[f"{kind.__name__}."] = vars(kind)
            if method := next(filter(None, map(function_in, vars(kind).values())), None):
                namespaces[f"{kind.__name__}'s global "] = method.__globals__
        data = {holder: dict(data_in(namespace)) for holder, namespace in namespaces.items()}
        # Functions are too many to look into all. Each stands alone, as it is no change that one is reached.
        for holder, namespace in namespaces.items():
            for name, value in list(namespace.items()):
                if id(value) in self._reached and (function := function_in(value)):
                    data[f"what is held by {holder}{name}"] = {"": function}
        self._shared = {id(value) for values in data.values() for value in values.values()}
        view = {
            holder: {name: self._digest(holder + name, value) for name, value in values.items()}
            for holder, values in data.items()
        }
        return view | {_PROCESS: _process_settings()}

    def _digest(self, name: str, value: Any) -> int | str:
        found = digest(value, watching=True)
        if found.opaque and id(value) in self._reached:
            self.conflict = f"they share {name}, with a native {found.opaque} that may hold their world"
        return found.checksum


def _parts_of(task: BaseTask) -> list[Any]:
    return [task, *layers(task.env), *(layer for env in envs_of(task) for layer in layers(env))]


def _kind_of(parts: list[Any]) -> tuple[str, ...]:
    return tuple(type(part).__qualname__ for part in parts)


def _process_settings() -> dict[str, Any]:
    settings: dict[str, Any] = dict(os.environ)
    for name, (module, read) in _STATES.items():
        with suppress(Exception):  # it has not been imported, or not wholly
            if state := read(sys.modules[module]):
                settings[name] = state
    return settings


def _numba_generators(helpers: Any) -> list[Any]:
    return list(map(helpers.rnd_get_state, (helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr())))


#: What a process has only once, outside its modules' globals: the module that knows it, and how to read it.
_STATES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "the working directory": ("os", lambda os: os.getcwd()),
    _TORCH: ("torch", GeneratorsWithTorch.drawn_state),
    "numba's generator": ("numba._helperlib", _numba_generators),
    "pygame's display": ("pygame.display", lambda display: zlib.crc32(display.get_surface().get_buffer())),
    "matplotlib's current figure": ("matplotlib.pyplot", lambda pyplot: pyplot.get_fignums()),
}
