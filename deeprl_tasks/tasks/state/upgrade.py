"""Reads what earlier releases stored of a task or a normaliser. The pool has a module like it."""

from collections.abc import Collection, Mapping
from typing import Any

from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.state.formats import OTHER_OPTIONS

#: Atari's options that earlier records lack, with the values that they then had.
ADDED_OPTIONS = {"fire_on_reset": True, "grayscale": True}


def is_comparable(name: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether the record ``saved`` can be held to the option ``name``. One of format 1 is incomplete."""
    # These are no longer recorded: a RemoteTask's secret, and what Pusher overwrites at each reset.
    if name in ("token", "init_qpos") and name not in {**current, **(current.get(OTHER_OPTIONS) or {})}:
        return False
    if name in ADDED_OPTIONS and name not in saved and current.get(name) is ADDED_OPTIONS[name]:
        return False
    if _has_idle_monitor(saved, current):
        return name in ("name", "actions")
    if OTHER_OPTIONS in saved or name in saved:
        return True
    # It holds only Python's own scalars, so it lacks a number that the task had in one of numpy's types.
    return type(current.get(name)) not in (int, float) and name not in (current.get(OTHER_OPTIONS) or ())


def monitor_counts(checkpoint: Mapping[str, Any], identity: Mapping[str, Any]) -> list[tuple[float, int]]:
    """The return and the length so far for each of the monitors that a task with ``identity`` has now."""
    # Stable-Baselines3's monitor once had an entry too, with the int 0 as its return.
    counts = [each for each in checkpoint["monitors"] if type(each[0]) is not int]
    if _has_idle_monitor(checkpoint["identity"], identity):
        return counts[:-1] + counts[-2:-1]  # the one before it has the true counts
    return counts


def without_masks(statistics: Mapping[str, Any], used: Collection[str]) -> dict[str, Any]:
    """A normaliser's ``statistics`` by path, without those that were once kept for a mask that was a Box."""
    return {path: part for path, part in statistics.items() if path in used or f"[{masks.KEY!r}]" not in path}


def _has_idle_monitor(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """In format 1, a monitor around a normalised task was never stepped, and hid the layers below it."""
    return (
        OTHER_OPTIONS not in saved
        and saved.get("layers") == []
        and "_Statistics" in current.get("layers", ())
    )
