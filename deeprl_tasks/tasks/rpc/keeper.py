"""A small process that cleans up what its owner could not, because the owner was killed.

    owner --- one JSON line per change of duty ---> keeper --- once the owner is gone ---> clean-up

It runs this file as a script, and imports what a clean-up needs only when there is one to do.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

if sys.platform == "linux":
    import resource

# When a worker ends, its pool kills every process that has its mark, in such a variable or in this limit.
_WORKER_MARK = "DEEPRL_TASKS_WORKER_"
_RLIMIT_LOCKS = 10
_SECONDS_OF_RETRIES = 10.0


class Keeper:
    """The owner's end. A duty is ("processes", group), ("folder", path), ("container", name) or
    ("world", address, name)."""

    def __init__(self) -> None:
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_WORKER_MARK)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), json.dumps(search_path())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=environment,
            start_new_session=True,
        )
        if sys.platform == "linux":
            with suppress(OSError):
                _, most = resource.getrlimit(_RLIMIT_LOCKS)
                resource.prlimit(self._process.pid, _RLIMIT_LOCKS, (most, most))

    def assign(self, *duty: str | int) -> None:
        self._tell(True, duty)

    def release(self, *duty: str | int) -> None:
        self._tell(False, duty)

    def close(self) -> None:
        """End the keeper and drop its duties."""
        with self._process:
            self._process.kill()

    def _tell(self, assigned: bool, duty: tuple[str | int, ...]) -> None:
        if self._process.stdin is not None:
            with suppress(BrokenPipeError, ValueError):  # a keeper that is gone must not stop its owner
                self._process.stdin.write(f"{json.dumps([assigned, duty])}\n".encode())


def search_path() -> list[str]:
    """``sys.path``, for a child that has to import the same modules."""
    return [os.path.abspath(entry) for entry in sys.path]


def kill_group(leader: int) -> None:
    """Kill a process that was started in a new session, and the others in its group."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def ending(status: int) -> str:
    """How a process ended, from its ``returncode``."""
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _remove_container(name: str) -> None:
    import docker

    docker.from_env().api.remove_container(name, v=True, force=True)


def _destroy_world(address: str, name: str) -> None:
    from deeprl_tasks.tasks.rpc.connection import CLOSE_TIMEOUT, Connection

    connection = Connection(address, CLOSE_TIMEOUT)
    try:
        connection.send("destroy_world", world_name=name)
    finally:
        connection.close()


_CLEAN_UPS: dict[str, Callable[..., None]] = {
    "processes": kill_group,
    "folder": shutil.rmtree,
    "container": _remove_container,
    "world": _destroy_world,
}


def _keep(owner: int) -> None:
    duties: list[list[Any]] = []

    def listen() -> None:
        for line in open(0, encoding="ascii"):  # noqa: SIM115
            assigned, duty = json.loads(line)
            (duties.append if assigned else duties.remove)(duty)

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # A fork of the owner keeps the pipe open, so its end alone is not enough.
    while listener.is_alive() and (sys.platform == "win32" or os.getppid() == owner):
        listener.join(1.0)
    listener.join(0.2)
    for kind, *arguments in reversed(duties):
        # The engine may still be creating the container, or the server still count the owner as joined.
        deadline = time.monotonic() + _SECONDS_OF_RETRIES
        while time.monotonic() < deadline:
            with suppress(Exception):
                _CLEAN_UPS[kind](*arguments)
                break
            time.sleep(0.2)


if __name__ == "__main__":
    # Job schedulers signal every process of a job at once, which is just when the keeper is needed.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    sys.path[:] = json.loads(sys.argv[2])
    _keep(int(sys.argv[1]))
