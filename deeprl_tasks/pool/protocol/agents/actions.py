"""Checks the actions for multi-agent tasks, before any task moves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.protocol.actions import ActionChecker, Actions, action_checker
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace


class AgentsActionChecker:
    """An ``ActionChecker`` that lets agents which do not act have any number as their action."""

    def __init__(self, joined: JoinedSpace) -> None:
        self._joined, self._check = joined, action_checker(joined.space)
        #: The positions of the leaves that have a tuple in place of an axis of agents.
        self._loose = [
            place for place, leaf in enumerate(joined.layout.leaves) if leaf.loose and joined.has_axis
        ]

    def __call__(self, actions: Any, acting: NDArray[Any]) -> Actions:
        """``acting`` has a row for each task, which is not zero for the agents that act."""
        try:
            checked = self._check(actions, len(acting))
        except (TypeError, ValueError) as error:
            try:
                columns = self._with_valid_idle_actions(to_numpy(actions), acting.astype(bool))
            except (TypeError, ValueError):
                raise type(error)(f"{error} {self._form()}") from None
            return self._checked_by_agent(columns, len(acting))
        for action in checked if self._loose else ():
            self._check_lengths(self._joined.layout.split(action, "actions"))
        return checked

    def _with_valid_idle_actions(self, actions: Any, acting: NDArray[np.bool_]) -> list[NDArray[Any]]:
        layout, columns = self._joined.layout, []
        for leaf, column, owner in zip(
            layout.leaves, layout.split(actions, "actions"), self._joined.owners, strict=True
        ):
            if leaf.loose:
                raise TypeError("It has no range to be outside of.")
            numbers, mask = leaf.numbers(column, "actions", len(acting)), acting[:, owner]
            mask = mask.reshape(*mask.shape, *[1] * (numbers.ndim - mask.ndim))
            columns.append(np.where(mask, numbers, getattr(leaf.space, "start", 0)))
        return columns

    def _checked_by_agent(self, columns: list[NDArray[Any]], count: int) -> Actions:
        """Like ``_check``, but its error names the agent."""
        joined = self._joined
        try:
            return self._check(joined.layout.join(columns), count)
        except ValueError:
            for index, (agent, space) in enumerate(joined.by_agent.items() if joined.has_axis else ()):
                try:
                    ActionChecker(space)(joined.layouts[0].join([each[:, index] for each in columns]), count)
                except ValueError as error:
                    raise ValueError(f"Agent {agent!r}: {error}") from None
            raise

    def _check_lengths(self, leaves: list[Any]) -> None:
        for leaf in (leaves[place] for place in self._loose):
            if not isinstance(leaf, tuple | list) or len(leaf) != len(self._joined.agents):
                raise ValueError(f"Expected an action for each agent, but found {leaf!r:.80}. {self._form()}")

    def _form(self) -> str:
        agents = f"{list(self._joined.agents)!r:.200}"
        if self._joined.has_axis:
            return f"After the axis of tasks comes an axis of agents, in the order {agents}."
        return f"The agents' action spaces differ, so give a dict with a batch for each of {agents}."
