"""A pool's template: a clean interpreter that imports libraries once, and forks every worker.

    caller --- "load" or "fork", with the worker's descriptors ---> template --- fork ---> worker
           <--- the answers, and each worker's exit status ---------

The workers share its memory and start in milliseconds. It never runs the user's code. If a library starts a
thread or keeps a file open, as CUDA does, it forks nothing more, and workers start as interpreters of their
own. They also do if it has died, and on other systems than Linux, whose libraries do not survive a fork.
"""

import array
import gc
import json
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from deeprl_tasks.common import orphans
from deeprl_tasks.common.children import Child
from deeprl_tasks.common.notices import holding_notices
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.kernels.trial import forget_trials
from deeprl_tasks.pool.protocol.libraries import Libraries
from deeprl_tasks.pool.protocol.shipping import TaskRecipe, note_registered_ids
from deeprl_tasks.pool.transports.connection import CHECK_SECONDS, LOADING_SECONDS
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.gym.ids import package_of

# More than a socket takes in one message.
_MESSAGE_BYTES, _MOST_DESCRIPTORS = 1 << 18, 32


class Template:
    """The caller's end of ``line``, a socket that keeps messages apart and leads to ``process``."""

    def __init__(self, process: Child, line: socket.socket) -> None:
        self.process, self.line = process, line
        line.setblocking(False)
        #: The answer to each request, by its key, and the status of each worker that has ended, by its pid.
        self._heard: dict[str | int, int] = {}
        self._can_fork = True
        self._loaded: Libraries | None = None

    def load(self, libraries: Libraries, argv: list[str]) -> None:
        """Wait until it has these. An interrupt does no harm here."""
        if libraries != self._loaded:
            self._can_fork = bool(self._ask(["load", os.urandom(7).hex(), libraries, argv]))
            self._loaded = libraries

    def fork(self, descriptors: Sequence[int], mark: str) -> Child | None:
        """A process in which ``serve`` returns these descriptors. None if it cannot make one."""
        pid = self._ask(["fork", mark], descriptors)
        return Child(pid, mark, self.process.guardian, self._status_of) if pid else None

    def _ask(self, request: list[Any], descriptors: Sequence[int] = ()) -> int:
        if not self._can_fork:
            return 0
        key, clock, poller = request[1], Stopwatch(), select.poll()
        with suppress(OSError, ValueError):
            poller.register(self.line, select.POLLIN)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            self.line.sendmsg([json.dumps(request).encode()], rights, socket.MSG_NOSIGNAL)
            while self._listen() and key not in self._heard and clock.read() < LOADING_SECONDS:
                poller.poll(1000 * CHECK_SECONDS)
        if key not in self._heard:
            self._can_fork = False
            self.process.kill()  # or it might still fork, beside the worker that is now started otherwise
        return self._heard.pop(key, 0)

    def _listen(self) -> bool:
        """Take in what has come. False if the template is gone."""
        with suppress(OSError):
            try:
                while message := self.line.recv(256):
                    self._heard.update([json.loads(message)])
            except BlockingIOError:
                return True
        return False

    def _status_of(self, pid: int) -> int | None:
        has_template = self._listen()
        return self._heard.pop(pid, None if has_template or orphans.is_running(pid) else 0)


def serve(descriptor: int) -> list[int]:
    """The template's life. Only its forks return from here, each with its own descriptors."""
    with socket.socket(fileno=descriptor) as line, suppress(OSError):
        line.setblocking(True)
        line.set_inheritable(False)
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        poller = select.poll()
        poller.register(line, select.POLLIN)
        poller.register(woken, select.POLLIN)
        while True:
            if woken in dict(poller.poll()):
                os.read(woken, 4096)
                _report_ends(line)
                continue
            message, descriptors, *_ = socket.recv_fds(line, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
            match json.loads(message or "null"):
                case None:
                    break
                case "load", key, libraries, argv:
                    sys.argv = argv
                    _say(line, key, _loads_cleanly(*libraries))
                case "fork", mark:
                    if _fork(line, mark):
                        signal.set_wakeup_fd(-1)
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        os.close(woken)
                        os.close(wake)
                        return descriptors
                    for each in descriptors:
                        os.close(each)
    os._exit(0)  # the caller is gone


def _fork(line: socket.socket, mark: str) -> bool:
    """True in the new process. Both sides answer, since either may be killed first."""
    pid = os.fork()
    with suppress(OSError):
        os.setpgid(pid, pid)
    if pid == 0:
        os.environ[mark] = "1"
    _say(line, mark, pid or os.getpid())
    return pid == 0


def _loads_cleanly(modules: list[str], env_ids: list[str]) -> bool:
    """Whether a fork can stand for an interpreter that has imported these itself."""
    files = len(os.listdir("/proc/self/fd"))
    with warnings.catch_warnings(action="ignore"):
        try:
            for name in modules:
                import_module(name)
            for env_id in filter(package_of, env_ids):
                _rehearse(env_id)
        except BaseException:  # each worker will report it
            return False
        if len(os.listdir("/proc/self/task")) > 1:
            # Some libraries end their threads before a fork and start them anew afterwards, as OpenBLAS does.
            os.waitpid(os.fork() or os._exit(0), 0)
    gc.freeze()  # a collection would write to the shared pages
    return len(os.listdir("/proc/self/task")) == 1 and len(os.listdir("/proc/self/fd")) <= files


def _rehearse(env_id: str) -> None:
    """This imports its simulator and its kernels, and fills caches that each worker would fill for itself."""
    with holding_notices():
        PooledTask(0, env_id, TaskRecipe((), None, kernels=True, check_finite=False), seed=0).task.close()
    forget_trials()
    note_registered_ids()


def _report_ends(line: socket.socket) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            _say(line, ended[0], os.waitstatus_to_exitcode(ended[1]))


def _say(line: socket.socket, key: str | int, value: int) -> None:
    line.send(json.dumps([key, value]).encode())
