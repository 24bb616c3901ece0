"""Starting and ending operating-system processes: clean interpreters and forks."""

import json
import multiprocessing.spawn
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, NoReturn

from deeprl_tasks.common import orphans
from deeprl_tasks.common.processes import blocking, inheriting, own_group, search_path
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.transports import channel, child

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


class Start(NamedTuple):
    """How the pool's workers start. It is noted once, so that a replacement starts as the first one did."""

    variables: dict[str, str]
    #: Those of `variables` that the pool has added to limit threads.
    thread_caps: dict[str, str]
    folder: str | None
    path: list[str]

    @classmethod
    def now(cls) -> "Start":
        folder, caps = None, thread_caps()
        with suppress(OSError):
            folder = os.getcwd()
        return cls({**os.environ, **caps}, caps, folder, search_path())

    def existing_folder(self) -> str | None:
        return self.folder if self.folder and os.path.isdir(self.folder) else None


class WorkerProcess:
    """A worker that leads its own process group, so that all it starts can be ended with it."""

    def __init__(self, inherited: child.Inheritance, start: Start, fork_with: TaskRecipe | None) -> None:
        #: An environment variable that all its descendants inherit.
        self.mark = orphans.new_mark()
        self.ended = False
        self._status: int | None = None
        self._popen = None
        start = start._replace(variables={**start.variables, self.mark: "1"})
        if fork_with is None:
            self._popen = _spawn(inherited, start)
            self.pid = self._popen.pid
        else:
            self.pid = _fork(inherited, start, fork_with)
        self.leader = orphans.Leader(self.pid, orphans.birth_of(self.pid), self.mark)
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


def kill_together(processes: Sequence[WorkerProcess]) -> None:
    """End these workers, and all that they started."""
    processes = [process for process in processes if not process.ended]
    if sys.platform != "win32":
        for process in processes:
            process.send_signal(signal.SIGKILL)
        _wait_for_all(processes, _DYING_SECONDS)
    orphans.end_all([process.leader for process in processes])
    _wait_for_all(processes if sys.platform == "win32" else (), _DYING_SECONDS)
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


def signals_held() -> AbstractContextManager[None]:
    """Block the signals that workers ignore, so that none can end a new one before it is ready for them."""
    return blocking(number.name for number in child.OUTLASTED_SIGNALS)


def _spawn(inherited: child.Inheritance, start: Start) -> "subprocess.Popen[bytes]":
    files, variables = list(inherited[1:]), start.variables
    executable = os.fsdecode(multiprocessing.spawn.get_executable())
    if sys.platform == "win32":
        import msvcrt

        files = handles = [msvcrt.get_osfhandle(descriptor) for descriptor in files]
        tracker = None
        if executable == sys.executable != sys._base_executable:
            # A virtual environment's python.exe only starts the real one, whose process id is needed below.
            executable, variables = sys._base_executable, {**variables, "__PYVENV_LAUNCHER__": executable}
    else:
        tracker = _resource_tracker()
        handles = [*inherited.pipes, *files, *([] if tracker is None else [tracker])]
    settings = json.dumps([inherited.pipes, *files, channel.USE_SOCKETS, tracker])
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    popen = subprocess.Popen(
        [executable, *flags, "-u", "-c", _BOOT, settings, *start.path],  # -u, for the prints of C code
        stdin=subprocess.PIPE if sys.platform == "win32" else subprocess.DEVNULL,
        env=variables,
        cwd=start.existing_folder(),
        **inheriting(handles),
        **own_group(),
    )
    if sys.platform == "win32":
        # A socket cannot be inherited there. It has to be duplicated for the child's process id.
        far_end = socket.socket(fileno=inherited.pipes[0])
        with suppress(OSError), popen.stdin:
            popen.stdin.write(far_end.share(popen.pid))
        far_end.detach()
    return popen


def _resource_tracker() -> int | None:
    """The pipe to the process that cleans up after ``multiprocessing``, if the program has started it."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    return module._resource_tracker._fd if module else None


def _fork(inherited: child.Inheritance, start: Start, recipe: TaskRecipe) -> int:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()  # or the worker would print it again
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # the pool has said so
        pid = os.fork()
    if pid == 0:
        _become_worker(inherited, start, recipe)
    with suppress(OSError):
        os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
    return pid


def _become_worker(inherited: child.Inheritance, start: Start, recipe: TaskRecipe) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for name in os.environ.keys() - start.variables.keys():
            del os.environ[name]
        os.environ.update(start.variables)
        if folder := start.existing_folder():
            os.chdir(folder)
        sys.path[:] = start.path
        _cap_loaded_libraries(start.thread_caps)
        if "multiprocessing.util" in sys.modules:
            # What multiprocessing does in its own forks, without which inherited queues do not work.
            process: Any = sys.modules["multiprocessing.process"]
            process._children.clear()
            process.BaseProcess._after_fork()
        child.run_forked(inherited, recipe)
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
