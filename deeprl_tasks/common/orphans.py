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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

if sys.platform == "linux":
    import resource
else:
    import subprocess
if sys.platform == "win32":
    import ctypes

PREFIX = "DEEPRL_TASKS_WORKER_"
#: Job schedulers signal every process of a job at once, which is just when the guardian is needed.
IGNORED_SIGNALS = [
    name
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
]
#: Makes a worker give up what it is doing. Programs have hardly any other use for this signal.
INTERRUPT_SIGNAL = getattr(signal, "SIGIO", None)

_TICK_SECONDS = 0.05
# How long before its end a process is interrupted.
_WARNING_SECONDS = 1.0
_TERM_SECONDS = 0.5
_RETRY_SECONDS = 10.0
# Linux has not enforced this limit since version 2.4, so its value is free to carry a mark.
_RLIMIT_LOCKS = 10
# Positions in /proc/PID/stat, after the program's name.
_STATE, _START_TIME = 0, 19


class Leader(NamedTuple):
    """A process that leads a group, with its ``birth_of`` and its mark."""

    pid: int
    birth: str | None
    mark: str | None


def new_mark() -> str:
    return f"{PREFIX}{os.urandom(7).hex()}"


def set_mark(pid: int, mark: str | None) -> None:
    """Put ``mark`` in the resource limit, which is inherited even where the environment is replaced."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            _, hard = resource.getrlimit(_RLIMIT_LOCKS)
            resource.prlimit(pid, _RLIMIT_LOCKS, (hard if mark is None else _number(mark), hard))


def birth_of(pid: int) -> str | None:
    """When the process started, which tells it from a later one with the same id. None if there is none."""
    with suppress(OSError):
        if sys.platform == "linux":
            return _status_fields(pid)[_START_TIME].decode()
        elif sys.platform == "win32":
            with _opened(pid) as (kernel, handle):
                times = (ctypes.c_uint64 * 4)()
                found = kernel.GetProcessTimes(handle, *(ctypes.byref(times, 8 * each) for each in range(4)))
                return str(times[0]) if found else None
        else:
            command = ["/bin/ps", "-o", "lstart=", "-p", str(pid)]
            return subprocess.run(command, capture_output=True, env={}).stdout.decode().strip() or None
    return None


def is_running(pid: int) -> bool:
    """False also for a process that has ended, and that no parent has asked about. Not for Windows."""
    with suppress(OSError):
        if sys.platform == "linux":
            return _status_fields(pid)[_STATE] != b"Z"
    return _signal([pid], 0)


def end_all(leaders: Sequence[Leader]) -> None:
    """End the process groups of these leaders, and every process that has a leader's mark."""
    if sys.platform == "win32":
        for leader in leaders:
            _end_tree(leader)
        return
    marks = [leader.mark for leader in leaders if leader.mark]

    def signal_all(number: int) -> bool:
        # No process can get the id of a group that has members. So if another has it, the group is gone.
        groups = [-leader.pid for leader in leaders if birth_of(leader.pid) in (None, leader.birth)]
        return _signal([*groups, *_marked(marks)], number)

    if signal_all(signal.SIGTERM):
        deadline = time.monotonic() + _TERM_SECONDS
        while time.monotonic() < deadline and signal_all(0):
            time.sleep(0.02)
        signal_all(signal.SIGKILL)


if sys.platform == "win32":

    @contextmanager
    def _opened(pid: int) -> Iterator[tuple[ctypes.WinDLL, ctypes.c_void_p]]:
        """A handle to the process, which is null if there is none. While it is open, the id is not reused."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.OpenProcess.restype = ctypes.c_void_p
        handle = ctypes.c_void_p(kernel.OpenProcess(0x101001, False, pid))  # to wait, query and terminate
        try:
            yield kernel, handle
        finally:
            kernel.CloseHandle(handle)

    def _end_tree(leader: Leader) -> None:
        with _opened(leader.pid) as (kernel, handle):
            if handle and birth_of(leader.pid) == leader.birth and kernel.WaitForSingleObject(handle, 0):
                with suppress(OSError):
                    subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader.pid)], capture_output=True)
                kernel.TerminateProcess(handle, 1)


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
    found: list[int] = []
    if sys.platform == "linux" and marks:
        variables = [f"{mark}=".encode() for mark in marks]
        numbers = set(map(_number, marks))
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                environment = file.read()
                # The workers of a pool inside a task have a number of their own, but inherit the variable.
                if any(variable in environment for variable in variables) or (
                    resource.prlimit(pid, _RLIMIT_LOCKS)[0] in numbers and is_running(pid)
                ):
                    found.append(pid)
    return found


def _number(mark: str) -> int:
    return int(mark.removeprefix(PREFIX), 16)


def _status_fields(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _lines_from(parent: int) -> Iterator[bytes]:
    """The lines on stdin. Once the pipe closes or ``parent`` is gone, an empty one marks each tick."""
    rest, is_gone = b"", False
    while True:
        # Workers and forks of the parent hold the pipe open after the parent is gone.
        if sys.platform != "win32" and not select.select([0], [], [], 0 if is_gone else 0.25)[0]:
            is_gone = is_gone or os.getppid() != parent
        elif more := os.read(0, 65536):
            *lines, rest = (rest + more).split(b"\n")
            yield from lines
            continue
        else:
            is_gone = True
        if is_gone:
            yield b""
            time.sleep(_TICK_SECONDS)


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


def _is_over(leader: Leader, seconds_left: dict[int, float]) -> bool:
    """Count one tick. True if the process has ended, or has no time left."""
    left = seconds_left[leader.pid] = seconds_left[leader.pid] - _TICK_SECONDS
    is_due = left < _WARNING_SECONDS <= left + _TICK_SECONDS
    if is_due and INTERRUPT_SIGNAL and birth_of(leader.pid) == leader.birth:
        _signal([leader.pid], INTERRUPT_SIGNAL)
    return left <= 0 or (sys.platform != "win32" and not is_running(leader.pid))


def _guard(grace: float, path: list[str], parent: int) -> None:
    for name in IGNORED_SIGNALS:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    leaders: dict[int, Leader] = {}
    # Counted in ticks, which stop while the job is suspended.
    seconds_left: dict[int, float] = {}
    cleanups: dict[str, str] = {}
    for line in _lines_from(parent):
        match json.loads(line or "null"):
            case "watch", pid, [birth, mark]:
                leaders[pid], seconds_left[pid] = Leader(pid, birth, mark), grace
            case "spare", pid, seconds:
                seconds_left[pid] = seconds
            case "unwatch", pid, _:
                leaders.pop(pid, None)
                seconds_left.pop(pid, None)
            case "add", key, cleanup:
                cleanups[key] = cleanup
            case "remove", key, _:
                cleanups.pop(key, None)
            case None:
                end_all([leaders.pop(pid) for pid in list(leaders) if _is_over(leaders[pid], seconds_left)])
                if not leaders:
                    break
    if cleanups:
        _run_cleanups(list(cleanups.values()), path)


if __name__ == "__main__":
    _guard(float(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]))
