"""Runs a worker's own code around each import, of which a task may make one at any time."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from deeprl_tasks.common.own_generators import OwnGenerators
from deeprl_tasks.pool.protocol.module_settings import ModuleSettings


class ImportHook:
    """Gives each module the script's ``settings``. Each outermost import runs in ``around``."""

    def __init__(
        self,
        settings: ModuleSettings | None,
        load: Callable[[Any], Any],
        around: Callable[[], AbstractContextManager[None]],
        seed: int,
        has_threads: bool,
    ) -> None:
        self._settings, self._load, self._around = settings, load, around
        self._thread, self._importing = threading.get_ident(), set[int]()
        self._has_threads = has_threads
        # Or the task that happens to make an import would draw other numbers than its neighbours.
        self._generators = OwnGenerators(seed)
        if not any(isinstance(finder, ImportHook) for finder in sys.meta_path):
            sys.meta_path.insert(0, self)
            self._run(lambda module: None, None)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(loader := spec.loader, SourceFileLoader):
            vars(loader)["exec_module"] = partial(self._run, loader.exec_module)
        return spec

    def _run(self, execute: Callable[[Any], None], module: Any) -> None:
        thread, settings = threading.get_ident(), self._settings
        imported = [module.__name__] if module else sys.modules
        if thread in self._importing:
            execute(module)
            return settings.apply_to_libraries(imported) if settings else None
        self._importing.add(thread)
        try:
            with ExitStack() as stack:
                if thread == self._thread:
                    stack.enter_context(self._around())
                if thread == self._thread or self._has_threads:
                    stack.enter_context(self._generators.in_use)
                execute(module)
                # Only now, since the modules of one import fill each other's registries.
                if settings:
                    settings.apply_to_libraries(imported)
                    settings.apply(self._load)
        finally:
            self._importing.remove(thread)
