"""Waiting for things that other processes do."""

import time
from contextlib import suppress

import psutil


def eventually(condition, seconds=30):
    """The first true value of ``condition()``."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s."
        time.sleep(0.02)
    return value


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def descendants(pid=None):
    return {child.pid for child in psutil.Process(pid).children(recursive=True) if is_running(child.pid)}
