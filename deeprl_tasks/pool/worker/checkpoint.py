"""Describes where a task is. With the caller's record of its actions, that is enough to bring it back."""

from typing import Any

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers, state_of
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.state.identity import versions_of

#: The most that is kept of one task's episode. A longer one cannot be replayed.
LIMIT_BYTES = 4 * 2**20
UNRECORDED = (
    f"its episode is not on record: it has over {LIMIT_BYTES >> 20} MiB of actions, or its env was replaced. "
    "Define get_state and set_state to save it anyway"
)


def checkpoint_of(pooled: PooledTask, buffers: Buffers, row: int) -> bytes:
    """A pickled tree of data. Snapshots store its keys; ``docs/snapshots.rst`` has the format."""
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
        if pooled.state.native:
            tree |= {"native": pooled.state.get(), "settings": pooled.state.settings()}
        elif pooled.origin is None:
            tree["unsaved"] = UNRECORDED
        else:
            tree |= {"origin": pooled.origin, "carried": pooled.state.get_carried()}
    return pickling.dump_data(tree)


def episode_so_far(pooled: PooledTask, buffers: Buffers, row: int) -> tuple[float, int]:
    return (buffers.returns.item(row), buffers.lengths.item(row)) if pooled.in_episode else (0.0, 0)
