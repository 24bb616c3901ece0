"""Puts saved tasks in the place of present ones, in two phases, so that a refusal changes nothing.

First the workers stage the saved tasks beside the present ones, and say which did not come back. Only then
are they told to commit. Loading a snapshot and restoring captures both go this way.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import SnapshotError, TaskError
from deeprl_tasks.pool import upgrade
from deeprl_tasks.pool.caller.guard import Purpose
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.caller.snapshots import codec, files, format
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.pool.protocol.messages import (
    INSIDE_EVALUATE,
    Commit,
    Mismatch,
    Operation,
    Reply,
    Reseed,
    SavedTask,
    Stage,
)
from deeprl_tasks.pool.protocol.packed import pack_info, unpack
from deeprl_tasks.pool.protocol.seeds import task_seeds
from deeprl_tasks.tasks.state.options import difference

#: The decoded record of each task.
_Trees: TypeAlias = dict[int, dict[str, Any]]

_NOT_STRICT = "Pass strict=False to start such tasks anew."
_ONE_PROCESS = (
    "The pool is as it was. A load builds new tasks while the present ones are still open. If the simulator "
    "can be open only once in a process, that cannot work with processes=0; give each task a process."
)


def load(scheduler: Scheduler, snapshot: Mapping[str, Any], strict: bool) -> Any:
    """Go back to what ``saving.take`` gave, and return the tasks' states."""
    table = scheduler.table
    if len(snapshot["tasks"]) != len(table.tasks):
        raise SnapshotError(
            f"The snapshot has {len(snapshot['tasks'])} tasks, but this pool has {len(table.tasks)}. "
            f"Make the pool with num_workers={len(snapshot['tasks'])}."
        )
    upgrade.snapshot(snapshot)
    finished = set(snapshot["finished"])
    trees = {
        task: codec.decode(data) | {"finished": task in finished, "reset_info": snapshot["reset_infos"][task]}
        for task, data in enumerate(snapshot["tasks"])
    }

    def go_on(mismatches: dict[int, Mismatch]) -> None:
        table.seeds.latest, table.seeds.unused = snapshot["seeds"]["latest"], snapshot["seeds"]["owed"]
        table.seeds.evaluations = snapshot["seeds"].get("evaluations", 0)
        table.rollouts, table.sampler = snapshot["rollouts"], snapshot["sampler"]
        scheduler.guard.undelivered = deque(
            Undelivered.loaded(codec.decode(each)) for each in snapshot["undelivered"]
        )
        scheduler.health.set_status(table.tasks if scheduler.guard.undelivered else (), Status.AHEAD)
        scheduler.log.resume(snapshot["log"])
        if anew := sorted(mismatches):
            scheduler.recovery.rebuild(anew, scheduler.transport.shares)
            scheduler.finish_reset(table.reset_request(anew, {}, {}, new_game=True))
        for task in anew:
            logger.warning("%s starts anew: %s.", table.title(task), mismatches[task].reason)
            info = unpack(table.reset_infos.get(task, b""))
            table.reset_infos[task] = pack_info(info | {"restarted": True})

    return replace_tasks(scheduler, table.tasks, trees, go_on, strict=strict, in_place=False)


def restore(scheduler: Scheduler, captures: dict[int, bytes], seed: Any) -> Any:
    """Restore each task's capture, give some tasks new random numbers, and return the states."""
    table, given = scheduler.table, task_seeds(seed, list(captures))
    opened = {each: files.unseal_capture(each) for each in set(captures.values())}
    trees = {task: opened[each] for task, each in captures.items()}
    differences = {task: difference(trees[task]["identity"], table.specs[task].identity) for task in trees}
    if mismatches := {task: Mismatch(how) for task, how in differences.items() if how}:
        raise _refusal(table, mismatches, "Restore a capture of the same kind of task.")

    def go_on(_: object) -> None:
        scheduler.guard.drop_undelivered()
        for task in trees:
            table.seeds.used(task)  # or its next reset would part from the original's
        if seeds := {task: each for task, each in zip(trees, given, strict=True) if each is not None}:
            table.raise_first(scheduler.ask(Reseed(list(seeds), seeds)).failures)

    return replace_tasks(scheduler, list(trees), trees, go_on, strict=True, in_place=True)


