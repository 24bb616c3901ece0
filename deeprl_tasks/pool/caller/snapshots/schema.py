"""Checks that a decoded file is laid out as a pool's snapshot, before the pool acts on any of it.

It covers what the caller's process reads. Workers try a task's own state on a new task, where a fault
harms nothing. Unknown keys are allowed.
"""

import math
from functools import partial
from typing import Any

import numpy as np


class WrongLayout(ValueError):
    """The message names the entry that is missing, or is not of its kind."""


def check_pool(snapshot: Any) -> None:
    """Check all but the contents of the tasks' records, which are still encoded."""
    _check(snapshot, {"tasks": [bytes]}, "")
    is_task = partial(_is_count, limit=(count := len(snapshot["tasks"])))
    log: Any = {
        "elapsed": _is_time,
        "files": [{"game": str, "file": str, "rows": _is_count, "t": _is_time, "steps?": _is_count}],
        "tasks": lambda tasks: _is_array("i", 1, tasks) and all(map(is_task, tasks.tolist())),
        "ends": lambda ends: _is_array("f", 2, ends) and ends.shape[1] >= 2,
        "times": partial(_is_array, "f", 1),
        "global_steps?": partial(_is_array, "i", 1),
        "monitor_files?": {str: bytes},
        "keywords?": {str: [lambda cell: type(cell) in (float, str)]},
        "new?": _is_count,
        "steps?": _is_count,
    }
    layout = {
        "names": [str],
        "reset_infos": [dict],
        "finished": [is_task],
        "seeds": {"latest": [_is_count], "owed": {is_task: _is_count}, "evaluations?": _is_count},
        "rollouts": _is_count,
        "sampler": np.random.Generator,
        "log": log,
        "normalizers?": [[dict]],
        "undelivered?": [bytes],
    }
    _check(snapshot, layout, "")
    if {len(snapshot["names"]), len(snapshot["reset_infos"]), len(snapshot["seeds"]["latest"])} != {count}:
        raise WrongLayout(f"it does not have a name, a reset info and a seed for each of its {count} tasks")
    log = snapshot["log"]
    columns = [log[key] for key in ("tasks", "ends", "times", "global_steps") if key in log]
    if len(set(map(len, [*columns, *log.get("keywords", {}).values()]))) > 1:
        raise WrongLayout("the columns of its log differ in length")


def check_task(record: Any, where: str = "") -> None:
    """Check one task's decoded record. ``where`` is its name in errors."""
    change = (lambda kind: type(kind) is str and kind in ("set", "call", "write", "recall"), str, object)
    carry = {"starts": bool, "reward": _is_reward, "mask": object, "memory": [np.ndarray]}
    layout = {"identity": dict, "versions": dict, "changes": [change], "options": object, "built?": _is_count}
    _check(record, layout | {"origin?": dict, "events?": [(str, object)], "carry?": carry}, where)
    for position, (kind, event) in enumerate(record.get("events", ())):
        _check(event, change if kind == "change" else object, f"{where}.events[{position}]")
    if ("state" in record) != any(key in record for key in ("native", "origin", "unsaved")):
        raise WrongLayout(f"{where or 'it'} has only a part of its episode")


def check_capture(record: Any) -> None:
    check_task(record)
    _check(record, {"state": object, "finished": bool, "reset_info": dict}, "")


def check_rollout(record: Any, count: int, where: str) -> None:
    """Check what the pool reads of a stored rollout of ``count`` tasks. The rest only goes to the caller."""
    is_task = partial(_is_count, limit=count)
    rollout = dict.fromkeys(("states", "actions", "next_states", "terminal_observations"), object) | {
        **dict.fromkeys(("rewards", "dones", "truncated", "restarted"), lambda value: np.ndim(value) >= 2),
        "extras": dict,
        "infos": dict,
        "episodes": [{"r": float, "l": _is_count, "task": is_task}],
    }
    extra = [(is_task, lambda total: isinstance(total, int | float), _is_count)]
    _check(record, {"rollout": rollout, "last_infos": [dict], "stray_episodes": extra, "notes": list}, where)
    rollout = record["rollout"]
    if len(record["last_infos"]) not in (0, len(rollout["episodes"])):
        raise WrongLayout(f"{where} does not have an info for each episode")
    if any(
        type(each) is list and len(each) != np.size(rollout["dones"]) for each in rollout["infos"].values()
    ):
        raise WrongLayout(f"{where} does not have an info for each step")


def _check(value: Any, layout: Any, where: str) -> None:
    """A layout is a type, a test, or a dict, a tuple or a one-element list of layouts.

    A key that ends in "?" may be missing. A key that is a layout stands for all the keys.
    """
    kind: Any = type(layout) if (is_nested := type(layout) in (dict, list, tuple)) else layout
    fits = isinstance(value, kind) if isinstance(kind, type) else kind(value)
    if not fits or (kind is tuple and len(value) != len(layout)):
        found = repr(value)[:40] if type(value) in (int, float, bool) else f"a {type(value).__name__}"
        raise WrongLayout(f"{where.lstrip('.') or 'its content'} cannot be {found}")
    if is_nested and kind is dict:
        for key, part in layout.items():
            if not isinstance(key, str):
                _check(list(value.items()), [(key, part)], where)
            elif (name := key.removesuffix("?")) in value:
                _check(value[name], part, f"{where}.{name}")
            elif name == key:
                raise WrongLayout(f"it lacks {f'{where}.{key}'.lstrip('.')}")
    elif is_nested:
        for position, part in enumerate(value):
            _check(part, layout[position % len(layout)], f"{where}[{position}]")


def _is_count(value: Any, limit: float = math.inf) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and bool(0 <= value < limit)


def _is_reward(value: Any) -> bool:
    return type(value) is float or (type(value) is list and all(map(_is_reward, value)))


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _is_array(kind: str, dimensions: int, value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == kind and value.ndim == dimensions
