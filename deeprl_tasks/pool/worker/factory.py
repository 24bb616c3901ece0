"""Builds the tasks of one process from the pool's recipe, once it has made that process like the caller's."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from deeprl_tasks.common.imports import ImportHook
from deeprl_tasks.common.layers import innermost
from deeprl_tasks.common.own_generators import OwnGenerators
from deeprl_tasks.monitor import sb3
from deeprl_tasks.pool.protocol import captured
from deeprl_tasks.pool.protocol.messages import Build
from deeprl_tasks.pool.protocol.output import Send
from deeprl_tasks.pool.protocol.pickling import Packed
from deeprl_tasks.pool.protocol.shared_memory import anonymous_file
from deeprl_tasks.pool.protocol.shipping import TaskRecipe, load_function
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.pool.worker.sharing import SameEnv, SharingWatch


class TaskFactory:
    """The threads of a process share one. Without a ``recipe``, the first ``Build`` brings it.

    ``array_file`` has the recipe's large arrays, if the transport has taken them out.
    """

    recipe: TaskRecipe

    def __init__(self, recipe: TaskRecipe | None, own_process: bool, array_file: int, send: Send) -> None:
        if recipe:
            self.recipe = recipe
        self._own_process, self._array_file, self._send = own_process, array_file, send
        self.watch = SharingWatch(own_process)
        self._is_adopted = self._is_initialized = False
        #: The task that has each env, by the env's id.
        self._owners = WeakValueDictionary[int, PooledTask]()
        #: The threads that are in the middle of an import.
        self._importing: set[int] = set()
        self._discarded = 0

    def prepare(self, request: Build) -> None:
        """Take over the caller's settings and call the initializer, unless that has been done."""
        if not self._is_adopted:
            first = request.tasks[0]
            self._adopt(request.recipe or self.recipe, first, request.seeds.get(first, 0))
            self._is_adopted = True
        if self.recipe.initializer and not self._is_initialized:
            self._load("initializer", self.recipe.initializer)()
            self._is_initialized = True

    def build(self, task: int, seed: int, appends: bool) -> PooledTask:
        """With ``appends``, the files of Stable-Baselines3's ``Monitor`` keep the rows that they have."""
        with sb3.appending() if appends else nullcontext(), self.watch.constructor():
            task_fn = self._load("task_fn", self.recipe.task_fns[task % len(self.recipe.task_fns)])
            if self.recipe.registrations and isinstance(task_fn, str):
                self.recipe.registrations.import_library_of(task_fn)
            pooled = PooledTask(task, task_fn, self.recipe, seed)
        self.watch.inspect(pooled.task, task_fn)
        owner = self._owners.get(id(core := innermost(pooled.task)))
        if owner and owner.index != task and innermost(owner.task) is core:
            raise SameEnv(
                f"Expected a new env for each task, but task_fn gave tasks {owner.index} and {task} the same "
                "one. Build the env inside task_fn."
            )
        self._owners[id(core)] = pooled
        return pooled

    def discard(self, pooled: PooledTask, neighbours: int) -> None:
        """Close a task that another replaces."""
        self.watch.has_just_built = False
        self._discarded, period = self._discarded + 1, 8 + neighbours
        # Tasks and classes lie in cycles, and Python counts objects, not their memory or their files.
        if self._own_process and self._discarded % period == 0:
            gc.collect()
            if self._discarded == period:
                gc.freeze()  # so that later collections skip the libraries, and are quick
        with suppress(Exception):  # the caller wants to hear about the task that replaces it
            pooled.task.close()

    def _adopt(self, recipe: TaskRecipe, first_task: int, seed: int) -> None:
        self.recipe = replace(recipe, arrays={})
        if recipe.arrays:
            self._array_file = anonymous_file()
            captured.write_arrays(self._array_file, recipe.arrays)
        if recipe.modules:
            self.watch.last_clean_module = next(reversed(sys.modules))
        if recipe.program and recipe.output:
            recipe.output.apply(self._send, forked=recipe.modules is None)
            recipe.program.apply(first_task)
            # Or the task that happens to make an import would draw other numbers than its neighbours.
            self._import_generators, self._thread = OwnGenerators(seed), threading.get_ident()
            sys.meta_path.insert(0, ImportHook(self._around_import))
            with self._around_import(None):
                pass

    def _load(self, what: str, function: Any) -> Any:
        """A packed function comes as a new copy, with all that it captures."""
        if not isinstance(function, Packed):
            return function
        captured.forget_classes(captured.script_env_classes())
        return load_function(what, function, self._array_file)

    @contextmanager
    def _around_import(self, module: ModuleType | None) -> Iterator[None]:
        """Gives ``module`` what the script has set in it. None stands for all that are there already."""
        thread, recipe = threading.get_ident(), self.recipe
        with ExitStack() as stack:
            if is_outermost := thread not in self._importing:
                self._importing.add(thread)
                stack.callback(self._importing.remove, thread)
                if thread == self._thread:
                    stack.enter_context(self.watch.importing())
                if thread == self._thread or recipe.threads:
                    stack.enter_context(self._import_generators.in_use)
            yield
            if recipe.modules and recipe.registrations:
                recipe.modules.apply_to_libraries([module.__name__] if module else sys.modules)
                if is_outermost:  # only now, since the modules of one import fill each other's registries
                    recipe.registrations.apply()
                    recipe.modules.apply(lambda packed: captured.unpack(packed, self._array_file))