def rehearse(scheduler: Scheduler, snapshot: Mapping[str, Any]) -> None:
    """Raise if a task would not come back from ``snapshot``. The present tasks stay as they are.

    Only replays and repeated calls can go wrong. A user's env is tried in a new worker, where it cannot
    disturb what the present one keeps in modules or in a native library.
    """
    table, transport = scheduler.table, scheduler.transport
    trees = {task: codec.decode(data) for task, data in enumerate(snapshot["tasks"])}
    trees = {
        task: tree
        for task, tree in trees.items()
        if ("state" in tree and "native" not in tree) or any("call" in kind for kind, *_ in tree["changes"])
    }
    saved, is_inline = format.saved_tasks(trees, table), transport.settings.processes == 0

    def stage(_: None) -> dict[int, Mismatch]:
        staged: Reply[Mismatch] = Reply()
        for share in transport.shares_of(list(trees)):
            request = Stage(list(trees), saved, {}).among(share)
            if is_inline or all(
                "origin" in trees[task] and "attributes" not in trees[task] for task in request.tasks
            ):
                staged.add(scheduler.ask(request))
                scheduler.ask(Commit(request.tasks, dict.fromkeys(request.tasks, False)))
                continue
            transport.set_aside(share)
            try:
                if not scheduler.builder.rebuild(share, share):
                    staged.add(transport.ask(replace(request, use_present=True)))
            finally:
                transport.put_back(share)
            transport.dismiss_set_aside()
        # A task that cannot be built beside the present one may well load once that is closed.
        return staged.values | {
            each.index: Mismatch(f"it {each.problem}") for each in staged.failures if each.lost
        }

    with scheduler.guard.at_rest():
        mismatches = scheduler.guard.call(stage, None, list(trees)) if trees else {}
    if mismatches:
        raise _refusal(table, mismatches, "Nothing was written. Pass strict=False to save it all the same.")


def replace_tasks(
    scheduler: Scheduler,
    tasks: Sequence[int],
    trees: _Trees,
    go_on: Callable[[dict[int, Mismatch]], None],
    *,
    strict: bool,
    in_place: bool,
) -> Any:
    """Returns the states. Unless it is refused, ``go_on`` is called with the tasks that did not come back.

    With ``in_place``, a present task is overwritten where that gives the same as building a new one.
    """
    table, transport = scheduler.table, scheduler.transport
    saved = format.saved_tasks(trees, table)

    def exchange(_: None) -> Any:
        # For tasks that declare no space, a saved state shows the layout, as a first reset would.
        for task, tree in trees.items() if transport.buffers is None else ():
            if "state" in tree and not difference(tree["identity"], table.specs[task].identity):
                scheduler.attach(space_like(tree["state"]))
                break
        present = scheduler.dispatcher.history.up_to_now(dict.fromkeys(tasks if in_place else (), b""), None)
        missing = {task: _missing_changes(present[task].changes, saved[task].all_changes) for task in present}
        staying = {task: changes for task, changes in missing.items() if changes is not None}
        # A task that has to be loaded in a new worker must draw in its constructor what the saved one did.
        built = table.seeds.built
        table.seeds.built = [trees.get(task, {}).get("built", seed) for task, seed in enumerate(built)]
        try:
            staged = _stage_and_commit(scheduler, Stage(tasks, saved, staying), strict)
        finally:
            table.seeds.built = built
        if staged.failures:
            return table.error(staged.failures[0], _ONE_PROCESS if transport.settings.processes == 0 else "")
        if strict and staged.values:
            return _refusal(table, staged.values, "" if in_place else _NOT_STRICT)
        _adopt(scheduler, trees, saved, staged.values)
        go_on(staged.values)
        return transport.buffers and scheduler.states(tasks)

    result = scheduler.guard.call(exchange, None, tasks, Purpose.RESET)
    if isinstance(result, TaskError):
        raise result  # outside the call, since the pool is as it was
    return result


