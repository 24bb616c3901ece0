"""Starts a worker's process, as a fork of the pool's template or of the caller, or as a clean interpreter."""

import json
import multiprocessing.spawn
import os
import socket
import subprocess
import sys
import warnings
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple, NoReturn

from deeprl_tasks.common import orphans
from deeprl_tasks.common.children import BLAS, OPENMP, Child, running_main, thread_caps
from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.processes import blocking, inheriting, own_group, search_path
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.settings import CAN_FORK
from deeprl_tasks.pool.transports import channel, child
from deeprl_tasks.pool.transports.template import Template

#: Elsewhere there is no fork, or the system's libraries do not survive one.
HAS_TEMPLATES = sys.platform == "linux" and CAN_FORK


class Start(NamedTuple):
    """How the pool's workers start. It is noted once, so that a replacement starts as the first one did."""

    variables: dict[str, str]
    #: Those of `variables` that the pool has added to limit threads.
    thread_caps: dict[str, str]
    folder: str | None
    path: list[str]
    argv: list[str]
    #: The numbers of the recipe's descriptors.
    descriptors: list[int]

    @classmethod
    def now(cls, recipe: TaskRecipe) -> "Start":
        folder, caps = None, thread_caps()
        with suppress(OSError):
            folder = os.getcwd()
        descriptors = [each.number for each in recipe.descriptors]
        return cls({**os.environ, **caps}, caps, folder, search_path(), list(map(str, sys.argv)), descriptors)

    def existing_folder(self) -> str | None:
        return self.folder if self.folder and os.path.isdir(self.folder) else None


def start_template(start: Start, guardian: Guardian) -> Template:
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far, ExitStack() as on_failure:
        on_failure.callback(near.close)
        # It has no mark, since its forks would seem to have that too, and be ended with it.
        template = Template(Child(_spawn([], start, far.fileno()), None, guardian), near)
        on_failure.pop_all()
    return template


def start_worker(
    inherited: child.Inheritance, start: Start, source: Template | TaskRecipe | None, guardian: Guardian
) -> Child:
    """A fork of the template, or a fork of this process that has the recipe, or else a clean interpreter."""
    mark = orphans.new_mark()
    start = start._replace(variables={**start.variables, mark: "1"})
    if isinstance(source, TaskRecipe):
        return Child(_fork(inherited, start, source), mark, guardian)
    descriptors = inherited.descriptors()
    return (source and source.fork(descriptors, mark)) or Child(_spawn(descriptors, start), mark, guardian)


def signals_held() -> AbstractContextManager[None]:
    """Block the signals that workers ignore, so that none can end a new one before it is ready for them."""
    return blocking(number.name for number in child.OUTLASTED_SIGNALS)


def _spawn(descriptors: list[int], start: Start, line: int | None = None) -> "subprocess.Popen[bytes]":
    """A worker with the ``descriptors`` of its ``Inheritance``, or a template that listens on ``line``."""
    variables = start.variables
    executable = os.fsdecode(multiprocessing.spawn.get_executable())
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors[2:]]
        own, tracker, common = [*descriptors[:2], *handles], None, []
        if executable == sys.executable != sys._base_executable:
            # A virtual environment's python.exe only starts the real one, whose process id is needed below.
            executable, variables = sys._base_executable, {**variables, "__PYVENV_LAUNCHER__": executable}
    else:
        own, tracker = descriptors, _resource_tracker()
        common = [each for each in (*start.descriptors, tracker) if each is not None]
        handles = [*common, *(descriptors if line is None else [line])]
    settings = json.dumps([line, own, channel.USE_SOCKETS, tracker, common])
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    popen = subprocess.Popen(
        [executable, *flags, "-u", *running_main(child.__name__, settings, start.path)],  # -u, for C's prints
        stdin=subprocess.PIPE if sys.platform == "win32" else subprocess.DEVNULL,
        env=variables,
        cwd=start.existing_folder(),
        **inheriting(handles),
        **own_group(),
    )
    if sys.platform == "win32":
        # A socket cannot be inherited there. It has to be duplicated for the child's process id.
        far_end = socket.socket(fileno=descriptors[0])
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
    if OPENMP in caps:
        import threadpoolctl

        threadpoolctl.threadpool_limits(1, user_api=None if caps.keys() >= set(BLAS) else "openmp")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
    if "OPENCV_FOR_THREADS_NUM" in caps and (cv2 := sys.modules.get("cv2")):
        cv2.setNumThreads(0)
