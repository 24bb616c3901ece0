"""Checks the actions for multi-agent tasks, before any task moves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.agents.spaces import JoinedSpace
from deeprl_tasks.pool.data.actions import ActionChecker, Actions


class AgentsActionChecker:
    """An ``ActionChecker`` that lets agents which do not act have any number as their action."""

    def __init__(self, joined: JoinedSpace) -> None:
        self._joined, self._check = joined, ActionChecker(joined.space)

    def __call__(self, actions: Any, acting: NDArray[np.bool_]) -> Actions:
        """``acting`` has a row for each task."""
        try:
            return self._check(actions, len(acting))
        except (TypeError, ValueError) as error:
            try:
                actions = self._with_valid_idle_actions(to_numpy(actions), acting)
            except (TypeError, ValueError):
                raise type(error)(f"{error} {self._form()}") from None
        return self._check(actions, len(acting))

    def _with_valid_idle_actions(self, actions: Any, acting: NDArray[np.bool_]) -> Any:
        layout, columns = self._joined.layout, []
        for leaf, column, owner in zip(
            layout.leaves, layout.split(actions, "actions"), self._joined.owners, strict=True
        ):
            if leaf.loose:
                raise TypeError("It has no range to be outside of.")
            numbers, mask = leaf.numbers(column, "actions", len(acting)), acting[:, owner]
            mask = mask.reshape(*mask.shape, *[1] * (numbers.ndim - mask.ndim))
            columns.append(np.where(mask, numbers, getattr(leaf.space, "start", 0)))
        return layout.join(columns)

    def _form(self) -> str:
        agents = f"{list(self._joined.agents)!r:.200}"
        if self._joined.has_axis:
            return f"After the axis of tasks comes an axis of agents, in the order {agents}."
        return f"The agents' action spaces differ, so give a dict with a batch for each of {agents}."
