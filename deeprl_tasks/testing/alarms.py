"""Getting the main thread out of code that hangs."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Not SIGALRM, which test runners use for their own time limits.
_ALARM = getattr(signal, "SIGVTALRM", None)


class AlarmTimeout(BaseException):
    """Raised by ``alarm``. It is no ``Exception``, so that the code that hangs does not catch it."""


def signal_later(seconds: float, number: int) -> threading.Timer:
    """Have the main thread run its handler for this signal, unless the timer is cancelled first."""

    def send() -> None:
        if hasattr(signal, "pthread_kill"):  # this also ends a blocking system call
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            _thread.interrupt_main(signal.Signals(number))

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), send)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Raise ``AlarmTimeout`` in a block that takes longer. Does nothing on Windows or off the main thread."""
    if _ALARM is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> NoReturn:
        raise AlarmTimeout

    previous = signal.signal(_ALARM, ring)
    timer = signal_later(seconds, _ALARM)
    try:
        yield
    finally:
        try:
            timer.cancel()
            timer.join()  # a signal that came after the handler had gone would end the program
        finally:
            signal.signal(_ALARM, signal.SIG_DFL if previous is None else previous)
