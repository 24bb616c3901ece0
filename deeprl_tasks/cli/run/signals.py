"""Ctrl-C and SIGTERM as a request to stop after the step that is under way."""

import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Self

from deeprl_tasks.cli.options import STOP_SIGNALS
from deeprl_tasks.testing.alarms import signal_later

_GRACE_SECONDS = 2.0


class StopRequest:
    """Inside this context, the first signal only sets ``signal``, for the loop to check.

    If the loop does not ``acknowledge`` it within two seconds, as when a task hangs, KeyboardInterrupt is
    raised. Further signals in that time are ignored, since ``timeout`` and schedulers send several at once.
    """

    def __init__(self) -> None:
        self.signal: str | None = None
        self._deadline = 0.0
        self._reminder: threading.Timer | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            self._handlers.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *exception: object) -> None:
        self.acknowledge()
        self._handlers.close()

    def acknowledge(self) -> None:
        """Say that the loop has stopped, so that no KeyboardInterrupt breaks into the clean-up."""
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
