"""Keeps polling workers on cores of their own, without pinning them.

When two workers share a core and the polling parent has one to itself, a step takes twice as long. Yet no
core is idle, so Linux sees nothing to balance.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

UNKNOWN = -1


def _core_reader() -> Callable[[], int]:
    with suppress(OSError, AttributeError):
        if sys.platform == "linux":
            return ctypes.PyDLL(None).sched_getcpu
    return lambda: UNKNOWN


current_core = _core_reader()


def spread(cores: Mapping[int, int]) -> None:
    """Given each worker's core by pid, move one that shares its core to the caller's, if that has none."""
    mine = current_core()
    if mine == UNKNOWN or mine in cores.values() or sys.platform != "linux":
        return
    taken = set()
    for pid, core in cores.items():
        if core in taken and core != UNKNOWN:
            with suppress(OSError):
                allowed = os.sched_getaffinity(pid)
                if mine in allowed:
                    try:
                        os.sched_setaffinity(pid, {mine})
                    finally:
                        os.sched_setaffinity(pid, allowed)
            return
        taken.add(core)
