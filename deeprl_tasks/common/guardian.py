"""A tiny process that ends a pool's workers, and whatever they started, when their parent is gone.

Nothing inside a worker can do this: ``PR_SET_PDEATHSIG`` fires when the creating thread ends, and a
watchdog thread starves while native code holds the GIL. This file runs as a script, with only the
standard library. It reads "+ pid mark" and "- pid mark" lines until the parent's end of the pipe closes.
"""

import os
import signal
import sys
import time
from contextlib import suppress

if sys.platform == "linux":
    import resource

#: Time for idle workers to notice by themselves, and to close their tasks.
_GRACE_SECONDS = 2.5
_TERM_SECONDS = 0.5
# Linux has not enforced this limit since version 2.4, so its value is free to carry a mark.
_RLIMIT_LOCKS = 10


def brand(pid: int, mark: str) -> None:
    """Put ``mark`` where it also reaches a descendant that is forked, or given an environment of its own."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (_number(mark), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def sweep(workers: dict[int, str]) -> None:
    """End these workers, their process groups, and every process that has a worker's mark."""
    if sys.platform == "win32":
        for pid in workers:
            os.system(f"taskkill /F /T /PID {pid} >NUL 2>&1")
        return
    targets = [-pid for pid in workers]
    if _signal([*targets, *_marked(workers)], signal.SIGTERM):
        deadline = time.monotonic() + _TERM_SECONDS
        while time.monotonic() < deadline and _signal([*targets, *_marked(workers)], 0):
            time.sleep(0.02)
        _signal([*targets, *_marked(workers)], signal.SIGKILL)


def _signal(pids: list[int], number: int) -> bool:
    """Whether any of ``pids`` was there to get the signal. A negative one is a process group."""
    reached = False
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue
        reached = True
    return reached


def _marked(workers: dict[int, str]) -> list[int]:
    """Finds the descendants that left the process group, as daemons do. Needs Linux's /proc."""
    found = []
    if sys.platform == "linux" and workers:
        variables = [f"{mark}=".encode() for mark in workers.values()]
        numbers = set(map(_number, workers.values()))
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                environment = file.read()
                # A pool inside a task brands its own workers anew, but passes the variable on.
                if any(variable in environment for variable in variables) or (
                    resource.prlimit(pid, _RLIMIT_LOCKS)[0] in numbers and not _is_zombie(pid)
                ):
                    found.append(pid)
    return found


def _number(mark: str) -> int:
    return int(mark.rpartition("_")[2], 16)


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"Z"


def _read_roster(parent: int) -> dict[int, str]:
    import select

    text = b""
    workers: dict[int, str] = {}
    while True:
        # A child that the parent forked from native code may hold the pipe open after the parent is gone.
        if sys.platform != "win32" and not select.select([0], [], [], 1.0)[0]:
            if os.getppid() != parent:
                return workers
            continue
        if not (more := os.read(0, 65536)):
            return workers
        *lines, text = (text + more).split(b"\n")
        for sign, pid, mark in (line.decode().split() for line in lines):
            if sign == "+":
                workers[int(pid)] = mark
            else:
                workers.pop(int(pid), None)


def _main(parent: int) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    workers = _read_roster(parent)
    deadline = time.monotonic() + _GRACE_SECONDS
    while workers and time.monotonic() < deadline and (sys.platform == "win32" or _signal(list(workers), 0)):
        time.sleep(0.05)
    sweep(workers)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
