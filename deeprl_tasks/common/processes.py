"""Starting and ending subprocesses in the same way on every system."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def search_path() -> list[str]:
    """``sys.path``, for a child that has to import the same modules."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def inheriting(handles: Iterable[int]) -> dict[str, Any]:
    """The keywords of ``Popen`` that give the child these descriptors, or on Windows these handles."""
    if sys.platform == "win32":
        unique = list(set(handles))
        for handle in unique:
            os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": unique})}
    return {"pass_fds": list(handles)}


def own_group() -> dict[str, Any]:
    """The keywords of ``Popen`` that put the child in a process group of its own."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": 0}


@contextmanager
def blocking(names: Iterable[str]) -> Iterator[None]:
    """Block these signals. A process started in this block begins with them blocked."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in names])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def describe_status(status: int) -> str:
    """How a process ended, from its ``returncode``."""
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
    causes = {"SIGKILL": ", perhaps for lack of memory", "SIGSEGV": ", a crash in native code"}
    return f"was killed by {name} (signal {-status}){causes.get(name, '')}"
