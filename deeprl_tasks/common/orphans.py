"""Finding and ending all that a process has started. Run as a script, this is the guardian process.

A descendant may leave its process group, as daemons do. So a worker has a *mark* that its descendants
inherit: the name of an environment variable, and on Linux also a number in an unused resource limit.

Import only the standard library here, so that the guardian starts quickly and stays small.
"""

import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

if sys.platform == "linux":
    import resource

PREFIX = "DEEPRL_TASKS_WORKER_"

_TERM_SECONDS = 0.5
_RETRY_SECONDS = 10.0
# Linux has not enforced this limit since version 2.4, so its value is free to carry a mark.
_RLIMIT_LOCKS = 10


def new_mark() -> str:
    return f"{PREFIX}{os.urandom(7).hex()}"


def set_mark(pid: int, mark: str | None) -> None:
    """Put ``mark`` in the resource limit, which is inherited even where the environment is replaced."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            _, hard = resource.getrlimit(_RLIMIT_LOCKS)
            resource.prlimit(pid, _RLIMIT_LOCKS, (hard if mark is None else _number(mark), hard))


def end_all(leaders: Mapping[int, str | None]) -> None:
    """End the process groups of these leaders, and every process that has a leader's mark."""
    if sys.platform == "win32":
        for pid in leaders:
            os.system(f"taskkill /F /T /PID {pid} >NUL 2>&1")
        return
    groups, marks = [-pid for pid in leaders], [mark for mark in leaders.values() if mark]
    if _signal([*groups, *_marked(marks)], signal.SIGTERM):
        deadline = time.monotonic() + _TERM_SECONDS
        while time.monotonic() < deadline and _signal([*groups, *_marked(marks)], 0):
            time.sleep(0.02)
        _signal([*groups, *_marked(marks)], signal.SIGKILL)


def _signal(pids: list[int], number: int) -> bool:
    """Whether any of ``pids`` was there to get the signal. A negative one is a process group."""
    reached = False
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def _marked(marks: list[str]) -> list[int]:
    """The processes that have one of ``marks``. Needs Linux's /proc."""
    found = []
    if sys.platform == "linux" and marks:
        variables = [f"{mark}=".encode() for mark in marks]
        numbers = set(map(_number, marks))
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                environment = file.read()
                # The workers of a pool inside a task have a number of their own, but inherit the variable.
                if any(variable in environment for variable in variables) or (
                    resource.prlimit(pid, _RLIMIT_LOCKS)[0] in numbers and not _is_zombie(pid)
                ):
                    found.append(pid)
    return found


def _number(mark: str) -> int:
    return int(mark.removeprefix(PREFIX), 16)


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"Z"


def _lines_from(parent: int) -> Iterator[bytes]:
    """The lines on stdin, until the pipe closes or ``parent`` is gone."""
    rest = b""
    while True:
        # A fork of the parent may hold the pipe open after the parent is gone.
        if sys.platform != "win32" and not select.select([0], [], [], 1.0)[0]:
            if os.getppid() != parent:
                return
        elif more := os.read(0, 65536):
            *lines, rest = (rest + more).split(b"\n")
            yield from lines
        else:
            return


def _run_cleanups(cleanups: list[str], path: list[str]) -> None:
    import pickle
    import site

    site.main()  # the guardian started without it, and an editable install needs its hooks
    sys.path[:] = path
    for cleanup in reversed(cleanups):
        # Docker may still be creating the container, or a server may still count the owner as joined.
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline:
            with suppress(Exception):
                pickle.loads(bytes.fromhex(cleanup))()
                break
            time.sleep(0.2)


def _guard(grace: float, path: list[str], parent: int) -> None:
    # Job schedulers signal every process of a job at once, which is just when the guardian is needed.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    leaders: dict[int, str | None] = {}
    cleanups: dict[str, str] = {}
    for line in _lines_from(parent):
        match json.loads(line):
            case "watch", pid, mark:
                leaders[pid] = mark
            case "unwatch", pid, _:
                leaders.pop(pid, None)
            case "add", key, cleanup:
                cleanups[key] = cleanup
            case "remove", key, _:
                cleanups.pop(key, None)
    deadline = time.monotonic() + grace
    while leaders and time.monotonic() < deadline and (sys.platform == "win32" or _signal(list(leaders), 0)):
        time.sleep(0.05)
    end_all(leaders)
    if cleanups:
        _run_cleanups(list(cleanups.values()), path)


if __name__ == "__main__":
    _guard(float(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]))
