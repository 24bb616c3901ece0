"""One task as a snapshot stores it: its checkpoint, with its lasting changes and its episode's events.

The keys and the names of the events are part of the file format. See ``docs/reference/snapshots.rst``.
"""

from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AutoresetMode

from deeprl_tasks.errors import SnapshotError
from deeprl_tasks.pool import upgrade
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import (
    Access,
    Configure,
    Operation,
    Request,
    Reseed,
    Reset,
    SavedTask,
    Steps,
)
from deeprl_tasks.pool.worker.checkpoint import UNRECORDED

_FOR_THE_CALLER = ("changes", "events", "carry", "reset_info")


def tree_of(saved: SavedTask, for_file: bool) -> dict[str, Any]:
    tree: dict[str, Any] = pickling.load(saved.checkpoint or b"")
    if "origin" in tree and not saved.complete:
        del tree["origin"], tree["carried"]
        tree |= {} if "native" in tree else {"unsaved": UNRECORDED}
    changes = saved.changes if "origin" in tree else saved.all_changes
    tree["changes"] = [_stored(change) for change in changes if not (for_file and change.covered)]
    if "origin" in tree:
        tree["events"] = [event for request in saved.episode for event in _events(request, for_file)]
    return tree


def saved_tasks(trees: dict[int, dict[str, Any]], table: TaskTable) -> dict[int, SavedTask]:
    """What ``tree_of`` was given, for each task of the pool with this ``table``."""
    distinct = {id(tree): tree for tree in trees.values()}  # a clone has one tree for many tasks
    for tree in distinct.values():
        upgrade.task_record(tree, table.specs[0])
    checkpoints = {
        key: pickling.dump_data({name: part for name, part in tree.items() if name not in _FOR_THE_CALLER})
        for key, tree in distinct.items()
    }
    return {
        task: _saved_task(tree, checkpoints[id(tree)], task, table.autoreset) for task, tree in trees.items()
    }


def _saved_task(tree: dict[str, Any], checkpoint: bytes, task: int, autoreset: AutoresetMode) -> SavedTask:
    episode: list[Request[Any]] = []
    if "origin" in tree:
        setting = tree["origin"].get("autoreset")
        from_now_on = [("options", tree["options"]), ("autoreset", autoreset.value)]
        for kind, event in [*tree.get("events", ()), *from_now_on]:
            setting = event if kind == "autoreset" else setting
            try:
                episode.append(_request(task, kind, event, AutoresetMode(setting)))
            except (TypeError, ValueError, IndexError) as error:
                raise SnapshotError(f"Task {task}'s saved episode is damaged ({error}).", task) from error
    saved = SavedTask(checkpoint, list(map(_operation, tree["changes"])), episode)
    names = (change.name for change in saved.all_changes if change.kind != "write")
    if any(part.startswith("__") for name in names for part in name.split(".")):
        raise SnapshotError(f"The snapshot would call or set a special attribute of task {task}.", task)
    return saved


def _events(request: Request[Any], for_file: bool) -> Iterator[tuple[str, Any]]:
    (task,) = request.tasks
    match request:
        case Steps(actions=list() as steps):
            yield "actions", [action for (action,) in steps]
        case Steps():
            yield "actions", request.actions[:, 0]  # type: ignore[call-overload]
        case Reset():
            options = pickling.load_options(request.options[task])
            yield "start", (request.seeds[task], options, request.new_game)
        case Access() if for_file and request.operation.covered:
            pass
        case Access() if request.operation.lasting:
            yield "change", _stored(request.operation)
        case Access():
            yield "call", _stored(request.operation)[1:]
        case Reseed():
            yield "reseed", request.seeds[task]
        case Configure():
            yield "autoreset", request.autoreset.value
            if task in request.options:
                yield "options", pickling.load_options(request.options[task])


def _request(task: int, kind: str, event: Any, autoreset: AutoresetMode) -> Request[Any]:
    match kind:
        case "actions":
            return Steps(
                [task], [[action] for action in event] if isinstance(event, list) else event[:, None]
            )
        case "start":
            seed, options, new_game = event
            return Reset([task], {task: seed}, {task: pickling.dump_options(options)}, new_game)
        case "change":
            return Access([task], _operation(event))
        case "call":
            name, arguments = event
            if (operation := Operation("call", name, pickling.dump_code(arguments))).is_move:
                return Access([task], operation)
        case "reseed":
            return Reseed([task], {task: event})
        case "options":
            return Configure([task], {task: pickling.dump_options(event)}, autoreset, autoreset)
        case "autoreset":
            return Configure([task], {}, autoreset, autoreset)
    raise ValueError(f"unknown event {kind!r}")


def _stored(change: Operation) -> tuple[str, str, Any]:
    return change.kind, change.name, pickling.load(change.payload)


def _operation(stored: tuple[Any, str, Any]) -> Operation:
    kind, name, value = stored
    return Operation(kind, name, pickling.dump_code(value), lasting=True)
