"""A supervised child process. All that it starts ends with it, and it ends if this process is killed."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from deeprl_tasks.common import orphans
from deeprl_tasks.common.guardian import Guardian

OPENMP = "OMP_NUM_THREADS"
BLAS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OTHERS = ("NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_DYING_SECONDS = 1.0


def thread_caps() -> dict[str, str]:
    """The variables that hold a child's libraries to one thread, where the user has set none."""
    # BLAS libraries follow OMP_NUM_THREADS when their own variable is not set.
    names = _OTHERS if OPENMP in os.environ else (OPENMP, *BLAS, *_OTHERS)
    return {name: "1" for name in names if name not in os.environ}


def running_main(module: str, argument: str, path: list[str]) -> list[str]:
    """What follows ``python`` to call ``main`` of ``module``, with this ``sys.argv[1]`` and ``sys.path``."""
    # The collector would find nothing among the imported modules, and is slow to look.
    code = f"import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; from {module} import main"
    return ["-c", f"{code}; gc.freeze(); gc.enable(); main()", argument, *path]


def _status_of_fork(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # the program reaps its children by itself
        return 0
    return os.waitstatus_to_exitcode(status) if ended else None


class Child:
    """Takes charge of a new ``process``, or of a fork by its id, which ``status_of`` polls.

    It must lead a process group, and have ``mark``, from ``orphans.new_mark``, among its variables.
    """

    def __init__(
        self,
        process: "subprocess.Popen[bytes] | int",
        mark: str | None,
        guardian: Guardian,
        status_of: Callable[[int], int | None] = _status_of_fork,
    ) -> None:
        self._process, self.guardian, self._status_of = process, guardian, status_of
        self.pid = process if isinstance(process, int) else process.pid
        self.ended = False
        self._status: int | None = None
        self.leader = orphans.Leader(self.pid, orphans.birth_of(self.pid), mark)
        orphans.set_mark(self.pid, mark)
        guardian.watch(self.pid, mark)

    def poll(self) -> int | None:
        """The exit code, the negated signal, or None while it runs."""
        if not isinstance(self._process, int):
            return self._process.poll()
        if self._status is None:
            self._status = self._status_of(self.pid)
        return self._status

    def wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.001)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """End it now, with everything that it started."""
        kill_together([self])


def kill_together(children: Sequence[Child]) -> None:
    """``kill`` for several, in the time of one."""
    children = [child for child in children if not child.ended]
    if sys.platform != "win32":
        for child in children:
            child.send_signal(signal.SIGKILL)
        _wait_for_all(children)
    orphans.end_all([child.leader for child in children])
    _wait_for_all(children if sys.platform == "win32" else ())
    for child in children:
        child.ended = True
        child.guardian.unwatch(child.pid)


def _wait_for_all(children: Sequence[Child]) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    for child in children:
        child.wait(deadline - time.monotonic())
