"""Describes where a task is. With the caller's record of its actions, that is enough to bring it back."""

from typing import Any

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers, state_of
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.state.identity import versions_of

UNRECORDED = (
    "its episode is not on record, since its env was replaced. Reset it, or define get_state and set_state"
)


def checkpoint_of(pooled: PooledTask, buffers: Buffers, row: int) -> bytes:
    """A pickled tree of data. Snapshots store its keys. See ``docs/reference/snapshots.rst``."""
    tree: dict[str, Any] = {
        "identity": pooled.identity,
        "versions": versions_of(pooled.task),
        "options": pooled.options,
        "globals": pooled.generators.get(),
    }
    if pooled.drew:
        tree["built"] = pooled.seed
    if pooled.started:
        pooled.inspect()
        tree["state"] = state_of(buffers.layout, buffers.states, row)
        tree["episode"] = episode_so_far(pooled, buffers, row)
        tree["finished"] = bool(buffers.finished[row])
        tree["monitors"] = [(recorder.total, recorder.length) for recorder in pooled.recorders]
        if pooled.parts:
            tree["part_returns"] = pooled.parts.returns
        tree |= _native(pooled) if pooled.state.native else _replayed(pooled)
    return pickling.dump_data(tree)


def _native(pooled: PooledTask) -> dict[str, Any]:
    return {"native": pooled.state.get(), "settings": pooled.state.settings()}


def _replayed(pooled: PooledTask) -> dict[str, Any]:
    """A wrapper's state that stands in for its env is used if the replay fails, or if it leaves no doubt."""
    tracker, tree = pooled.tracker, dict[str, Any]()
    if pooled.origin is not None:
        tree = {"origin": pooled.origin, "carried": pooled.state.get_carried()}
    if tracker.baseline:
        tracker.next_origin = 0.0  # whoever saves often, as a planner does, wants short replays
        now, since = tracker.contents(), tracker.at_origin
        if pooled.state.has_stand_in():
            tree = _native(pooled) | {"first": tracker.first_origin} | ({} if now.is_plain else tree)
            since = tracker.baseline
        tree["is_plain"] = now.is_plain
        tree["attributes"] = now.since(since, () if since is not tracker.baseline else tracker.written)[0]
    return tree if "origin" in tree or "native" in tree else {"unsaved": UNRECORDED}


def episode_so_far(pooled: PooledTask, buffers: Buffers, row: int) -> tuple[float, int]:
    return (buffers.returns.item(row), buffers.lengths.item(row)) if pooled.in_episode else (0.0, 0)
