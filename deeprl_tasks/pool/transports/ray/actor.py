"""The one actor class. It makes the caller's modules importable, then builds an object and calls it."""

import importlib
import os
import sys
from typing import Any

import ray

# With one of these, the user has said which code the nodes run.
_CODE_SOURCES = ("working_dir", "py_modules", "pip", "uv", "conda", "image_uri", "py_executable")


def _define() -> Any:
    # A local class travels by value. This package may itself be on the caller's `sys.path` alone.
    class PoolActor:
        def __init__(self, path: list[str], folder: str, module: str, name: str) -> None:
            found = [entry for entry in path if os.path.exists(entry)]
            runtime_env = ray.get_runtime_context().runtime_env
            if any(map(runtime_env.get, _CODE_SOURCES)):
                sys.path[:] = dict.fromkeys([*sys.path, *found])
            else:
                sys.path[:] = dict.fromkeys([*found, *sys.path])
            if not runtime_env.get("working_dir") and os.path.isdir(folder):
                os.chdir(folder)
            self._inner = getattr(importlib.import_module(module), name)()

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self._inner, method)(*args)

        def handle(self, message: bytes) -> Any:
            """``call("handle", message)`` for steps, where Ray's work on each argument shows."""
            return self._inner.handle(message)

    return ray.remote(PoolActor)


PoolActor = _define()


class ActorFactory:
    """Starts actors in the caller's surroundings as they are now, like a local worker's."""

    def __init__(self) -> None:
        self._path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._folder = os.getcwd()

    def start(self, inner: type, options: dict[str, Any]) -> Any:
        """An actor whose ``call.remote(method, *args)`` reaches a new ``inner()``."""
        return PoolActor.options(**options).remote(self._path, self._folder, inner.__module__, inner.__name__)
