"""Deadlines for blocking calls that have no timeout parameter."""

import math
import threading
from collections.abc import Callable

from deeprl_tasks.common.stopwatch import Stopwatch

_LOOKS_PER_TIMEOUT = 32
_LONGEST_SLEEP = 3600.0


class Watchdog:
    """Calls ``on_expiry`` from its own thread if a deadline passes between ``arm`` and ``disarm``.

    The thread looks many times within the usual ``timeout``, so arming with that or more need not
    wake it. This keeps a thread switch out of every step.
    """

    def __init__(self, timeout: float, on_expiry: Callable[[], object]) -> None:
        self.expired = False
        self._timeout = timeout
        #: The number of the call, and its timeout.
        self._armed = 0, math.inf
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._watch, args=(on_expiry,), name="watchdog", daemon=True).start()

    def arm(self, timeout: float) -> None:
        self._armed = self._armed[0] + 1, timeout
        if timeout < self._timeout:
            self._wake.set()

    def disarm(self) -> None:
        self._armed = self._armed[0], math.inf

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _watch(self, on_expiry: Callable[[], object]) -> None:
        clock = Stopwatch()
        while not self._stopped:
            call, timeout = self._armed
            pause = min(timeout, self._timeout, _LONGEST_SLEEP) / _LOOKS_PER_TIMEOUT
            if clock.read(call, every=pause) >= timeout:
                self.expired = True
                on_expiry()
                return
            if self._wake.wait(pause):
                self._wake.clear()
