"""Which processes are running, by their ids."""

from contextlib import suppress

import psutil


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def descendants(pid=None):
    return {child.pid for child in psutil.Process(pid).children(recursive=True) if is_running(child.pid)}
