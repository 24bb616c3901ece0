"""Deadlines for blocking calls that have no timeout parameter."""

import math
import threading
from collections.abc import Callable
from time import monotonic

_LONGEST_SLEEP = 3600.0


class Watchdog:
    """Calls ``on_expiry`` from its own thread if a deadline passes between ``arm`` and ``disarm``.

    The thread never sleeps longer than the usual ``timeout``, so arming with that or more need not
    wake it. This keeps a thread switch out of every step.
    """

    def __init__(self, timeout: float, on_expiry: Callable[[], object]) -> None:
        self.expired = False
        self._timeout = timeout
        self._deadline = math.inf
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._watch, args=(on_expiry,), name="watchdog", daemon=True).start()

    def arm(self, timeout: float) -> None:
        self._deadline = monotonic() + timeout
        if timeout < self._timeout:
            self._wake.set()

    def disarm(self) -> None:
        self._deadline = math.inf

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _watch(self, on_expiry: Callable[[], object]) -> None:
        while not self._stopped:
            left = self._deadline - monotonic()
            if left <= 0:
                self.expired = True
                on_expiry()
                return
            if self._wake.wait(min(left, self._timeout, _LONGEST_SLEEP)):
                self._wake.clear()
