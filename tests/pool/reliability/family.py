"""A task that starts the kinds of process that are hard to get rid of."""

import multiprocessing
import os
import signal
import subprocess
import time

import psutil

from tests.pool.reliability.faulty import Walk

_SLEEP = ["sleep", "3600"]


class Prolific(Walk):
    def __init__(self, rank, traps, length=None):
        self.children = [
            subprocess.Popen(_SLEEP),
            subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 3600"]),
            subprocess.Popen(_SLEEP, start_new_session=True, env={"PATH": os.environ["PATH"]}),
        ]
        forks = multiprocessing.get_context("fork")
        near, far = forks.Pipe()
        launcher = forks.Process(target=_start_a_daemon, args=(far,))
        launcher.start()
        launcher.join()
        for pid in (near.recv(), *(child.pid for child in self.children)):
            traps.note(f"child {pid}")
        super().__init__(rank, traps, length)


def children_of_tasks(traps):
    """All that ``Prolific`` tasks have started. They must still be running."""
    return [psutil.Process(int(event.split()[1])) for event in traps.events() if event.startswith("child")]


def _start_a_daemon(connection):
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        connection.send(os.getpid())
        time.sleep(3600)
