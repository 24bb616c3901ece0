"""The clock for timeouts, which leaves out the time in which a scheduler had suspended the job."""

import time

_SLACK_SECONDS = 0.05


class Stopwatch:
    """No clock stops with a process, so this one is read often, and counts only a little of a long gap."""

    def __init__(self) -> None:
        self._signs: object = None
        self._seconds = self._last_read = 0.0

    def read(self, *signs: object, every: float = _SLACK_SECONDS) -> float:
        """The seconds since the first reading with these ``signs``. Read it ``every`` so many seconds."""
        now = time.monotonic()
        gap = min(now - self._last_read, every + _SLACK_SECONDS)
        self._seconds = self._seconds + gap if signs == self._signs else 0.0
        self._signs, self._last_read = signs, now
        return self._seconds
