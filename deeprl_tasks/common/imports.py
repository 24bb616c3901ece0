"""Running code around the import of a module, which may come at any time."""

import sys
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


class ImportHook:
    """Once it is in ``sys.meta_path``, each module's source runs within ``around(module)``.

    With ``names``, that holds only for these modules.
    """

    def __init__(
        self,
        around: Callable[[ModuleType], AbstractContextManager[None]],
        names: Container[str] | None = None,
    ) -> None:
        self._around, self._names = around, names

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._names is not None and name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with self._around(module):
                    execute(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
