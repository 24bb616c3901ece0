"""The settings of the user's program that a worker takes over, since it never runs the script."""

import multiprocessing
import os
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from deeprl_tasks.pool.protocol import pickling

NO_DEBUGGER = (
    "A worker has no terminal for a debugger. Pass processes=0 to run the tasks in your own process."
)


@dataclass(frozen=True)
class Program:
    """What ``multiprocessing`` hands a spawned child, and the settings for warnings and numpy's errors."""

    argv: list[str]
    script: str | None
    #: Empty for a worker on another machine, since the key is a secret.
    authkey: bytes
    start_method: str | None
    original_folder: str | None
    parent: tuple[str, int]
    recursion_limit: int
    #: The entries of `warnings.filters`, with each category's name in its place.
    warning_filters: list[tuple[Any, ...]]
    numpy_errors: dict[str, Any]
    #: Pickled, and empty for None.
    numpy_error_call: bytes

    @classmethod
    def of_this_process(cls, same_machine: bool) -> "Program":
        process, errors, error_call = multiprocessing.current_process(), dict(np.geterr()), b""
        with suppress(Exception):
            error_call = pickling.dump_code(np.geterrcall()) if np.geterrcall() else b""
        if not error_call:
            errors = {kind: "warn" if how in ("call", "log") else how for kind, how in errors.items()}
        return cls(
            list(sys.argv),
            getattr(sys.modules["__main__"], "__file__", None),
            bytes(process.authkey) if same_machine else b"",
            multiprocessing.get_start_method(allow_none=True),
            vars(multiprocessing.process)["ORIGINAL_DIR"],
            (process.name, os.getpid()),
            sys.getrecursionlimit(),
            [(*each[:2], _name_of(each[2]), *each[3:]) for each in warnings.filters],
            errors,
            error_call,
        )

    def apply(self, first_task: int) -> None:
        """Make these the settings of this process, a worker whose tasks start with ``first_task``."""
        sys.argv = list(self.argv)
        if self.script and not hasattr(sys.modules["__main__"], "__file__"):
            sys.modules["__main__"].__file__ = self.script
        sys.setrecursionlimit(self.recursion_limit)
        if not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = _refuse_breakpoint
        if self.authkey:
            self._become_child(first_task)
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters[:] = [(*each[:2], _category(each[2]), *each[3:]) for each in self.warning_filters]
        np.seterr(**self.numpy_errors)
        if self.numpy_error_call:
            np.seterrcall(pickling.load(self.numpy_error_call))

    def _become_child(self, first_task: int) -> None:
        """Libraries ask ``multiprocessing`` whether they run in the main process, and in which worker."""
        process: Any = multiprocessing.current_process()
        process.name, process.authkey = f"PoolWorker-{first_task}", self.authkey
        process._identity = (first_task + 1,)
        multiprocessing.set_start_method(self.start_method, force=True)
        vars(multiprocessing.process).update(
            ORIGINAL_DIR=self.original_folder, _parent_process=_Parent(*self.parent)
        )


@dataclass(frozen=True)
class _Parent:
    """What ``multiprocessing.parent_process()`` gives in a worker."""

    name: str
    pid: int

    def is_alive(self) -> bool:
        import psutil

        return psutil.pid_exists(self.pid)


class _NamedCategory(type):
    """A category of warnings that is known by its name, so that a filter needs no import of its library."""

    full_name: str

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_name_of(ancestor) == cls.full_name for ancestor in other.__mro__)


def _name_of(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_name_of, kind))
    return kind.full_name if isinstance(kind, _NamedCategory) else f"{kind.__module__}:{kind.__name__}"


def _category(full_name: Any) -> Any:
    if isinstance(full_name, tuple):
        return tuple(map(_category, full_name))
    module, _, name = full_name.partition(":")
    loaded = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return loaded if isinstance(loaded, type) else _NamedCategory(name, (Warning,), {"full_name": full_name})


def _refuse_breakpoint(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"It called breakpoint(). {NO_DEBUGGER}")
