"""A worker's counters, which its caller can read at any time to see which task is slow or has crashed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Reply

#: A buffer of 64-bit integers. `RUNNING` is the task that is running, or `IDLE`. `TICK` changes whenever
#: the same task starts on something new. The caller sets `STOPPED` to the ticket of a rollout that it drops.
Progress: TypeAlias = Any
RUNNING, TICK, STOPPED = range(3)
IDLE = -1
#: A tick that says the time is no task's, as when an interpreter starts. Timeouts are lenient with it.
LOADING = 0


@contextmanager
def running(progress: Progress, reply: Reply[Any], task: int, activity: str) -> Iterator[None]:
    """Tell the caller which task runs, and put its exception, if any, into ``reply``."""
    progress[RUNNING] = task
    progress[TICK] += 1
    try:
        yield
    except BaseException as error:
        reply.fail(Failure.caught(task, activity, error))
