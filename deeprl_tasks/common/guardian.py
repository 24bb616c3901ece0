"""Cleaning up after a process that was killed: its workers, players, containers and folders.

    owner --- what to end and what to call ---> guardian process --- once the owner is gone ---> clean-up

A child cannot do this for itself. ``PR_SET_PDEATHSIG`` fires when the thread that started the child ends,
and a watchdog thread cannot run while native code holds the GIL. ``orphans`` is the guardian's program.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from deeprl_tasks.common import orphans
from deeprl_tasks.common.processes import blocking, own_group, search_path


class Guardian:
    """Starts a guardian process, and tells it what to clean up if this process dies.

    Watched processes have ``grace`` seconds to end by themselves, as idle workers do. One second before
    that is over, they get ``INTERRUPT_SIGNAL``.
    """

    def __init__(self, grace: float = 2.5, *, grandchild: bool = False) -> None:
        command = [sys.executable, "-P", "-S", orphans.__file__, str(grace), json.dumps(search_path())]
        if grandchild:
            command = ["/bin/sh", "-c", '"$0" "$@" $$; exit', *command]
        else:
            command.append(str(os.getpid()))
        # If the owner is a worker, its pool ends all that has its mark. The guardian must outlive that.
        unmarked = {name: value for name, value in os.environ.items() if not name.startswith(orphans.PREFIX)}
        with blocking(orphans.IGNORED_SIGNALS):
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=unmarked,
                **own_group(),
            )
        self._pipe: Any = self._process.stdin
        orphans.set_mark(self._process.pid, None)

    def watch(self, pid: int, mark: str | None = None) -> None:
        """Have the group that ``pid`` leads ended, and every process that has ``mark``."""
        self._send("watch", pid, [orphans.birth_of(pid), mark])

    def unwatch(self, pid: int) -> None:
        """Call this as soon as the process has ended."""
        self._send("unwatch", pid, None)

    def add_cleanup(self, key: str, cleanup: Callable[[], object]) -> None:
        """Have ``cleanup`` called after the processes have ended, and again for a while if it raises.

        It must be picklable.
        """
        self._send("add", key, pickle.dumps(cleanup).hex())

    def remove_cleanup(self, key: str) -> None:
        self._send("remove", key, None)

    def open_line(self) -> int:
        """A new descriptor, for a child's ``ask_for_time``."""
        # On Windows only the end of the pipe tells the guardian that its owner is gone.
        return os.open(os.devnull, os.O_WRONLY) if sys.platform == "win32" else os.dup(self._pipe.fileno())

    def close(self) -> None:
        """End the guardian without any clean-up."""
        self._process.kill()
        self._process.wait()
        self.let_go()

    def let_go(self) -> None:
        """Close this process's end of the pipe. For a fork of the owner, which would keep it open."""
        self._pipe.close()

    def _send(self, verb: str, key: int | str, value: object) -> None:
        with suppress(OSError, ValueError):  # a guardian that is gone must not stop its owner
            self._pipe.write(f"{json.dumps([verb, key, value])}\n".encode())


def ask_for_time(line: int, seconds: float) -> None:
    """In a watched process: if the owner is gone, have ``seconds`` from now to end."""
    with suppress(OSError):
        os.write(line, f"{json.dumps(['spare', os.getpid(), seconds])}\n".encode())


def guard_this_process() -> Guardian:
    """Have all that this process starts ended with it. For a Ray actor, whose parent is not ours."""
    # Ray kills an actor's children and its group, so the guardian must be in neither.
    guardian, mark = Guardian(grandchild=True), orphans.new_mark()
    guardian.watch(os.getpid(), mark)
    os.register_at_fork(after_in_child=guardian.let_go)
    os.environ[mark] = "1"
    orphans.set_mark(os.getpid(), mark)
    return guardian
