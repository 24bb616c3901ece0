"""Notices tasks that mostly wait, for which sharing a process costs throughput."""

import time
from collections.abc import Callable, Sequence

import psutil

from deeprl_tasks.common.notices import logger, notice
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.protocol import Reply

HINT = (
    "These tasks spend most of each step waiting, not computing, and those in one process wait in turn. "
    "Pass processes=num_workers to let them wait at the same time."
)

_ENOUGH_SECONDS = 0.1
_ENOUGH_STEPS = 50


def pass_on(message: str) -> None:
    """Log a worker's notice. The hint is for each pool; the others are once for the whole program."""
    (logger.warning if message == HINT else notice)(message)


class WaitingWatch:
    """Times a worker's first steps."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._wall = self._busy = 0.0
        self._steps = self._task_steps = self._sleeps = 0

    @property
    def finished(self) -> bool:
        # Not one step alone: the first often loads something.
        return self._steps >= _ENOUGH_STEPS or (self._steps >= 3 and self._wall >= _ENOUGH_SECONDS)

    @property
    def mostly_waiting(self) -> bool:
        # On a crowded machine wall time exceeds CPU time too, but then the process does not go to sleep.
        return self._busy < self._wall / 2 and self._sleeps >= self._task_steps * 0.9

    def timed(self, step: Callable[..., Reply], tasks: Sequence[int] | None, actions: Actions) -> Reply:
        sleeps = self._process.num_ctx_switches().voluntary
        wall, busy = time.perf_counter(), time.process_time()
        reply = step(tasks, actions)
        self._wall += time.perf_counter() - wall
        self._busy += time.process_time() - busy
        self._sleeps += self._process.num_ctx_switches().voluntary - sleeps
        self._steps += 1
        self._task_steps += len(actions)
        return reply
