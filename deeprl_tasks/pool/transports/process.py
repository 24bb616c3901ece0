"""Starting and ending operating-system processes: clean interpreters, forks, and the guardian."""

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

from deeprl_tasks.common import guardian
from deeprl_tasks.pool.protocol import Blueprint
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

    def __init__(self, inherited: child.Inheritance, fork_with: Blueprint | None) -> None:
        #: An environment variable that all its descendants inherit.
        self.mark = f"DEEPRL_TASKS_WORKER_{os.urandom(7).hex()}"
        self.ended = False
        self._status: int | None = None
        self._popen = None
        variables = {**thread_caps(), self.mark: "1"}
        if fork_with is None:
            self._popen = _spawn(inherited, variables)
            self.pid = self._popen.pid
        else:
            self.pid = _fork(inherited, variables, fork_with)
        guardian.brand(self.pid, self.mark)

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
    if sys.platform == "win32":  # it reuses ids at once
        guardian.sweep({process.pid: process.mark for process in processes if process.poll() is None})
    else:
        for process in processes:
            process.send_signal(signal.SIGKILL)
        _wait_for_all(processes, _DYING_SECONDS)
        guardian.sweep({process.pid: process.mark for process in processes})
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


class Guardian:
    """The parent's end of the guardian process."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", guardian.__file__, str(os.getpid())]
        self._popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, **_own_group()
        )

    def tell(self, sign: str, process: WorkerProcess) -> None:
        with suppress(OSError, ValueError):
            self._popen.stdin.write(f"{sign} {process.pid} {process.mark}\n".encode())  # type: ignore[union-attr]

    def close(self) -> None:
        self._popen.kill()
        self._popen.wait()
        self.let_go()

    def let_go(self) -> None:
        self._popen.stdin.close()  # type: ignore[union-attr]


@contextmanager
def signals_held() -> Iterator[None]:
    """Hold back the signals that workers outlast. A process started in this block inherits the hold."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, child.OUTLASTED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _own_group() -> dict[str, Any]:
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": 0}


def _spawn(inherited: child.Inheritance, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    files = list(inherited[1:])
    passing: dict[str, Any]
    if sys.platform == "win32":
        import msvcrt

        files = [msvcrt.get_osfhandle(descriptor) for descriptor in files]
        handles = list({*inherited.pipes, *files})
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        passing = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})}
    else:
        passing = {"pass_fds": [*inherited.pipes, *files]}
    settings = json.dumps([inherited.pipes, *files, channel.USE_SOCKETS, sys.argv[:1]])
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOT, settings, *path],
        stdin=subprocess.DEVNULL,
        env={**os.environ, **variables},
        **passing,
        **_own_group(),
    )


def _fork(inherited: child.Inheritance, variables: dict[str, str], blueprint: Blueprint) -> int:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()  # or the worker would print it again
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # the pool has said so
        pid = os.fork()
    if pid == 0:
        _become_worker(inherited, variables, blueprint)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
    return pid


def _become_worker(inherited: child.Inheritance, variables: dict[str, str], blueprint: Blueprint) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.environ.update(variables)
        _cap_loaded_libraries(variables)
        if "multiprocessing.util" in sys.modules:
            # What multiprocessing does in its own forks, without which inherited queues do not work.
            process: Any = sys.modules["multiprocessing.process"]
            process._children.clear()
            process.BaseProcess._after_fork()
        child.run(inherited, blueprint)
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
