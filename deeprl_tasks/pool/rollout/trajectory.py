"""The one loop of a rollout, in which a policy and some tasks take turns, and what it records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool import compiled
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.data.buffers import Buffers, Columns, batch_of
from deeprl_tasks.pool.rollout.policies import PolicyOutput
from deeprl_tasks.tasks.base import Info


@dataclass
class Trajectory:
    """What one worker's tasks did. Arrays are time-major."""

    states: Columns
    rewards: NDArray[np.float64]
    ends: NDArray[np.uint8]
    actions: Any = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    #: The rows of `Buffers.end_arrays` for each end, in the order of `ends.nonzero()`.
    endings: Columns = field(default_factory=list)
    #: For each end, what the episode files need of its info. Empty if they need nothing.
    infos: list[Info] = field(default_factory=list)

    def add_extras(self, extras: Any) -> None:
        if self.actions and extras.keys() != self.extras.keys():
            raise ValueError(
                f"Expected the extras {list(self.extras)} again, but found {list(extras) or 'none'}."
            )
        count = self.rewards.shape[1]
        for key, value in extras.items():
            array = np.array(value)
            if array.shape[:1] != (count,):
                raise ValueError(f"Expected extras[{key!r}] to have {count} rows, but found {array.shape}.")
            self.extras.setdefault(key, []).append(array)


def play(
    steps: int,
    policy: Callable[[Any], Any],
    check: Callable[[Any, int], Actions],
    take_step: Callable[[Actions], None],
    buffers: Buffers,
    seen: Columns,
    states: Columns | None = None,
) -> Trajectory:
    """Play ``steps`` steps of the tasks that have the rows of ``buffers``.

    ``take_step`` leaves its results in ``buffers``, and the states for the policy in ``seen``. These are
    recorded in ``states``, or else in new arrays.
    """
    layout, count, module = buffers.layout, len(buffers.rewards), compiled.extension() or compiled
    copy_rows, read_ends = module.copy_rows, module.read_ends
    states = states or [np.empty((steps, *column.shape), column.dtype) for column in seen]
    trajectory = Trajectory(states, np.empty((steps, count)), np.zeros((steps, count), np.uint8))
    pairs, endings = list(zip(states, seen, strict=True)), [copy_rows(buffers.end_arrays, [])]
    for step in range(steps):
        for kept, column in pairs:
            kept[step] = column
        copies = copy_rows(seen, None)  # the policy may scale its input in place
        output = policy(copies[0] if layout.flat else batch_of(layout, copies))
        if type(output) is PolicyOutput:
            output, extras = output
            trajectory.add_extras(extras)
        elif trajectory.extras:
            trajectory.add_extras({})
        actions = check(output, count)
        trajectory.actions.append(actions)
        take_step(actions)
        trajectory.rewards[step] = buffers.rewards
        if (done := read_ends(buffers.ends, None)[1]) is not None:
            trajectory.ends[step] = buffers.ends
            endings.append(copy_rows(buffers.end_arrays, done))
    # The steps' small arrays would be slow to pickle one by one.
    trajectory.endings = [np.concatenate(parts) for parts in zip(*endings, strict=True)]
    # Actions of several precisions stay apart, since a replay needs each in its own.
    if (
        isinstance(trajectory.actions[0], np.ndarray)
        and len({each.dtype for each in trajectory.actions}) == 1
    ):
        trajectory.actions = np.array(trajectory.actions)
    trajectory.extras = {key: np.array(arrays) for key, arrays in trajectory.extras.items()}
    return trajectory
