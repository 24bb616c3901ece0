"""A worker's trace file: its progress, then the stack that it writes at a crash or on request.

The file outlives the worker. It lies among Ray's own files for the session, on the worker's node.
"""

import faulthandler
import mmap
import os
import struct
import sys
import tempfile
from contextlib import suppress
from typing import NamedTuple

import ray

from deeprl_tasks.pool.protocol.progress import IDLE, LOADING, STOPPED, Progress
from deeprl_tasks.pool.transports.child import STACK_SIGNAL

_PROGRESS = struct.Struct("qqq")


class Trace(NamedTuple):
    """What a trace file says."""

    running: int = IDLE
    tick: int = LOADING
    stack: str = ""


def begin() -> tuple[str, Progress]:
    """Start this process's file. Returns its path, and the counters that are mapped to it."""
    context = ray.get_runtime_context()
    folder = os.path.join(context.get_temp_dir(), context.get_session_name())
    file, path = tempfile.mkstemp(".trace", "deeprl-tasks-", folder if os.path.isdir(folder) else None)
    os.write(file, _PROGRESS.pack(IDLE, LOADING, 0))
    faulthandler.enable(file)
    if sys.platform != "win32" and STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, file)
    return path, memoryview(mmap.mmap(file, _PROGRESS.size)).cast("q")


def stop_rollout(path: str, ticket: int) -> None:
    with suppress(OSError), open(path, "r+b") as file:
        file.seek(8 * STOPPED)
        file.write(struct.pack("q", ticket))


def read(path: str) -> Trace:
    try:
        with open(path, "rb") as file:
            data = file.read(1 << 16)
    except OSError:  # a worker in a container may have files of its own
        return Trace()
    running, tick, _ = _PROGRESS.unpack_from(data)
    return Trace(running, tick, data[_PROGRESS.size :].decode(errors="replace"))
