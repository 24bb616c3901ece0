"""A reset in the caller, from its arguments to its states.

The dispatcher records it as the replies come, which uses up the seeds and keeps the options. If a task fails
in it, ``Recovery.retry`` sends it again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from deeprl_tasks.pool.caller.guard import Purpose
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.protocol.messages import Reset

T = TypeVar("T")


def start(
    scheduler: Scheduler,
    tasks: Sequence[int],
    seeds: dict[int, int | None],
    options: dict[int, bytes],
    new_game: bool,
    deliver: Callable[[], T],
) -> Callable[[], T]:
    """Send the reset, and return the function that waits for it and returns ``deliver()``."""

    def finish(reset: Reset) -> T:
        _finish(scheduler, reset)
        return deliver()

    # The request is made only once lost tasks have been rebuilt, since that gives them new seeds.
    request = partial(_request, scheduler, tasks, seeds, options, new_game)
    return scheduler.start(request, finish, tasks, Purpose.RESET)


def start_anew(scheduler: Scheduler, tasks: list[int]) -> None:
    """Within a call: build these tasks anew, and reset them."""
    scheduler.recovery.rebuild(tasks, scheduler.transport.shares)
    scheduler.dispatcher.start(reset := _request(scheduler, tasks, {}, {}, new_game=True))
    _finish(scheduler, reset)


def _request(
    scheduler: Scheduler,
    tasks: Sequence[int],
    seeds: dict[int, int | None],
    options: dict[int, bytes],
    new_game: bool,
) -> Reset:
    scheduler.guard.drop_undelivered()
    return scheduler.table.reset_request(tasks, seeds, options, new_game)


def _finish(scheduler: Scheduler, reset: Reset) -> None:
    spaces = scheduler.ask(reset, started=True).values
    scheduler.carries.note_reset(reset.tasks)
    scheduler.health.set_status(reset.tasks, Status.READY)
    if scheduler.transport.buffers is None and spaces:  # tasks that declare no space have now shown it
        scheduler.attach(spaces[min(spaces)])
