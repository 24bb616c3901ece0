"""A multi-agent pool as a learner that knows one agent sees it: with a row for each agent, task by task.

A row cannot pause while its agent is out of the game. So each such step counts as an episode of its own,
which terminates with no reward. Then no value is bootstrapped across it, and an agent's first state always
follows an end, as recurrent policies and frame stacks expect.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.layout import Layout, Leaf
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space, equal_spaces

#: The key of each row's info that says whether its agent was out of the game.
ABSENT = "absent"

T = TypeVar("T")


class RowStep(NamedTuple):
    """What one step was for one row."""

    #: The agent's own, without the two keys that tell of its end.
    info: Info
    absent: bool
    terminated: bool = False
    truncated: bool = False
    #: None unless the row is done.
    last_state: Any = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class AgentRows:
    """Converts between the pool's batches and rows. It keeps nothing about the episodes under way."""

    def __init__(self, tasks: ParallelizedTask) -> None:
        if tasks.turn_based:
            raise TypeError(
                f"This interface has every agent act in every step, but {tasks.name} is turn-based. Build "
                "its parallel_env if it has one, or step the pool itself, whose `acting` says who moves."
            )
        self._tasks, self.agents = tasks, tasks.agents or ()
        self.observation_space = _shared(tasks.observation_spaces, "observation", tasks.name)
        self.action_space = _shared(tasks.action_spaces, "action", tasks.name)
        self.layout, self._actions = Layout(self.observation_space), Layout(self.action_space)

    def __len__(self) -> int:
        return len(self._tasks) * len(self.agents)

    def task_of(self, row: int) -> int:
        return row // len(self.agents)

    def rows_of(self, task: int) -> range:
        return range(task * len(self.agents), (task + 1) * len(self.agents))

    def for_each_row(self, by_task: Iterable[T]) -> list[T]:
        return [value for value in by_task for _ in self.agents]

    def for_each_task(self, by_row: Sequence[T]) -> list[T]:
        """Seeds and options are for a whole task, which takes those of its first row."""
        return list(by_row[:: len(self.agents)])

    def absent(self) -> list[bool]:
        """For each row, whether its agent is out of the game now."""
        absent: list[bool] = (~np.ravel(self._tasks.acting)).tolist()
        return absent

    def states(self, batch: Any) -> Any:
        """A copy of the pool's ``batch``, in rows."""
        columns = zip(self.layout.leaves, self.layout.split(batch, "the states"), strict=True)
        return self.layout.join(
            [
                tuple(chain(*column)) if leaf.loose else column.reshape(len(self), *leaf.shape).copy()
                for leaf, column in columns
            ]
        )

    def actions(self, by_row: Any) -> Any:
        """The pool's batch of these actions."""
        columns = zip(self._actions.leaves, self._actions.split(to_numpy(by_row), "actions"), strict=True)
        return self._actions.join([self._by_task(leaf, column) for leaf, column in columns])

    def action_masks(self, from_method: Sequence[Any]) -> list[Any]:
        """Each row's flat mask, or None: from its task's method, else from its state, else from its info."""
        in_states = masks.mask_in(self._tasks.latest_states())
        found: list[Any] = []
        for task, (given, in_infos) in enumerate(zip(from_method, self._tasks.info_masks, strict=True)):
            joined = in_infos if given is None else given
            for index, agent in enumerate(self.agents):
                if given is None and in_states is not None:
                    parts = in_states if isinstance(in_states, tuple) else (in_states,)
                    found.append([part[task, index] for part in parts])
                elif isinstance(joined, Mapping):
                    found.append(joined.get(agent))
                else:  # a method may give one mask for all
                    found.append(joined[index] if np.ndim(joined) > 1 else joined)
        return [None if mask is None else masks.flat_mask(mask).astype(bool) for mask in found]

    def reset_infos(self) -> list[Info]:
        """Each agent's own info from its task's latest reset."""
        by_task = (info.get("agents", {}) for info in self._tasks.reset_infos)
        return [infos.get(agent, {}) for infos in by_task for agent in self.agents]

    def steps(self, task: int, info: Info, absent: Sequence[bool]) -> list[RowStep]:
        """The rows of a task that has stepped. ``absent`` is from before the step, and is for all rows."""
        steps = []
        for row, agent in zip(self.rows_of(task), self.agents, strict=True):
            own = dict(info["agents"][agent], **({"restarted": True} if "restarted" in info else {}))
            if absent[row]:
                steps.append(self.absent_step(own))
            elif "terminal_observation" in own:
                cut_short, last_state = own.pop(TRUNCATED), own.pop("terminal_observation")
                steps.append(RowStep(own, False, not cut_short, cut_short, last_state))
            else:
                steps.append(RowStep(own, False))
        return steps

    def absent_step(self, info: Info) -> RowStep:
        zeros = [None if leaf.loose else np.zeros(leaf.shape, leaf.dtype) for leaf in self.layout.leaves]
        return RowStep(info, True, terminated=True, last_state=self.layout.join(zeros))

    def _by_task(self, leaf: Leaf, column: Any) -> Any:
        remedy = (
            f"Give one for each of the {len(self.agents)} agents of each of the {len(self._tasks)} tasks."
        )
        if leaf.loose:
            if len(column) != len(self):
                raise ValueError(
                    f"Expected {len(self)} actions{leaf.path}, but found {len(column)}. {remedy}"
                )
            return [tuple(column[row] for row in self.rows_of(task)) for task in range(len(self._tasks))]
        try:
            return leaf.numbers(column, "actions", len(self)).reshape(-1, len(self.agents), *leaf.shape)
        except ValueError as error:
            raise ValueError(f"{error} {remedy}") from None


def _shared(by_agent: Any, kind: str, name: str) -> Space:
    (first, space), *others = by_agent.items()
    for agent, other in others:
        if not equal_spaces(space, other):
            raise TypeError(
                f"One policy plays all rows, so the agents of {name} need the same {kind} space, but "
                f"{first!r} has {space} and {agent!r} has {other}. Pad them, as SuperSuit's wrappers do, "
                "or step the pool itself."
            )
    shared: Space = space
    return shared
