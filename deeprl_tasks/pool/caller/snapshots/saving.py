"""Takes a snapshot of a pool, or captures: single tasks in mid-episode, as bytes."""

from collections.abc import Sequence
from typing import Any

from deeprl_tasks.common.notices import logger, notice
from deeprl_tasks.errors import NotReady, SnapshotError
from deeprl_tasks.pool.caller.guard import Purpose
from deeprl_tasks.pool.caller.health import NEEDS_RESET, Status
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.sampling import ActionSampler
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.caller.snapshots import codec, files, format
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.packed import unpack


def take(scheduler: Scheduler, sampler: ActionSampler) -> dict[str, Any]:
    """The pool as a tree of plain data."""
    if scheduler.log.files.evaluating:
        raise NotReady("The pool is in the middle of an evaluation. Save it before or after that.")
    with scheduler.guard.at_rest():
        return _tree(scheduler, sampler)


def _tree(scheduler: Scheduler, sampler: ActionSampler) -> dict[str, Any]:
    table = scheduler.table
    encoded = [_encoded_task(table, *each) for each in enumerate(_task_trees(scheduler, table.tasks))]
    reset_infos = [_plain_items(table.reset_infos.get(task)) for task in table.tasks]
    for task in scheduler.health.restarted:  # no step of the loading pool will say so
        reset_infos[task]["restarted"] = True
    return {
        "names": [table.specs[task].name for task in table.tasks],
        "tasks": encoded,
        "reset_infos": reset_infos,
        "finished": [task for task in table.tasks if scheduler.guard.status(task) is Status.FINISHED],
        "seeds": {
            "latest": table.seeds.latest,
            "owed": table.seeds.unused,
            "evaluations": table.seeds.evaluations,
        },
        "rollouts": table.rollouts,
        "sampler": sampler.generator,
        "log": scheduler.log.position(),
        "undelivered": list(map(_encoded_rollout, scheduler.guard.undelivered)),
    }


def capture(scheduler: Scheduler, tasks: Sequence[int]) -> list[bytes]:
    table, captures = scheduler.table, []
    for task, tree in zip(tasks, _task_trees(scheduler, tasks), strict=True):
        who = f"Task {task} ({table.name_of(task)})"
        if "state" not in tree:
            raise NotReady(f"{who} {NEEDS_RESET[Status.NEVER_RESET]}. Call reset() before capture().")
        if "unsaved" in tree:
            raise SnapshotError(f"{who} cannot be captured: {tree['unsaved']}.", task)
        tree["finished"] = scheduler.guard.status(task) is Status.FINISHED
        tree["reset_info"] = _plain_items(table.reset_infos.get(task))
        captures.append(files.seal_capture(_encoded_task(table, task, tree)))
    return captures


def _task_trees(scheduler: Scheduler, tasks: Sequence[int]) -> list[dict[str, Any]]:
    if any(scheduler.guard.status(task) is Status.UNKNOWN for task in tasks):
        raise NotReady(
            f"A task {NEEDS_RESET[Status.UNKNOWN]}, so there is nothing exact to save. Call reset() first."
        )
    trees, failures = trees_of(scheduler, tasks, for_file=True)
    scheduler.table.raise_first(failures)
    return [trees[task] for task in tasks]


def trees_of(
    scheduler: Scheduler, tasks: Sequence[int], for_file: bool = False
) -> tuple[dict[int, dict[str, Any]], list[Failure]]:
    """The record of each task, and the failures of those that have none."""
    table, reply = scheduler.table, scheduler.call(scheduler.dispatcher.save, tasks, tasks, Purpose.INSPECT)
    trees = {task: format.tree_of(reply.values[task], for_file) for task in sorted(reply.values)}
    for task, tree in trees.items():
        tree["options"] = pickling.load_options(table.options[task])
        if "state" in tree:
            restarted = task in scheduler.health.restarted
            tree["carry"] = scheduler.carries.saved(task, scheduler.buffers, restarted)
    return trees, reply.failures


def _encoded_rollout(undelivered: Undelivered) -> bytes:
    try:
        return codec.encode(undelivered.saved())
    except codec.NotPlainData as error:
        raise SnapshotError(
            f"A rollout under way cannot be saved: {error}. Its states, actions, extras and infos may hold "
            "only numbers, text, and arrays, lists and dicts of these. With ahead=0, none is under way."
        ) from None


def _encoded_task(table: TaskTable, task: int, tree: dict[str, Any]) -> bytes:
    who = f"Task {task} ({table.name_of(task)})"
    if "unsaved" in tree:
        logger.warning("%s will not come back from this snapshot: %s.", who, tree["unsaved"])
    try:
        return codec.encode(tree)
    except codec.NotPlainData as error:
        raise SnapshotError(
            f"{who} cannot be saved: {error}. Its state, options and changes may hold only numbers, text, "
            "bytes, numpy arrays, and lists, tuples, sets and dicts of these. To give it another object, "
            "call a method that builds the object from such values.",
            task,
        ) from None


def _plain_items(packed_info: bytes | None) -> dict[Any, Any]:
    """A reset info, less what a snapshot cannot hold. No later step depends on it."""
    plain = {}
    for key, value in unpack(packed_info or b"").items():
        try:
            codec.encode((key, value))
        except codec.NotPlainData as error:
            notice(f"Snapshots leave {key!r} out of the reset infos: {error}.")
            continue
        plain[key] = value
    return plain
