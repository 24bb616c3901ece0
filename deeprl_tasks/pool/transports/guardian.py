"""A tiny process that ends a pool's workers, and whatever they started, when their parent is gone.

Nothing inside a worker can do this: ``PR_SET_PDEATHSIG`` fires when the creating thread ends, and a
watchdog thread starves while native code holds the GIL. This file runs as a script, with only the
standard library. It reads "+ pid mark" and "- pid mark" lines until the parent's end of the pipe closes.
"""

import os
import signal
import sys
import time

#: Time for idle workers to notice by themselves, and to close their tasks.
_GRACE_SECONDS = 2.5
_TERM_SECONDS = 0.5


def sweep(workers: dict[int, str]) -> None:
    """End these workers, their process groups, and every process with a worker's mark in its environment."""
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
    marks = [f"{mark}=".encode() for mark in workers.values()]
    found = []
    for name in os.listdir("/proc") if sys.platform == "linux" and marks else ():
        if name.isdigit():
            try:
                with open(f"/proc/{name}/environ", "rb", buffering=0) as file:
                    environment = file.read()
            except OSError:
                continue
            if any(mark in environment for mark in marks):
                found.append(int(name))
    return found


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