def _stage_and_commit(scheduler: Scheduler, stage: Stage, strict: bool) -> Reply[Mismatch]:
    """Commits nothing after a failure, nor after a mismatch if ``strict``."""
    transport, damaged = scheduler.transport, scheduler.health.damaged
    staged = scheduler.ask(stage)
    # A constructor may have failed because its simulator can be open only once in a process.
    failed = [failure.index for failure in staged.failures if not failure.lost]
    retried = transport.shares_of(failed) if transport.settings.processes != 0 else []
    retried = [share for share in retried if all(task in stage.saved for task in share)]
    for share in retried:
        staged.failures = [failure for failure in staged.failures if failure.index not in share]
        damaged.update(share)
        transport.set_aside(share)
        if failures := scheduler.builder.rebuild(share, share):
            staged.failures += failures
        else:
            staged.add(transport.ask(Stage(share, stage.saved, {}, use_present=True)))
    if refused := bool(staged.failures or (strict and staged.values)):
        for share in retried:
            transport.put_back(share)
            damaged.difference_update(share)
    else:
        damaged.update(stage.tasks)  # until `_adopt` has recorded their new past
    accepted = {task: not refused and task not in staged.values for task in stage.tasks}
    scheduler.table.raise_first(scheduler.ask(Commit(stage.tasks, accepted)).failures)
    transport.dismiss_set_aside()
    return staged


def _adopt(
    scheduler: Scheduler, trees: _Trees, saved: dict[int, SavedTask], mismatches: dict[int, Mismatch]
) -> None:
    """Take over what the records say of each task."""
    table = scheduler.table
    # A task of another kind keeps its own changes and options.
    others = {task for task, mismatch in mismatches.items() if mismatch.other_task}
    for task, tree in trees.items():
        status = Status.READY if "state" in tree else Status.NEVER_RESET
        scheduler.health.set_status([task], Status.FINISHED if tree["finished"] else status)
        scheduler.carries.load(task, tree.get("carry"))
        table.note_reset_infos([(task, pack_info(tree["reset_info"]))])
        if task not in mismatches and "built" in tree:
            table.seeds.built[task] = tree["built"]
        if task not in others:
            table.options[task] = pickling.dump_options(tree["options"])
    table.restores += 1
    scheduler.dispatcher.adopt({task: each for task, each in saved.items() if task not in others})
    # Starting a video again also ends the one of the abandoned episode.
    table.raise_first(scheduler.builder.reapply(trees.keys() - mismatches.keys()))


def _missing_changes(present: list[Operation], wanted: list[Operation]) -> list[Operation] | None:
    """The ``wanted`` changes that a task with the ``present`` ones lacks. None if it must be built anew."""
    present = [change for change in present if change.name != INSIDE_EVALUATE]  # an evaluation undoes it
    pairs = enumerate(zip(present, wanted, strict=False))
    common = next((place for place, (one, other) in pairs if one != other), min(len(present), len(wanted)))
    extra, missing = present[common:], wanted[common:]
    # A change cannot be undone, but a value can be overwritten before any call reads it.
    only_values = all(change.kind in ("set", "write") for change in (*extra, *missing))
    overwritten = {change.name for change in extra} <= {change.name for change in missing}
    return missing if not extra or (only_values and overwritten) else None


def _refusal(table: TaskTable, mismatches: dict[int, Mismatch], advice: str) -> SnapshotError:
    task, *others = sorted(mismatches)
    return SnapshotError.from_fields(
        f"{table.title(task)} does not come back: {mismatches[task].reason}."
        + (f" Nor do tasks {others}." if others else ""),
        task,
        advice=f"The pool is as it was. {advice}".strip(),
    )
