"""What the pool keeps of each task for the next actor that plays it.

It lives in the caller, so that it outlasts the workers. A step costs it next to nothing: the rewards and
ends of the latest step stay in the buffers, and are read only when an actor or a snapshot needs them.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.common.notices import notice
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.pool.protocol.rollout.memory import FirstMemory, Leaves
from deeprl_tasks.pool.protocol.rollout.trajectory import Carry
from deeprl_tasks.tasks.gym import masks


class _Latest(NamedTuple):
    """What led to one task's present state."""

    starts: bool
    reward: Any
    #: The mask in the step's info. At the start of an episode, that of the reset's info counts instead.
    mask: Any


_START = _Latest(True, 0.0, None)


class CarryTable:
    """Each task's memory, and what led to its present state."""

    def __init__(self, table: TaskTable) -> None:
        self._table = table
        #: A task without an entry gets the actor's first memory.
        self.memories: dict[int, Leaves] = {}
        #: The fields of `_Latest`, for the tasks that have not stepped since a reset, a rollout or a load.
        self.unstepped: dict[int, tuple[bool, Any, Any]] = {}

    def note_step(self, tasks: Iterable[int]) -> None:
        for task in tasks:
            self.unstepped.pop(task, None)

    def note_ends(self, tasks: Iterable[int]) -> None:
        for task in tasks:
            self.memories.pop(task, None)

    def note_reset(self, tasks: Sequence[int]) -> None:
        self.unstepped.update(dict.fromkeys(tasks, _START))
        self.note_ends(tasks)

    def note_rollout(self, tasks: range, carry: Carry, ended: Iterable[int]) -> None:
        """``ended`` are the tasks that were done at some step."""
        rows = zip(carry.starts.tolist(), carry.rewards.tolist(), carry.masks or repeat(None), strict=False)
        self.unstepped.update(zip(tasks, rows, strict=True))
        if carry.memory:
            self.memories.update(zip(tasks, zip(*carry.memory, strict=True), strict=True))
            self.note_ends((carry.starts.nonzero()[0] + tasks.start).tolist())
        elif self.memories:
            self.note_ends(ended)

    def is_masked(self, tasks: Sequence[int]) -> bool:
        """Whether these tasks give action masks in their infos, as their latest resets show."""
        distinct = {self._table.reset_infos.get(task) for task in tasks}
        key = masks.KEY.encode()  # looking for it first spares unpacking most infos
        return any(each and key in each and masks.KEY in unpack(each) for each in distinct)

    def carry(self, tasks: Sequence[int], first: FirstMemory, buffers: Buffers) -> Carry:
        """What an actor with this ``first`` memory goes on from."""
        masked = self.is_masked(tasks)
        starts, rewards, found = zip(*(self._latest(task, buffers, masked) for task in tasks), strict=True)
        shapes = (np.shape(reward) for start, reward in zip(starts, rewards, strict=True) if not start)
        shape = next(shapes, buffers.shown_rewards().shape[1:])
        rewards = tuple(0.0 if start else reward for start, reward in zip(starts, rewards, strict=True))
        memory = first.for_tasks(len(tasks))
        for row, task in enumerate(tasks):
            if (kept := self.memories.get(task)) is None:
                continue
            if first.fits(kept):
                for leaf, part in zip(memory, kept, strict=True):
                    leaf[row] = part
            elif first.leaves:
                notice("The pool's memory is of an actor of another form, so this one begins from start().")
        return Carry(
            np.array(starts),
            np.array([np.broadcast_to(reward, shape) for reward in rewards]),
            list(found) if masked else None,
            memory,
        )

    def saved(self, task: int, buffers: Buffers) -> dict[str, Any]:
        """One task's entries as plain data. One that was restarted is saved in its new episode."""
        restarted = task in self._table.health.restarted
        latest = _START if restarted else self._latest(task, buffers, self.is_masked([task]))
        memory = () if latest.starts else self.memories.get(task, ())
        return latest._asdict() | {"memory": list(map(np.asarray, memory))}

    def info_masks(self, buffers: Buffers) -> list[Any]:
        """For each task, the mask in the info that came with its present state, or None."""
        return [self._latest(task, buffers, True).mask for task in self._table.tasks]

    def load(self, task: int, saved: Mapping[str, Any] | None) -> None:
        """Take over what ``saved`` gave. A task that had never been reset has None."""
        self.note_reset([task])
        if saved:
            self.unstepped[task] = saved["starts"], saved["reward"], saved["mask"]
            if saved["memory"]:
                self.memories[task] = saved["memory"]

    def _latest(self, task: int, buffers: Buffers, masked: bool) -> _Latest:
        if task in self.unstepped:
            latest = _Latest(*self.unstepped[task])
        elif buffers.ends[task]:
            latest = _START
        else:
            latest = _Latest(
                False, buffers.shown_rewards()[task].tolist(), masked and _mask_in(buffers.infos.get(task))
            )
        if masked and latest.starts:
            return latest._replace(mask=_mask_in(self._table.reset_infos.get(task)))
        return latest if masked else latest._replace(mask=None)


def _mask_in(packed_info: bytes | None) -> Any:
    return masks.mask_in(unpack(packed_info)) if packed_info else None
