"""Ctrl-C and SIGTERM as a request to stop after the step that is under way."""

import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Self

from deeprl_tasks.testing.alarms import signal_later

_GRACE_SECONDS = 2.0


class StopRequest:
    """While this is entered, the first signal only sets ``signal``.

    Unless ``heard`` is called within the grace time, as when a task hangs, KeyboardInterrupt follows.
    Further signals wait for that time too, since ``timeout`` and schedulers send several at once.
    """

    def __init__(self) -> None:
        self.signal: str | None = None
        self._deadline = 0.0
        self._reminder: threading.Timer | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._handlers.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *exception: object) -> None:
        self.heard()
        self._handlers.close()

    def heard(self) -> None:
        """The work has stopped, and tidying up may take its time."""
        if self._reminder is not None:
            self._reminder.cancel()

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.signal is None:
            self._deadline = time.monotonic() + _GRACE_SECONDS
            self.signal = signal.Signals(number).name
            self._reminder = signal_later(_GRACE_SECONDS + 0.1, number)
        elif time.monotonic() >= self._deadline:
            self._deadline = time.monotonic() + _GRACE_SECONDS
            raise KeyboardInterrupt
