"""Where a worker's part of a rollout starts from, and what comes back of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.buffers import Columns
from deeprl_tasks.pool.protocol.rollout.memory import FirstMemory, Leaves
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym import masks


class Carry(NamedTuple):
    """What is carried from one step to the next for an actor, with a row per task."""

    starts: NDArray[np.bool_]
    rewards: NDArray[np.float64]
    #: The action mask in each task's latest info. None if the infos have no masks.
    masks: list[Any] | None
    memory: Leaves

    @classmethod
    def after(cls, rewards: Any, dones: Any, infos: Sequence[Info] | None, memory: Leaves) -> Self:
        """What follows a step with these results. ``infos`` is None unless they have the masks."""
        starts, rewards = np.array(dones, bool), np.array(rewards, np.float64)
        rewards[starts] = 0
        found = None if infos is None else [masks.mask_in(info.get("reset_info", info)) for info in infos]
        return cls(starts, rewards, found, memory)


class ActorStart(NamedTuple):
    """Where an actor begins to play some tasks."""

    first_memory: FirstMemory
    carry: Carry


@dataclass
class Trajectory:
    """What one worker's tasks did. Arrays are time-major."""

    states: Columns
    rewards: NDArray[np.float64]
    ends: NDArray[np.uint8]
    #: An actor's memory before the first step.
    memory: Leaves
    actions: Any = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    #: For each of `info_keys` and each step, a packed list with each task's value or None.
    infos: dict[str, list[bytes]] = field(default_factory=dict)
    #: The rows of `Buffers.end_arrays` for each end, in the order of `ends.nonzero()`.
    endings: Columns = field(default_factory=list)
    #: For each end, what the episode log needs of its info. Empty if it needs nothing.
    last_infos: list[Info] = field(default_factory=list)
    #: None unless the rewards have several parts, of which `rewards` has the sums.
    part_rewards: NDArray[np.float64] | None = None
    #: What follows the last step.
    carry: Carry = field(init=False)
    #: The caller adds these two, from the buffers and from the reply.
    next_states: Columns = field(default_factory=list)
    extra_episodes: list[tuple[int, float, int]] = field(default_factory=list)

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
