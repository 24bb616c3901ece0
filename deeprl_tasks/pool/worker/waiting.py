"""Notices tasks that mostly wait, for which sharing a process costs throughput."""

import time
from collections.abc import Callable, Sequence

import psutil

from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.worker.batch import Batch

HINT = (
    "These tasks spend most of each step waiting, not computing, and those in one process wait in turn. "
    "Pass processes=num_workers to let them wait at the same time."
)

_ENOUGH_SECONDS = 0.1
_ENOUGH_STEPS = 50


class WaitingWatch:
    """Takes a batch's first steps and times them. Then it gives the hint if needed, and calls ``finish``."""

    def __init__(self, batch: Batch, finish: Callable[[], None]) -> None:
        self._batch, self._finish = batch, finish
        self._process = psutil.Process()
        self._wall = self._busy = 0.0
        self._steps = self._task_steps = self._sleeps = 0

    def step(self, rows: Sequence[int] | None, actions: Actions) -> None:
        sleeps = self._process.num_ctx_switches().voluntary
        wall, busy = time.perf_counter(), time.process_time()
        self._batch.engine.step(rows, actions)
        self._wall += time.perf_counter() - wall
        self._busy += time.process_time() - busy
        self._sleeps += self._process.num_ctx_switches().voluntary - sleeps
        self._steps += 1
        self._task_steps += len(actions)
        # One step is too few to judge by, since the first often loads something.
        if self._steps >= _ENOUGH_STEPS or (self._steps >= 3 and self._wall >= _ENOUGH_SECONDS):
            self._finish()
            # On a crowded machine wall time exceeds CPU time too, but then the process does not go to sleep.
            if self._busy < self._wall / 2 and self._sleeps >= self._task_steps * 0.9:
                self._batch.out.reply.notices.append(HINT)
