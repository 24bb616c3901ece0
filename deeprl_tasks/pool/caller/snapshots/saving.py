"""Takes a snapshot of a pool, or captures: single tasks in mid-episode, as bytes."""

from collections.abc import Sequence
from typing import Any

from deeprl_tasks.common.notices import logger, notice
from deeprl_tasks.errors import NotReady, SnapshotError
from deeprl_tasks.pool.caller.health import NEEDS_RESET, Status
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.caller.snapshots import codec, files, format
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.packed import unpack

_FOR_ROLLOUTS = (
    "Its states, actions, extras and infos may hold only numbers, text, and arrays, lists and dicts of "
    "these. With ahead=0, none is under way."
)
_FOR_TASKS = (
    "Its state, options and changes may hold only numbers, text, bytes, numpy arrays, and lists, tuples, "
    "sets and dicts of these. To give it another object, call a method that builds it from such values."
)


def take(scheduler: Scheduler) -> dict[str, Any]:
    """The pool as a tree of plain data."""
    table, seeds = scheduler.table, scheduler.table.seeds
    if scheduler.log.files.evaluating:
        raise NotReady("The pool is in the middle of an evaluation. Save it before or after that.")
    with scheduler.guard.at_rest():
        trees = _trees_for_file(scheduler, table.tasks)
        reset_infos = [tree.pop("reset_info") for tree in trees.values()]
        for task in table.health.restarted:  # no step of the loading pool will say so
            reset_infos[task]["restarted"] = True
        for task, tree in trees.items():
            if "unsaved" in tree:
                logger.warning(
                    "%s will not come back from this snapshot: %s.", table.title(task), tree["unsaved"]
                )
        rollouts = (each.saved() for each in scheduler.guard.undelivered)
        return {
            "names": list(map(table.name_of, table.tasks)),
            "tasks": [_encoded(tree, table.title(task), _FOR_TASKS, task) for task, tree in trees.items()],
            "reset_infos": reset_infos,
            "finished": [task for task, tree in trees.items() if tree["finished"]],
            "seeds": {"latest": seeds.latest, "owed": seeds.unused, "evaluations": seeds.evaluations},
            "rollouts": table.rollouts,
            "sampler": table.sampler,
            "log": scheduler.log.position(),
            "undelivered": [_encoded(each, "A rollout under way", _FOR_ROLLOUTS) for each in rollouts],
        }


def capture(scheduler: Scheduler, tasks: Sequence[int]) -> list[bytes]:
    captures = []
    for task, tree in _trees_for_file(scheduler, tasks).items():
        who = scheduler.table.title(task)
        if "state" not in tree:
            raise NotReady(f"{who} {NEEDS_RESET[Status.NEVER_RESET]}. Call reset() before capture().")
        if "unsaved" in tree:
            raise SnapshotError(f"{who} cannot be captured: {tree['unsaved']}.", task)
        captures.append(files.seal_capture(_encoded(tree, who, _FOR_TASKS, task)))
    return captures


def _trees_for_file(scheduler: Scheduler, tasks: Sequence[int]) -> dict[int, dict[str, Any]]:
    if Status.UNKNOWN in map(scheduler.guard.status, tasks):
        raise NotReady(
            f"A task {NEEDS_RESET[Status.UNKNOWN]}, so there is nothing exact to save. Call reset() first."
        )
    trees, failures = trees_of(scheduler, tasks, for_file=True)
    scheduler.table.raise_first(failures)
    return trees


def trees_of(
    scheduler: Scheduler, tasks: Sequence[int], for_file: bool = False
) -> tuple[dict[int, dict[str, Any]], list[Failure]]:
    """The record of each task, and the failures of those that have none."""
    table, reply = scheduler.table, scheduler.guard.call(scheduler.dispatcher.save, tasks, tasks)
    trees = {task: format.tree_of(reply.values[task], for_file) for task in tasks if task in reply.values}
    for task, tree in trees.items():
        info = unpack(table.reset_infos.get(task, b""))
        tree["reset_info"] = dict(filter(_is_plain, info.items())) if for_file else info
        tree["finished"] = scheduler.guard.status(task) is Status.FINISHED
        tree["options"] = pickling.load_options(table.options[task])
        if "state" in tree:
            tree["carry"] = scheduler.carries.saved(task, scheduler.buffers)
    return trees, reply.failures


def _encoded(tree: Any, who: str, advice: str, *task: int) -> bytes:
    try:
        return codec.encode(tree)
    except codec.NotPlainData as error:
        raise SnapshotError(f"{who} cannot be saved: {error}. {advice}", *task) from None


def _is_plain(item: tuple[Any, Any]) -> bool:
    """Whether a snapshot can hold this item of a reset info. No later step depends on it."""
    try:
        codec.encode(item)
    except codec.NotPlainData as error:
        notice(f"Snapshots leave {item[0]!r} out of the reset infos: {error}.")
        return False
    return True
