"""The process that holds one world, as the server sees it."""

import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from deeprl_tasks.server.frames import read_frame, write_frame
from deeprl_tasks.server.refusals import Refusal
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.keeper import Keeper, ending, kill_group, search_path
from deeprl_tasks.tasks.rpc.protocol import codes, pb
from deeprl_tasks.tasks.rpc.watchdog import Watchdog

logger = logging.getLogger("deeprl_tasks.server")

_SECONDS_TO_CLOSE = 2.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# The pipes move off stdin and stdout before any import can print to them.
_BOOTSTRAP = """\
import json, os, sys
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = json.loads(sys.argv.pop())
from deeprl_tasks.server.host import main
main(*pipes)
"""


@dataclass(frozen=True)
class Limits:
    envs: int
    clients: int
    message_bytes: int
    video_bytes: int
    #: Seconds for one request to an env, for building one, and for finding that a client has vanished.
    timeout: float
    start_timeout: float
    keepalive: float


class World:
    """One task in its own process. It answers one request at a time."""

    def __init__(self, task_name: str, limits: Limits, keeper: Keeper) -> None:
        # Whoever knows the name can join, so it cannot be guessed.
        self.name = f"world-{secrets.token_hex(16)}"
        self.task_name = task_name
        self._limits, self._keeper = limits, keeper
        self._busy, self._closing = threading.Lock(), threading.Lock()
        self._fate: str | None = None
        self._closed = False
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, json.dumps(search_path())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_ONE_THREAD, **os.environ},
            start_new_session=True,
        )
        self._folder = tempfile.mkdtemp(prefix="deeprl-tasks-world-")
        keeper.assign("folder", self._folder)
        keeper.assign("processes", self._process.pid)
        self._watchdog = Watchdog(limits.timeout, self._kill)

    def build(self, **brief: Any) -> None:
        """Have the process build its task. ``brief`` is for ``host``."""
        limits = {"video_bytes": self._limits.video_bytes, "message_bytes": self._limits.message_bytes}
        brief = {**brief, **limits, "name": self.task_name, "folder": self._folder}
        self.ask_or_raise(values.encoder()(brief), self._limits.start_timeout)

    def ask_or_raise(self, request: bytes, timeout: float | None = None) -> Any:
        """The parsed response, unless it is a refusal."""
        response = pb.EnvironmentResponse.FromString(self.ask(request, timeout))
        if response.HasField("error"):
            raise Refusal(response.error.code, response.error.message)
        return response

    def ask(self, request: bytes, timeout: float | None = None) -> bytes:
        """The serialised response. Raises only if the process is gone."""
        with self._busy:
            if self._fate is None:
                timeout = timeout or self._limits.timeout
                self._watchdog.arm(timeout)
                try:
                    write_frame(self._process.stdin, request)
                    return read_frame(self._process.stdout)
                except (EOFError, OSError):
                    self._fate = self._post_mortem(timeout)
                finally:
                    self._watchdog.disarm()
        raise Refusal(codes.ABORTED, f"The env {self.task_name} {self._fate}. Create a new one.")

    def close(self) -> None:
        """Let the task close, briefly, then end its process whatever that is doing."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._watchdog.stop()
            if not self._busy.acquire(timeout=_SECONDS_TO_CLOSE):
                self._kill()
                self._busy.acquire()
            try:
                with suppress(OSError):
                    self._process.stdin.close()
                self._reap()
                self._fate = self._fate or "was closed"
                self._process.stdout.close()
            finally:
                self._busy.release()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._keeper.release("folder", self._folder)

    def _kill(self) -> None:
        kill_group(self._process.pid)

    def _reap(self) -> None:
        if self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_CLOSE)
            self._kill()  # also whatever the env has started
            self._process.wait()
            self._watchdog.stop()
            self._keeper.release("processes", self._process.pid)

    def _post_mortem(self, timeout: float) -> str:
        self._reap()
        fate = ending(self._process.returncode)
        if self._watchdog.expired:
            fate = f"took more than the server's limit of {timeout:g} s, and was ended"
        if not self._closed:
            logger.warning("An env of %s %s.", self.task_name, fate)
        return fate
