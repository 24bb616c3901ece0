"""Lends a pool to an evaluation: its tasks are saved, play other episodes, and are then put back.

What is saved stays in memory, so it need not be plain data. A task that does not come back goes on as after
a restart: its next step ends its episode as truncated, and the episode after that has a new seed.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.caller.checkpoints import StateCopy
from deeprl_tasks.pool.caller.guard import Purpose
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.caller.snapshots import loading, saving
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import INSIDE_EVALUATE, Access, Operation


@contextmanager
def evaluating(scheduler: Scheduler, given: Sequence[int | None]) -> Iterator[list[int]]:
    """Gives the seeds that the block's first reset will use. ``given`` are those that the caller chose."""
    table, guard, health, files = scheduler.table, scheduler.guard, scheduler.health, scheduler.log.files
    with guard.at_rest():
        tasks = _SavedTasks(scheduler)
        kept = table.seeds, table.rollouts, table.restores, table.sampler, dict(health.restarts)
        collected, mode, nested = (guard.stream, guard.undelivered), table.autoreset, files.evaluation_start
        try:
            guard.stream, guard.undelivered, files.evaluating = None, deque(), True
            table.seeds = table.seeds.for_evaluation(given)
            table.seed_sampler()
            _switch(scheduler, True, AutoresetMode.SAME_STEP)
            yield list(table.seeds.latest)
        finally:
            try:
                try:
                    with interrupts_deferred():
                        _switch(scheduler, bool(nested), mode)
                except BaseException:  # or the normalisers in the tasks could stay frozen
                    _switch(scheduler, bool(nested), mode)
                    raise
                health.set_status(table.tasks, Status.UNKNOWN)  # until they are back
                table.seeds = kept[0]
                tasks.put_back()
            finally:
                table.seeds, table.rollouts, table.restores, table.sampler, health.restarts = kept
                (guard.stream, guard.undelivered), files.evaluation_start = collected, nested


def _switch(scheduler: Scheduler, inside: bool, mode: AutoresetMode) -> None:
    table = scheduler.table
    # As a lasting change, this also reaches a task that is rebuilt or replayed meanwhile.
    request = Access(table.tasks, Operation("set", INSIDE_EVALUATE, pickling.dump_data(inside), lasting=True))
    table.raise_first(scheduler.guard.call(scheduler.ask, request, table.tasks, Purpose.RESET).failures)
    if mode is not table.autoreset:
        scheduler.configure({}, mode)


class _SavedTasks:
    """All tasks of a pool as they are now, as far as they can be saved."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, table, restarted = scheduler, scheduler.table, scheduler.health.restarted
        scheduler.guard.admit(table.tasks, Purpose.INSPECT)
        self._statuses = {task: scheduler.guard.status(task) for task in table.tasks}
        wanted = [
            task
            for task, status in self._statuses.items()
            # A task that has not begun comes back by being built anew, which is too much to ask of a server.
            if not (status is Status.NEVER_RESET and table.specs[task].waits)
            and status is not Status.UNKNOWN
            and task not in restarted
        ]
        self._trees, failures = saving.trees_of(scheduler, wanted) if wanted else ({}, [])
        #: Why each of the tasks that do not come back does not.
        self._problems = {failure.index: f"it {failure.problem}" for failure in failures}
        buffers, shown = scheduler.transport.buffers, scheduler.dispatcher.shown
        #: The states that the caller got last.
        self._shown = [
            column.copy() for column in (shown.columns if shown else buffers.states if buffers else ())
        ]

    def put_back(self) -> None:
        scheduler, trees, problems = self._scheduler, self._trees, self._problems
        try:
            if trees:
                loading.replace_tasks(scheduler, list(trees), trees, self._note, strict=False, in_place=True)
        except TaskError as error:
            problems |= dict.fromkeys(trees, str(error).splitlines()[0])
        lost = [task for task in self._statuses if task in problems or task not in trees]
        scheduler.guard.call(self._go_on_without, lost, (), Purpose.RESET)

    def _note(self, mismatches: dict[int, Any]) -> None:
        self._problems |= {task: mismatch.reason for task, mismatch in mismatches.items()}

    def _go_on_without(self, lost: list[int]) -> None:
        scheduler, statuses = self._scheduler, self._statuses
        table, dispatcher = scheduler.table, scheduler.dispatcher
        for task, status in statuses.items():
            scheduler.health.set_status([task], status)
        begun = [task for task in lost if statuses[task] is not Status.NEVER_RESET]
        for task in begun:
            table.seeds.renew(task)
            if problem := self._problems.get(task):
                notice(f"{table.name_of(task)} starts a new episode after each evaluation: {problem}.")
        if not (begun and self._shown):
            return
        for column, shown in zip(scheduler.buffers.states, self._shown, strict=True):
            column[begun] = shown[begun]
        if dispatcher.shown is None:  # so far no task could be restarted
            dispatcher.shown = StateCopy(table.tasks)
            dispatcher.shown.follow(scheduler.buffers)
        scheduler.show(begun)
        scheduler.recovery.write_results(
            {task for task in begun if statuses[task] in (Status.READY, Status.AHEAD)}
        )
