"""Starting and ending operating-system processes: clean interpreters and forks."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from deeprl_tasks.common import orphans
from deeprl_tasks.common.processes import inheriting, own_group, search_path
from deeprl_tasks.pool.data.shipping import TaskRecipe
from deeprl_tasks.pool.transports import channel, child

CAN_FORK = hasattr(os, "fork")

_DYING_SECONDS = 1.0
_OPENMP = "OMP_NUM_THREADS"
_BLAS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OTHERS = ("NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from deeprl_tasks.pool.transports.child import main; main()"


def thread_caps() -> dict[str, str]:
    """The variables that hold a worker's libraries to one thread, where the user has set none."""
    # BLAS libraries follow OMP_NUM_THREADS when their own variable is not set.
    names = _OTHERS if _OPENMP in os.environ else (_OPENMP, *_BLAS, *_OTHERS)
    return {name: "1" for name in names if name not in os.environ}


class WorkerProcess:
    """A worker that leads its own process group, so that all it starts can be ended with it."""

    def __init__(self, inherited: child.Inheritance, fork_with: TaskRecipe | None) -> None:
        #: An environment variable that all its descendants inherit.
        self.mark = orphans.new_mark()
        self.ended = False
        self._status: int | None = None
        self._popen = None
        variables = {**thread_caps(), self.mark: "1"}
        if fork_with is None:
            self._popen = _spawn(inherited, variables)
            self.pid = self._popen.pid
        else:
            self.pid = _fork(inherited, variables, fork_with)
        orphans.set_mark(self.pid, self.mark)

    def poll(self) -> int | None:
        """The exit code, the negated signal, or None while it runs."""
        if self._popen is not None:
            return self._popen.poll()
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program reaps its children by itself
                self._status = 0
        return self._status

    def wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """End it now, with everything that it started."""
        kill_together([self])


def kill_together(processes: Sequence[WorkerProcess], grace: float = 0.0) -> None:
    """End these workers and all that they started, after ``grace`` seconds for them to end by themselves."""
    processes = [process for process in processes if not process.ended]
    _wait_for_all(processes, grace)
    if sys.platform == "win32":  # Windows reuses ids at once, so only those still running are safe to kill
        orphans.end_all({process.pid: process.mark for process in processes if process.poll() is None})
    else:
        for process in processes:
            process.send_signal(signal.SIGKILL)
        _wait_for_all(processes, _DYING_SECONDS)
        orphans.end_all({process.pid: process.mark for process in processes})
    for process in processes:
        process.ended = True


def _wait_for_all(processes: Sequence[WorkerProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.wait(deadline - time.monotonic())


def describe_exit(status: int | None) -> str:
    """Completes "its worker ..."."""
    if status is None:
        return "closed its pipe"
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
    causes = {"SIGKILL": ", perhaps for lack of memory", "SIGSEGV": ", a crash in native code"}
    return f"was killed by {name} (signal {-status}){causes.get(name, '')}"


@contextmanager
def signals_held() -> Iterator[None]:
    """Block the signals that workers ignore. A process started in this block begins with them blocked."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, child.OUTLASTED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _spawn(inherited: child.Inheritance, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    files = list(inherited[1:])
    if sys.platform == "win32":
        import msvcrt

        files = [msvcrt.get_osfhandle(descriptor) for descriptor in files]
    settings = json.dumps([inherited.pipes, *files, channel.USE_SOCKETS, sys.argv[:1]])
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOT, settings, *search_path()],
        stdin=subprocess.DEVNULL,
        env={**os.environ, **variables},
        **inheriting([*inherited.pipes, *files]),
        **own_group(),
    )


def _fork(inherited: child.Inheritance, variables: dict[str, str], recipe: TaskRecipe) -> int:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()  # or the worker would print it again
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # the pool has said so
        pid = os.fork()
    if pid == 0:
        _become_worker(inherited, variables, recipe)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
    return pid


def _become_worker(inherited: child.Inheritance, variables: dict[str, str], recipe: TaskRecipe) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.environ.update(variables)
        _cap_loaded_libraries(variables)
        if "multiprocessing.util" in sys.modules:
            # What multiprocessing does in its own forks, without which inherited queues do not work.
            process: Any = sys.modules["multiprocessing.process"]
            process._children.clear()
            process.BaseProcess._after_fork()
        child.run(inherited, recipe)
    finally:
        os._exit(1)  # never return into the caller's code


def _cap_loaded_libraries(caps: dict[str, str]) -> None:
    """Libraries that the parent had loaded have read their variables already."""
    if _OPENMP in caps:
        import threadpoolctl

        threadpoolctl.threadpool_limits(1, user_api=None if caps.keys() >= set(_BLAS) else "openmp")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
    if "OPENCV_FOR_THREADS_NUM" in caps and (cv2 := sys.modules.get("cv2")):
        cv2.setNumThreads(0)
