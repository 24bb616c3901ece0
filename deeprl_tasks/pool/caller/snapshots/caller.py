"""Takes a snapshot of a pool, and loads one in two phases, so that a failed load changes nothing."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from deeprl_tasks.common.notices import logger, notice
from deeprl_tasks.errors import NotReady, SnapshotError, TaskError
from deeprl_tasks.pool.caller.health import NEEDS_RESET, Status
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.sampling import ActionSampler
from deeprl_tasks.pool.caller.scheduler import Purpose, Scheduler
from deeprl_tasks.pool.caller.snapshots import codec, format, loading
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.pool.protocol.messages import Mismatch, SavedTask, Stage
from deeprl_tasks.pool.protocol.packed import pack_info, unpack

_NOT_STRICT = "Pass strict=False to start such tasks anew."


def take(scheduler: Scheduler, sampler: ActionSampler) -> dict[str, Any]:
    """The pool as a tree of plain data."""
    with scheduler.stream.at_rest() if scheduler.stream else nullcontext():
        return _tree(scheduler, sampler)


def _tree(scheduler: Scheduler, sampler: ActionSampler) -> dict[str, Any]:
    table = scheduler.table
    encoded = [encoded_task(table, *each) for each in enumerate(task_trees(scheduler, table.tasks))]
    reset_infos = [plain_items(table.reset_infos.get(task)) for task in table.tasks]
    for task in scheduler.health.restarted:  # no step of the loading pool will say so
        reset_infos[task]["restarted"] = True
    return {
        "names": [table.specs[task].name for task in table.tasks],
        "tasks": encoded,
        "reset_infos": reset_infos,
        "finished": [task for task in table.tasks if scheduler.status(task) is Status.FINISHED],
        "seeds": {"latest": table.seeds.latest, "owed": table.seeds.unused},
        "rollouts": table.rollouts,
        "sampler": sampler.generator,
        "log": scheduler.log.position(),
        "undelivered": list(map(_encoded_rollout, scheduler.undelivered)),
    }


def task_trees(scheduler: Scheduler, tasks: Sequence[int]) -> list[dict[str, Any]]:
    table = scheduler.table
    if any(scheduler.status(task) is Status.UNKNOWN for task in tasks):
        raise NotReady(
            f"A task {NEEDS_RESET[Status.UNKNOWN]}, so there is nothing exact to save. Call reset() first."
        )
    reply = scheduler.call(scheduler.dispatcher.save, tasks, tasks, Purpose.INSPECT)
    table.raise_first(reply.failures)
    trees = [format.tree_of(reply.values[task]) for task in tasks]
    for task, tree in zip(tasks, trees, strict=True):
        tree["options"] = pickling.load_options(table.options[task])
        if "state" in tree:
            restarted = task in scheduler.health.restarted
            tree["carry"] = scheduler.carries.saved(task, scheduler.buffers, restarted)
    return trees


def _encoded_rollout(undelivered: Undelivered) -> bytes:
    try:
        return codec.encode(undelivered.saved())
    except codec.NotPlainData as error:
        raise SnapshotError(
            f"A rollout under way cannot be saved: {error}. Its states, actions and extras may hold only "
            "numbers, text and arrays of these. With ahead=0, none is under way."
        ) from None


def load(scheduler: Scheduler, sampler: ActionSampler, snapshot: Mapping[str, Any], strict: bool) -> Any:
    """Go back to what ``take`` gave, and return the tasks' states."""
    table = scheduler.table
    if len(snapshot["tasks"]) != len(table.tasks):
        raise SnapshotError(
            f"The snapshot has {len(snapshot['tasks'])} tasks, but this pool has {len(table.tasks)}. "
            f"Make the pool with num_workers={len(snapshot['tasks'])}."
        )
    trees = [codec.decode(data) for data in snapshot["tasks"]]
    for task in snapshot["finished"]:
        trees[task]["finished"] = True
    saved = format.saved_tasks(dict(enumerate(trees)), table)

    def replace(stage: Stage) -> Any:
        if scheduler.transport.buffers is None:
            _attach_as_saved(scheduler, snapshot["names"], trees)
        mismatches = loading.replace_tasks(scheduler, stage, strict, _NOT_STRICT)
        if isinstance(mismatches, TaskError):
            return mismatches
        sampler.generator = snapshot["sampler"]
        _adopt(scheduler, snapshot, trees, saved, mismatches)
        return scheduler.transport.buffers and scheduler.states(table.tasks)

    result = scheduler.call(replace, Stage(table.tasks, saved, {}), table.tasks, Purpose.RESET)
    if isinstance(result, TaskError):
        raise result  # outside the call, since the pool is as it was
    return result


