"""Takes a snapshot of a pool, and loads one in two phases, so that a failed load changes nothing."""

from collections.abc import Mapping
from typing import Any

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import NotReady, SnapshotError
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.layout import space_like
from deeprl_tasks.pool.data.sampling import ActionSampler
from deeprl_tasks.pool.protocol import RECORDING_CALLS, Command
from deeprl_tasks.pool.replay import changes_in
from deeprl_tasks.pool.roster import FINISHED, NEVER_RESET, UNSETTLED, Roster
from deeprl_tasks.pool.snapshots import codec
from deeprl_tasks.pool.supervisor import Supervisor

#: For each task that did not come back: why, and whether the snapshot is of another kind of task.
Mismatches = dict[int, tuple[str, bool]]


def take(supervisor: Supervisor, sampler: ActionSampler) -> dict[str, Any]:
    roster = supervisor.roster
    if UNSETTLED in roster.unready.values():
        raise NotReady(f"A task {UNSETTLED}, so there is nothing exact to save. Call reset() first.")
    with supervisor.calling(roster.tasks):
        replies = supervisor.ask_all(Command.SNAPSHOT)
    supervisor.raise_any(replies)
    captured = {task: pickled for reply in replies for task, pickled in reply.value.items()}
    reset_infos = [_plain_items(roster.reset_infos.get(task)) for task in roster.tasks]
    for task in roster.restarted:  # no step of the loading pool will say so
        reset_infos[task]["restarted"] = True
    return {
        "names": [roster.specs[task].name for task in roster.tasks],
        "tasks": [_encoded_task(roster, task, pickling.load(captured[task])) for task in roster.tasks],
        "reset_infos": reset_infos,
        "finished": [task for task, reason in roster.unready.items() if reason == FINISHED],
        "seeds": {"latest": roster.seeds.latest, "owed": roster.seeds.owed},
        "rollouts": roster.rollouts,
        "sampler": sampler.generator,
        "log": supervisor.ledger.position(),
    }


def load(supervisor: Supervisor, sampler: ActionSampler, snapshot: Mapping[str, Any], strict: bool) -> Any:
    roster, shards = supervisor.roster, supervisor.crew.shards
    if len(snapshot["tasks"]) != len(roster.tasks):
        raise SnapshotError(
            f"The snapshot has {len(snapshot['tasks'])} tasks, but this pool has {len(roster.tasks)}. "
            f"Make the pool with num_workers={len(snapshot['tasks'])}."
        )
    saved = [codec.decode(data) for data in snapshot["tasks"]]
    for task, each in enumerate(saved):
        if any(change.name.startswith("__") for change in changes_in(each)):
            raise SnapshotError(f"The snapshot would call or set a special attribute of task {task}.", task)
    pickled = [pickling.dump_code(each) for each in saved]
    with supervisor.calling(roster.tasks, mend=True):
        if supervisor.assembly.buffers is None:
            _attach_as_saved(supervisor, snapshot["names"], saved)
        replies = supervisor.run(
            {
                shard: (shard.tasks, (Command.STAGE, {task: pickled[task] for task in shard.tasks}))
                for shard in shards
            }
        )
        mismatches: Mismatches = {task: why for reply in replies for task, why in (reply.value or {}).items()}
        refused = any(reply.failures for reply in replies) or (strict and bool(mismatches))
        kept = {
            shard: [] if refused else [task for task in shard.tasks if task not in mismatches]
            for shard in shards
        }
        supervisor.raise_any(
            supervisor.run({shard: (shard.tasks, (Command.COMMIT, kept[shard])) for shard in shards})
        )
        if not refused:
            sampler.generator = snapshot["sampler"]
            _adopt(supervisor, snapshot, saved, mismatches)
            if checkpoints := supervisor.recovery.checkpoints:
                for shard in shards:
                    checkpoints.adopt(shard, {task: pickled[task] for task in shard.tasks})
            _start_anew(supervisor, mismatches)
            return None if supervisor.assembly.buffers is None else supervisor.delivery.states(None)
    supervisor.raise_any(replies)
    task = min(mismatches)
    others = f" Nor do tasks {sorted(mismatches)[1:]}." if len(mismatches) > 1 else ""
    raise SnapshotError.from_fields(
        f"Task {task} ({roster.name_of(task)}) does not come back: {mismatches[task][0]}.{others}",
        task,
        advice="The pool is as it was. Pass strict=False to start such tasks anew.",
    )


