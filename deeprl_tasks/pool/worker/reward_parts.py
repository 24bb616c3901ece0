"""Rewards with several parts: one for each agent, or for each objective of an env with a ``reward_space``.

The rest of the pool counts their sum as the reward. The parts travel beside it, in ``Buffers.part_rewards``.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.monitor.recorder import EPISODE_SUMS, part_keys
from deeprl_tasks.pool.protocol.buffers import MIXED_REWARDS, NUMBER, VECTOR, Buffers
from deeprl_tasks.tasks.base import BaseTask, PoolHooks, five_values
from deeprl_tasks.tasks.rewards import as_parts

_Result: TypeAlias = tuple[Any, ...]


class RewardParts:
    """Checks one task's rewards, and adds up each part over the episode."""

    def __init__(self, task: BaseTask, names: Sequence[Any]) -> None:
        self._task = task
        #: The parts' keys in ``info["episode"]``, and their columns in episode files.
        self.keys = part_keys(names)
        self.returns = np.zeros(len(names))

    def around(self, hooks: PoolHooks) -> PoolHooks:
        """Hooks whose ``step`` gives a vector of floats as the reward, unless the env is scalarised."""
        return replace(hooks, step=partial(self._checked_step, hooks.step), engine=None)

    def summed_step(self, step: Callable[[Any], _Result], buffers: Buffers, row: int, action: Any) -> _Result:
        """Call a ``step`` from ``around``, write the parts to their row, and give their sum as the reward."""
        state, reward, terminated, truncated, info = result = five_values(self._task, step(action))
        if getattr(reward, "shape", ()) != self.returns.shape:
            buffers.reward_kinds[row] = NUMBER
            return result
        if not buffers.layout.reward_parts:
            raise ValueError(MIXED_REWARDS)
        buffers.part_rewards[row], buffers.reward_kinds[row] = reward, VECTOR
        if terminated or truncated:
            sums = dict(zip(self.keys, self.returns.tolist(), strict=True))
            info = {**(info or {}), EPISODE_SUMS: sums | (info or {}).get(EPISODE_SUMS, {})}
        return state, float(reward.sum()), terminated, truncated, info

    def _checked_step(self, step: Callable[[Any], _Result], action: Any) -> _Result:
        state, reward, *rest = five_values(self._task, step(action))
        if np.size(reward) != 1:
            reward = as_parts(reward, len(self.returns))
            self.returns += reward
        return state, reward, *rest
