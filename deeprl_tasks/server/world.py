"""The process that holds one world, as the server sees it."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

from deeprl_tasks.common import orphans
from deeprl_tasks.common.children import Child, running_main, thread_caps
from deeprl_tasks.common.guardian import Guardian
from deeprl_tasks.common.processes import describe_status, inheriting, search_path
from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, pb, unwrapped
from deeprl_tasks.tasks.rpc.watchdog import Watchdog

logger = logging.getLogger("deeprl_tasks.server")

# A request's first byte says which kind it is.
STEP, EXTENSION = (
    pb.EnvironmentRequest(**{kind: {}}).SerializeToString()[:1] for kind in ("step", "extension")
)

_SECONDS_TO_CLOSE = 2.0
_STDERR = 2
_HOST = "deeprl_tasks.server.host"


@dataclass(frozen=True)
class Limits:
    """What the operator allows the server's clients."""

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

    #: What the task answers to the "describe" call, once it is built.
    description: dict[str, Any]

    def __init__(self, task_name: str, creator: object, limits: Limits, guardian: Guardian) -> None:
        # Whoever knows the name can join, so it must be hard to guess.
        self.name = f"world-{secrets.token_hex(16)}"
        #: The sessions that keep it alive, as its "creator" and as its "agent".
        self.holders = {"creator": creator}
        #: Held during a request.
        self.busy = threading.RLock()
        #: The number of the protocol's steps so far.
        self.steps = 0
        self._task_name, self._limits, self._guardian = task_name, limits, guardian
        self._end: str | None = None
        self._connection, far_end = Pipe()
        mark = orphans.new_mark()
        with far_end:
            process = subprocess.Popen(
                [sys.executable, *running_main(_HOST, str(far_end.fileno()), search_path())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # the server's stdout may be read as JSON
                env={**os.environ, **thread_caps(), mark: "1"},
                start_new_session=True,
                **inheriting([far_end.fileno()]),
            )
        self._process = Child(process, mark, guardian)
        self._folder = tempfile.mkdtemp(prefix="deeprl-tasks-world-")
        guardian.add_cleanup(self._folder, partial(shutil.rmtree, self._folder))
        self._watchdog = Watchdog(limits.timeout, self._process.kill)

    def build(self, **arguments: Any) -> None:
        """Have the process build its task. ``arguments`` go to ``ServedTask``."""
        limits = {"video_bytes": self._limits.video_bytes, "message_bytes": self._limits.message_bytes}
        request = values.encode({**arguments, **limits, "name": self._task_name, "folder": self._folder})
        self.description = unwrapped(self.ask_or_raise(request, self._limits.start_timeout).extension)

    def ask_or_raise(self, request: bytes, timeout: float | None = None) -> Any:
        """The parsed response, unless it is a refusal."""
        response = pb.EnvironmentResponse.FromString(self.ask(request, timeout))
        if response.HasField("error"):
            raise Refusal(response.error.code, response.error.message)
        return response

    def ask(self, request: bytes, timeout: float | None = None) -> bytes:
        """The serialised response. Raises only if the process is gone."""
        with self.busy:
            if self._end is None:
                self.steps += request[:1] == STEP
                timeout = timeout or self._limits.timeout
                self._watchdog.arm(timeout)
                try:
                    self._connection.send_bytes(request)
                    return self._connection.recv_bytes()
                except (EOFError, OSError):
                    self._end = self._cause_of_death(timeout)
                finally:
                    self._watchdog.disarm()
        raise Refusal(codes.ABORTED, f"The env {self._task_name} {self._end}. Create a new one.")

    def close(self) -> None:
        """Let the task close, briefly, then end its process whatever that is doing."""
        self._end = self._end or "was closed"
        if self.busy.acquire(timeout=_SECONDS_TO_CLOSE):
            self.busy.release()
        else:
            self._process.kill()
        with self.busy:
            self._stop()

    def _stop(self) -> None:
        self._watchdog.stop()
        self._connection.close()
        self._process.wait(_SECONDS_TO_CLOSE)
        self._process.kill()  # also whatever the env has started
        shutil.rmtree(self._folder, ignore_errors=True)
        self._guardian.remove_cleanup(self._folder)

    def _cause_of_death(self, timeout: float) -> str:
        self._stop()
        status = self._process.poll()
        cause = "closed its pipe" if status is None else describe_status(status)
        if self._watchdog.expired:
            cause = f"took more than the server's limit of {timeout:g} s, and was ended"
        if self.holders:
            logger.warning("An env of %s %s.", self._task_name, cause)
        return cause