def _encoded_task(roster: Roster, task: int, captured: dict[str, Any]) -> bytes:
    who = f"Task {task} ({roster.name_of(task)})"
    if "unsaved" in captured:
        logger.warning("%s will not come back from this snapshot: %s.", who, captured["unsaved"])
    try:
        return codec.encode(captured)
    except codec.NotPlainData as error:
        raise SnapshotError(
            f"{who} cannot be saved: {error}. Its state, options, set_attr values and lasting calls "
            "may hold only numbers, text, bytes, numpy arrays, and lists, tuples, sets and dicts of these.",
            task,
        ) from None


def _plain_items(pickled_info: bytes | None) -> dict[Any, Any]:
    """A reset info, less what a snapshot cannot hold. No later step depends on it."""
    plain = {}
    for key, value in pickling.load(pickled_info).items() if pickled_info else ():
        try:
            codec.encode((key, value))
        except codec.NotPlainData:
            continue
        plain[key] = value
    return plain


def _attach_as_saved(supervisor: Supervisor, names: list[str], saved: list[dict[str, Any]]) -> None:
    """For tasks that declare no space: a saved state shows the layout, as a first reset would."""
    for task, each in enumerate(saved):
        if "state" in each and names[task] == supervisor.roster.name_of(task):
            supervisor.attach(space_like(each["state"]))
            return


def _adopt(
    supervisor: Supervisor, snapshot: Mapping[str, Any], saved: list[dict[str, Any]], mismatches: Mismatches
) -> None:
    """Make the parent's own records those of the snapshot."""
    roster = supervisor.roster
    roster.seeds.latest, roster.seeds.owed = snapshot["seeds"]["latest"], snapshot["seeds"]["owed"]
    roster.rollouts = snapshot["rollouts"]
    roster.restores += 1
    roster.reset_infos = dict(enumerate(map(pickling.dump_data, snapshot["reset_infos"])))
    roster.unready = {task: NEVER_RESET for task in roster.tasks if "state" not in saved[task]}
    roster.unready.update(dict.fromkeys(snapshot["finished"], FINISHED))
    roster.restarted.clear()
    roster.strikes.clear()
    filming = [[change for change in changes if change.name in RECORDING_CALLS] for changes in roster.changes]
    for task, each in enumerate(saved):
        if task not in mismatches or not mismatches[task][1]:
            roster.changes[task] = changes_in(each) + filming[task]
            roster.options[task] = b"" if each["options"] is None else pickling.dump_code(each["options"])
    supervisor.ledger.resume(snapshot["log"])
    for shard in supervisor.crew.shards:
        changes = {task: filming[task] for task in shard.tasks if task not in mismatches}
        for failure in supervisor.assembly.reapply(shard, changes):
            raise failure.error(roster.name_of(failure.index))


def _start_anew(supervisor: Supervisor, mismatches: Mismatches) -> None:
    roster, tasks = supervisor.roster, sorted(mismatches)
    if not tasks:
        return
    supervisor.recovery.damaged.update(tasks)
    supervisor.recovery.mend()
    supervisor.reset_within_call(tasks, [None] * len(tasks), [None] * len(tasks), new_game=True)
    for task in tasks:
        logger.warning("Task %d (%s) starts anew: %s.", task, roster.name_of(task), mismatches[task][0])
        roster.reset_infos[task] = pickling.dump_data(
            {**pickling.load(roster.reset_infos[task]), "restarted": True}
        )