def encoded_task(table: TaskTable, task: int, tree: dict[str, Any]) -> bytes:
    who = f"Task {task} ({table.name_of(task)})"
    if "unsaved" in tree:
        logger.warning("%s will not come back from this snapshot: %s.", who, tree["unsaved"])
    try:
        return codec.encode(tree)
    except codec.NotPlainData as error:
        raise SnapshotError(
            f"{who} cannot be saved: {error}. Its state, options, set_attr values and lasting calls "
            "may hold only numbers, text, bytes, numpy arrays, and lists, tuples, sets and dicts of these.",
            task,
        ) from None


def plain_items(packed_info: bytes | None) -> dict[Any, Any]:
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


def _attach_as_saved(scheduler: Scheduler, names: list[str], trees: list[dict[str, Any]]) -> None:
    """For tasks that declare no space: a saved state shows the layout, as a first reset would."""
    for task, tree in enumerate(trees):
        if "state" in tree and names[task] == scheduler.table.name_of(task):
            return scheduler.attach(space_like(tree["state"]))


def _adopt(
    scheduler: Scheduler,
    snapshot: Mapping[str, Any],
    trees: list[dict[str, Any]],
    saved: dict[int, SavedTask],
    mismatches: dict[int, Mismatch],
) -> None:
    """Take over the snapshot's records, and start the tasks anew that did not come back."""
    table = scheduler.table
    table.seeds.latest, table.seeds.unused = snapshot["seeds"]["latest"], snapshot["seeds"]["owed"]
    table.rollouts = snapshot["rollouts"]
    table.restores += 1
    table.note_reset_infos(enumerate(map(pack_info, snapshot["reset_infos"])))
    scheduler.health.set_status(table.tasks, Status.READY)
    scheduler.health.set_status(
        [task for task in table.tasks if "state" not in trees[task]], Status.NEVER_RESET
    )
    scheduler.health.set_status(snapshot["finished"], Status.FINISHED)
    # A task of another kind keeps its own changes and options.
    saved = {
        task: each for task, each in saved.items() if not (task in mismatches and mismatches[task].other_task)
    }
    for task in saved:
        table.options[task] = pickling.dump_options(trees[task]["options"])
    for task, tree in enumerate(trees):
        scheduler.carries.load(task, tree)
    scheduler.undelivered = deque(
        Undelivered.loaded(codec.decode(each)) for each in snapshot.get("undelivered", ())
    )
    scheduler.health.set_status(table.tasks if scheduler.undelivered else (), Status.AHEAD)
    scheduler.dispatcher.adopt(saved)
    scheduler.log.resume(snapshot["log"])
    table.raise_first(scheduler.builder.reapply(table.tasks - mismatches.keys()))
    if anew := sorted(mismatches):
        scheduler.recovery.rebuild(anew, scheduler.transport.shares)
        scheduler.reset(table.reset_request(anew, {}, {}, new_game=True))
    for task in anew:
        logger.warning("Task %d (%s) starts anew: %s.", task, table.name_of(task), mismatches[task].reason)
        table.reset_infos[task] = pack_info({**unpack(table.reset_infos.get(task, b"")), "restarted": True})
