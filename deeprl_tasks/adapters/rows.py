"""The rows of a vector env: one for each task of a pool, or for each agent of each task.

A row cannot pause while its agent is out of the game. So each such step counts as an episode of its own,
which terminates with no reward. Then no value is bootstrapped across it, and an agent's first state always
follows an end, as recurrent policies and frame stacks expect.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, product
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.inspection import action_space_of
from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.layout import Layout, Leaf
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space, copy_of, equal_spaces

#: The key of each row's info that says whether its agent was out of the game.
ABSENT = "absent"

T = TypeVar("T")


class Rows:
    """A row for each task. It keeps nothing about the episodes under way."""

    #: The number of rows of one task. They share its env, and so its seeds, options and attributes.
    width = 1

    def __init__(self, tasks: ParallelizedTask) -> None:
        self.tasks = tasks

    def __len__(self) -> int:
        return len(self.tasks) * self.width

    def spaces(self) -> tuple[Space, Space]:
        """Of one row's states and actions. They are copies, since scripts and wrappers edit them."""
        if self.tasks.observation_space is None:
            self.tasks.reset()  # the tasks declare none, so only a state can show it
        return copy.deepcopy(self.tasks.observation_space), copy.deepcopy(action_space_of(self.tasks))

    def for_each_row(self, by_task: Iterable[T]) -> list[T]:
        return [value for value in by_task for _ in range(self.width)]

    def for_each_task(self, by_row: Sequence[T]) -> list[T]:
        """A task takes the value of its first row."""
        return list(by_row[:: self.width])

    def tasks_to_reset(self, rows: list[int]) -> list[int]:
        return rows

    def states(self, batch: Any) -> Any:
        """A copy of the pool's ``batch``, in rows."""
        return copy_of(batch)

    def actions(self, by_row: Any) -> Any:
        """The pool's batch of these actions."""
        return by_row

    def reset_infos(self) -> list[Info]:
        return self.tasks.reset_infos


class RowStep(NamedTuple):
    """What one step was for one agent's row."""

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


class AgentRows(Rows):
    """A multi-agent pool as a learner that knows one agent sees it: a row for each agent, task by task."""

    #: ``absent()`` when the latest actions were given.
    absent_before: NDArray[np.bool_]

    def __init__(self, tasks: ParallelizedTask) -> None:
        if tasks.turn_based:
            raise TypeError(
                f"This interface has every agent act in every step, but {tasks.name} is turn-based. Build "
                "its parallel_env if it has one, or step the pool itself, whose `acting` says who moves."
            )
        self.tasks, self.agents, self.width = tasks, tasks.agents, len(tasks.agents)
        self.layout = Layout(_shared(tasks.observation_spaces, "observation", tasks.name))
        self._actions = Layout(_shared(tasks.action_spaces, "action", tasks.name))

    def spaces(self) -> tuple[Space, Space]:
        return copy.deepcopy(self.layout.space), copy.deepcopy(self._actions.space)

    def absent(self) -> NDArray[np.bool_]:
        """For each row, whether its agent is out of the game now."""
        return ~np.ravel(self.tasks.acting)

    def tasks_to_reset(self, rows: list[int]) -> list[int]:
        """Those whose rows are all among ``rows``. The row of an absent agent needs no reset."""
        chosen, absent = np.isin(range(len(self)), rows).reshape(-1, self.width), self.absent()
        for row in rows:
            if not (absent[row] or chosen[row // self.width].all()):
                first = row - row % self.width
                raise ValueError(
                    f"reset_mask has row {row}, whose agent is in a game and cannot be reset alone. "
                    f"To reset its task, set all of the rows {first} to {first + self.width - 1}."
                )
        return [task for task, flags in enumerate(chosen) if flags.all()]

    def states(self, batch: Any) -> Any:
        columns = zip(self.layout.leaves, self.layout.split(batch, "the states"), strict=True)
        return self.layout.join(
            [
                tuple(chain(*column)) if leaf.loose else column.reshape(len(self), *leaf.shape).copy()
                for leaf, column in columns
            ]
        )

    def actions(self, by_row: Any) -> Any:
        self.absent_before, columns = self.absent(), self._actions.split(to_numpy(by_row), "actions")
        try:
            return self._actions.join([*map(self._by_task, self._actions.leaves, columns)])
        except ValueError as error:
            remedy = f"Give one for each of the {self.width} agents of each of the {len(self.tasks)} tasks."
            raise ValueError(f"{error} {remedy}") from None

    def reset_infos(self) -> list[Info]:
        by_task = (info.get("agents", {}) for info in self.tasks.reset_infos)
        return [infos.get(agent, {}) for infos, agent in product(by_task, self.agents)]

    def steps(self, infos: Sequence[Info], absent: NDArray[np.bool_]) -> list[RowStep]:
        """What a step with the pool's ``infos`` was for each row. The ``absent`` ones took no part in it."""
        steps = []
        for (info, agent), is_absent in zip(product(infos, self.agents), absent.tolist(), strict=True):
            own = dict(info["agents"][agent], **({"restarted": True} if "restarted" in info else {}))
            if is_absent:
                zeros = [
                    None if each.loose else np.zeros(each.shape, each.dtype) for each in self.layout.leaves
                ]
                steps.append(RowStep(own, True, terminated=True, last_state=self.layout.join(zeros)))
            elif "terminal_observation" in own:
                cut_short, last_state = own.pop(TRUNCATED), own.pop("terminal_observation")
                steps.append(RowStep(own, False, not cut_short, cut_short, last_state))
            else:
                steps.append(RowStep(own, False))
        return steps

    def action_masks(self, from_method: Sequence[Any]) -> list[Any]:
        """Each row's flat mask, or None: from its task's method, else from its state, else from its info."""
        in_states = masks.mask_in(self.tasks.latest_states())
        found: list[Any] = []
        for task, (given, in_infos) in enumerate(zip(from_method, self.tasks.info_masks, strict=True)):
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

    def _by_task(self, leaf: Leaf, column: Any) -> Any:
        if not leaf.loose:
            return leaf.numbers(column, "actions", len(self)).reshape(-1, self.width, *leaf.shape)
        if len(column) != len(self):
            raise ValueError(f"Expected {len(self)} actions{leaf.path}, but found {len(column)}.")
        return [tuple(column[first : first + self.width]) for first in range(0, len(self), self.width)]


def _shared(by_agent: Mapping[Any, Space], kind: str, name: str) -> Space:
    (first, space), *others = by_agent.items()
    for agent, other in others:
        if not equal_spaces(space, other):
            raise TypeError(
                f"One policy plays all rows, so the agents of {name} need the same {kind} space, but "
                f"{first!r} has {space} and {agent!r} has {other}. Pad them, as SuperSuit's wrappers do, "
                "or step the pool itself."
            )
    return space
