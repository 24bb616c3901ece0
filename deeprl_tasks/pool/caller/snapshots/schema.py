"""Checks that a decoded file is laid out as a pool's snapshot, before the pool acts on any of it.

It covers what the caller's process reads. Workers try a task's own state on a new task, where a fault
harms nothing. Unknown keys are allowed.
"""

import math
from typing import Any

import numpy as np


class WrongLayout(ValueError):
    """The message names the entry that is missing, or is not of its kind."""


def check_pool(snapshot: Any) -> None:
    """Check all but the contents of the tasks' records, which are still encoded."""
    _check(snapshot, {"tasks": [bytes]}, "")
    count = len(snapshot["tasks"])

    def is_task(value: Any) -> bool:
        return _is_count(value) and value < count

    def are_seeds(seeds: Any) -> bool:
        return type(seeds) is dict and all(is_task(task) and _is_count(seed) for task, seed in seeds.items())

    layout = {
        "names": [str],
        "reset_infos": [dict],
        "finished": [is_task],
        "seeds": {"latest": [_is_count], "owed": are_seeds},
        "rollouts": _is_count,
        "sampler": np.random.Generator,
        "log": {
            "elapsed": _is_time,
            "files": [{"game": str, "file": str, "rows": _is_count, "t": _is_time}],
            "tasks": lambda tasks: _is_array(tasks, "i", 1) and all(map(is_task, tasks.tolist())),
            "ends": lambda ends: _is_array(ends, "f", 2) and ends.shape[1] >= 2,
            "times": lambda times: _is_array(times, "f", 1),
        },
    }
    _check(snapshot, layout, "")
    _check(snapshot.get("normalizers", []), [[dict]], "normalizers")
    _check(snapshot.get("undelivered", []), [bytes], "undelivered")
    log = snapshot["log"]
    _check(texts := log.get("monitor_files", {}), dict, "log.monitor_files")
    _check(list(texts.values()), [bytes], "log.monitor_files")
    _check(keywords := log.get("keywords", {}), dict, "log.keywords")
    _check(list(keywords.values()), [[lambda cell: type(cell) in (float, str)]], "log.keywords")
    _check([log.get("new", 0), snapshot["seeds"].get("evaluations", 0)], [_is_count], "its counts")
    _check([each.get("steps", 0) for each in (log, *log["files"])], [_is_count], "log.steps")
    _check(
        steps := log.get("global_steps", log["tasks"]), lambda it: _is_array(it, "i", 1), "log.global_steps"
    )
    if {len(snapshot["names"]), len(snapshot["reset_infos"]), len(snapshot["seeds"]["latest"])} != {count}:
        raise WrongLayout(f"it does not have a name, a reset info and a seed for each of its {count} tasks")
    columns = [log["tasks"], log["ends"], log["times"], steps, *keywords.values()]
    if len(set(map(len, columns))) > 1:
        raise WrongLayout("the columns of its log differ in length")


def check_task(record: Any, where: str = "") -> None:
    """Check one task's decoded record. ``where`` is its name in errors."""
    change = (lambda kind: type(kind) is str and kind in ("set", "call", "write", "recall"), str, object)
    _check(record, {"identity": dict, "versions": dict, "changes": [change], "options": object}, where)
    _check(record.get("events", []), [(str, object)], f"{where}.events")
    for position, (kind, event) in enumerate(record.get("events", ())):
        if kind == "change":
            _check(event, change, f"{where}.events[{position}]")
    _check(record.get("built", 0), _is_count, f"{where}.built")
    _check(record.get("origin", {}), dict, f"{where}.origin")
    if "carry" in record:
        carry = {"starts": bool, "reward": _is_reward, "mask": object, "memory": [np.ndarray]}
        _check(record["carry"], carry, f"{where}.carry")
    if ("state" in record) != any(key in record for key in ("native", "origin", "unsaved")):
        raise WrongLayout(f"{where or 'it'} has only a part of its episode")


def check_capture(record: Any) -> None:
    check_task(record)
    _check(record, {"state": object, "finished": bool, "reset_info": dict}, "")


def check_rollout(record: Any, count: int, where: str) -> None:
    """Check what the pool reads of a stored rollout of ``count`` tasks. The rest only goes to the caller."""

    def is_task(value: Any) -> bool:
        return _is_count(value) and value < count

    rollout = dict.fromkeys(("states", "actions", "next_states", "terminal_observations"), object) | {
        **dict.fromkeys(("rewards", "dones", "truncated", "restarted"), lambda value: np.ndim(value) >= 2),
        "extras": dict,
        "infos": dict,
        "episodes": [{"r": float, "l": _is_count, "task": is_task}],
    }
    extra = [(is_task, lambda total: isinstance(total, int | float), _is_count)]
    _check(record, {"rollout": rollout, "last_infos": [dict], "stray_episodes": extra, "notes": list}, where)
    if len(record["last_infos"]) not in (0, len(record["rollout"]["episodes"])):
        raise WrongLayout(f"{where} does not have an info for each episode")
    size = np.size(record["rollout"]["dones"])
    if any(
        isinstance(values, list) and len(values) != size for values in record["rollout"]["infos"].values()
    ):
        raise WrongLayout(f"{where} does not have an info for each step")


def _check(value: Any, layout: Any, where: str) -> None:
    """A layout is a type, a test, or a dict, a tuple or a one-element list of layouts."""
    kind: Any = type(layout) if (is_nested := type(layout) in (dict, list, tuple)) else layout
    fits = isinstance(value, kind) if isinstance(kind, type) else kind(value)
    if not fits or (kind is tuple and len(value) != len(layout)):
        found = repr(value)[:40] if type(value) in (int, float, bool) else f"a {type(value).__name__}"
        raise WrongLayout(f"{where.lstrip('.') or 'its content'} cannot be {found}")
    if is_nested and kind is dict:
        for key, part in layout.items():
            if key not in value:
                raise WrongLayout(f"it lacks {f'{where}.{key}'.lstrip('.')}")
            _check(value[key], part, f"{where}.{key}")
    elif is_nested:
        for position, part in enumerate(value):
            _check(part, layout[position % len(layout)], f"{where}[{position}]")


def _is_count(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and bool(value >= 0)


def _is_reward(value: Any) -> bool:
    return type(value) is float or (type(value) is list and all(map(_is_reward, value)))


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _is_array(value: Any, kind: str, dimensions: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == kind and value.ndim == dimensions
