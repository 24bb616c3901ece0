"""Puts saved tasks in the place of present ones, in two phases, so that a refusal changes nothing.

First the workers stage the saved tasks beside the present ones, and say which did not come back. Only then
are they told to commit. Loading a snapshot and restoring captures both go this way.
"""

from deeprl_tasks.errors import SnapshotError, TaskError
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol.messages import Commit, Mismatch, Reply, Stage

_ONE_PROCESS = (
    "The pool is as it was. A load builds new tasks while the present ones are still open. If the simulator "
    "can be open only once in a process, that cannot work with processes=0; give each task a process."
)


def replace_tasks(
    scheduler: Scheduler, stage: Stage, strict: bool, advice: str
) -> dict[int, Mismatch] | TaskError:
    """Within a call: returns the tasks that did not come back, or the error that refuses it all.

    Unless it is refused, the caller must go on to ``Dispatcher.adopt``.
    """
    table, transport, damaged = scheduler.table, scheduler.transport, scheduler.health.damaged
    staged = scheduler.ask(stage)
    # A constructor may have failed because its simulator can be open only once in a process.
    failed = [failure.index for failure in staged.failures if not failure.lost]
    retried = transport.shares_of(failed) if transport.settings.processes != 0 else []
    retried = [share for share in retried if all(task in stage.saved for task in share)]
    for share in retried:
        staged.failures = [failure for failure in staged.failures if failure.index not in share]
        damaged.update(share)
        staged.add(_stage_in_new_worker(scheduler, stage.only(share), share))

    refused = bool(staged.failures or (strict and staged.values))
    if refused:
        for share in retried:
            transport.put_back(share)
            damaged.difference_update(share)
    else:
        damaged.update(stage.tasks)
    accepted = {task: not refused and task not in staged.values for task in stage.tasks}
    table.raise_first(scheduler.ask(Commit(stage.tasks, accepted)).failures)
    transport.dismiss_set_aside()
    return _refusal(table, staged, transport.settings.processes == 0, advice) if refused else staged.values


def refusal_of(table: TaskTable, mismatches: dict[int, Mismatch], advice: str) -> SnapshotError:
    task, *others = sorted(mismatches)
    return SnapshotError.from_fields(
        f"Task {task} ({table.name_of(task)}) does not come back: {mismatches[task].reason}."
        + (f" Nor do tasks {others}." if others else ""),
        task,
        advice=f"The pool is as it was. {advice}".strip(),
    )


def _stage_in_new_worker(scheduler: Scheduler, stage: Stage, share: range) -> Reply[Mismatch]:
    scheduler.transport.set_aside(share)
    if failures := scheduler.builder.rebuild(share, share):
        return Reply(failures=failures)
    return scheduler.transport.ask(Stage(share, stage.saved, {}, use_present=True))


def _refusal(table: TaskTable, staged: Reply[Mismatch], one_process: bool, advice: str) -> TaskError:
    if staged.failures:
        return table.error(staged.failures[0], _ONE_PROCESS if one_process else "")
    return refusal_of(table, staged.values, advice)
