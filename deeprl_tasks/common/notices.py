"""Things that the user should hear once, however many tasks or workers run into them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("deeprl_tasks")

_given: set[str] = set()
_held: ContextVar[list[str] | None] = ContextVar("held_notices", default=None)


def notice(message: str) -> None:
    """Log ``message`` as a warning, unless this process has done so before."""
    held = _held.get()
    if held is not None:
        held.append(message)
    elif message not in _given:
        _given.add(message)
        logger.warning(message)


def remark(message: str) -> None:
    """Log ``message`` at the level INFO, unless this process has done so before."""
    if message not in _given and logger.isEnabledFor(logging.INFO):
        _given.add(message)
        logger.info(message)


@contextmanager
def holding_notices() -> Iterator[list[str]]:
    """Collect notices instead of logging them, so that a worker can pass them to its parent."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
