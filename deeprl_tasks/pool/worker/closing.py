"""Closes a worker's tasks so that one which hangs does not keep the others open.

They close in turn in the main thread, since graphics contexts and databases belong to the thread that made
them. A close that is overdue is interrupted, and if that does not end it, another thread closes the rest.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from deeprl_tasks.common.notices import logger
from deeprl_tasks.common.orphans import INTERRUPT_SIGNAL
from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.pool.protocol.failures import GivenUp
from deeprl_tasks.pool.protocol.progress import IDLE, RUNNING, Progress

#: Beyond ``close_timeout``, how long a worker needs to get past a task that hangs.
EXTRA_SECONDS = 1.0


def close_in_turn(
    tasks: deque[int],
    close: Callable[[int], None],
    progress: Progress,
    limit: float,
    ask_for_time: Callable[[float], None],
) -> None:
    """Call ``close`` for each of ``tasks``. ``ask_for_time`` keeps the guardian from ending this process."""
    finished, thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        clock, overdue = Stopwatch(), None
        while not finished.wait(0.05):
            seconds = clock.read(len(tasks))
            ask_for_time(limit + EXTRA_SECONDS)
            if seconds > limit and overdue != len(tasks):
                overdue = len(tasks)
                logger.warning("Task %d did not close in time. Raise close_timeout.", progress[RUNNING])
                if INTERRUPT_SIGNAL and thread == threading.main_thread().ident:
                    signal.pthread_kill(thread, INTERRUPT_SIGNAL)
            elif seconds > limit + EXTRA_SECONDS / 2:
                others = tasks.copy()
                tasks.clear()
                close_in_turn(others, close, progress, limit, ask_for_time)
                progress[RUNNING] = IDLE
                os._exit(1)

    ask_for_time(limit + EXTRA_SECONDS)
    watcher = threading.Thread(target=watch, name="closing", daemon=True)
    with suppress(RuntimeError):  # the system allows no more threads
        watcher.start()
    try:
        while tasks:
            with suppress(GivenUp):
                close(tasks.popleft())
                progress[RUNNING] = IDLE
    finally:
        finished.set()
        if watcher.is_alive():
            watcher.join()


def accept_interrupts(progress: Progress) -> None:
    """Have ``INTERRUPT_SIGNAL`` raise ``GivenUp`` in whatever task is running."""

    def give_up(number: int, frame: object) -> None:
        if progress[RUNNING] != IDLE:
            progress[RUNNING] = IDLE
            raise GivenUp

    if INTERRUPT_SIGNAL:
        signal.signal(INTERRUPT_SIGNAL, give_up)
