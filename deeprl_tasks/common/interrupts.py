"""Putting off Ctrl-C for a moment, while something is opened and handed to whatever will close it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C in this block takes effect at its end. A second one does so at once.

    Blocking the signal would not do: another thread would take it, and Python would still raise here.
    """
    handler: Any = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred: list[Any] = []

    def defer(*arguments: Any) -> None:
        if deferred:
            handler(*deferred.pop())
        else:
            deferred.append(arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(*deferred.pop())
