"""Captures: a task in mid-episode as bytes, which can be restored into any task of the same kind."""

from collections.abc import Sequence
from typing import Any

from deeprl_tasks.errors import NotReady, SnapshotError, TaskError
from deeprl_tasks.pool.caller.health import NEEDS_RESET, Status
from deeprl_tasks.pool.caller.scheduler import Purpose, Scheduler
from deeprl_tasks.pool.caller.snapshots import caller, files, format, loading
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.pool.protocol.messages import Mismatch, Operation, Reseed, Stage
from deeprl_tasks.pool.protocol.packed import pack_info
from deeprl_tasks.tasks.state.options import difference


def capture(scheduler: Scheduler, tasks: Sequence[int]) -> list[bytes]:
    table, captures = scheduler.table, []
    for task, tree in zip(tasks, caller.task_trees(scheduler, tasks), strict=True):
        who = f"Task {task} ({table.name_of(task)})"
        if "state" not in tree:
            raise NotReady(f"{who} {NEEDS_RESET[Status.NEVER_RESET]}. Call reset() before capture().")
        if "unsaved" in tree:
            raise SnapshotError(f"{who} cannot be captured: {tree['unsaved']}.", task)
        tree["finished"] = scheduler.status(task) is Status.FINISHED
        tree["reset_info"] = caller.plain_items(table.reset_infos.get(task))
        captures.append(files.seal_capture(caller.encoded_task(table, task, tree)))
    return captures


def restore(scheduler: Scheduler, captures: dict[int, bytes], seeds: dict[int, int]) -> Any:
    """Restore each task's capture, give some tasks new random numbers, and return the states."""
    table, tasks = scheduler.table, list(captures)
    opened = {each: files.unseal_capture(each) for each in set(captures.values())}
    trees = {task: opened[each] for task, each in captures.items()}
    differences = {task: difference(trees[task]["identity"], table.specs[task].identity) for task in tasks}
    if mismatches := {task: Mismatch(how) for task, how in differences.items() if how}:
        raise loading.refusal_of(table, mismatches, "Restore a capture of the same kind of task.")
    saved = format.saved_tasks(trees, table)

    def replace(_: None) -> Any:
        if scheduler.transport.buffers is None:
            scheduler.attach(space_like(trees[tasks[0]]["state"]))
        present = scheduler.dispatcher.history.up_to_now(dict.fromkeys(tasks, b""), None)
        missing = {task: _missing_changes(present[task].changes, saved[task].all_changes) for task in tasks}
        in_place = {task: changes for task, changes in missing.items() if changes is not None}
        if refusal := loading.replace_tasks(scheduler, Stage(tasks, saved, in_place), True, ""):
            return refusal
        scheduler.drop_undelivered()
        for task, tree in trees.items():
            scheduler.carries.load(task, tree)
            table.options[task] = pickling.dump_options(tree["options"])
            table.note_reset_infos([(task, pack_info(tree["reset_info"]))])
            table.seeds.used(task)  # or its next reset would part from the original's
            scheduler.health.set_status([task], Status.FINISHED if tree["finished"] else Status.READY)
        table.restores += 1
        scheduler.dispatcher.adopt(saved)
        # Starting a video again also ends the one of the abandoned episode.
        table.raise_first(scheduler.builder.reapply(tasks))
        if seeds:
            table.raise_first(scheduler.ask(Reseed(list(seeds), seeds)).failures)
        return scheduler.states(tasks)

    result = scheduler.call(replace, None, tasks, Purpose.RESET)
    if isinstance(result, TaskError):
        raise result
    return result


def _missing_changes(present: list[Operation], wanted: list[Operation]) -> list[Operation] | None:
    """The ``wanted`` changes that a task with the ``present`` ones lacks. None if it must be built anew."""
    pairs = enumerate(zip(present, wanted, strict=False))
    common = next((place for place, (one, other) in pairs if one != other), min(len(present), len(wanted)))
    extra, missing = present[common:], wanted[common:]
    # A change cannot be undone, but a value can be overwritten before any call reads it.
    only_values = all(change.kind == "set" for change in (*extra, *missing))
    overwritten = {change.name for change in extra} <= {change.name for change in missing}
    return missing if not extra or (only_values and overwritten) else None
