"""Waiting for things that other processes do."""

import time

import psutil

#: Generous, for a loaded machine.
PATIENCE = 30.0


def wait_until(condition, seconds=PATIENCE, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Not so after {seconds} s."
        time.sleep(pause)
    return result


def is_running(process):
    """A zombie has ended; it only waits for its parent to ask how."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid):
    """SIGKILL a worker, and wait until it is dead."""
    process = psutil.Process(pid)
    process.kill()
    wait_until(lambda: not is_running(process))


def wait_for_the_end_of(processes):
    """They are killed if they do not end, so that a failed test leaves nothing behind either."""
    try:
        wait_until(lambda: not any(map(is_running, processes)))
    finally:
        for process in filter(is_running, processes):
            process.kill()
