"""Opens what earlier releases of the pool stored."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

#: The modules that users' pickles name, each with its class and the module that has that class now.
_MOVED = {
    "infos": ("Infos", "protocol.infos"),
    "rollout": ("Rollout", "caller.rollout.result"),
    "rollout.result": ("Rollout", "caller.rollout.result"),
}


class _MovedModule(ModuleType):
    """Imports its class only when a pickle asks for it, so that a worker does not import the caller."""

    def __getattr__(self, name: str) -> Any:
        moved, home = _MOVED[self.__name__.removeprefix(f"{__package__}.")]
        if name != moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{home}"), name)


def keep_pickled_names() -> None:
    for old in _MOVED:
        sys.modules[f"{__package__}.{old}"] = _MovedModule(f"{__package__}.{old}")
