"""A choice of normalisers, fitted to the rewards of one task or pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.normalizers.base import Array
from deeprl_tasks.normalizers.returns import ReturnNormalizer
from deeprl_tasks.normalizers.transform import Mapper, bind

ALL = slice(None)


class Rewards:
    """Maps the rewards of ``count`` tasks, and keeps their returns for each ``ReturnNormalizer``."""

    def __init__(self, choice: Any, count: int) -> None:
        space: Any = spaces.Box(-np.inf, np.inf, (), np.float64)
        if isinstance(choice, dict):
            raise ValueError(f"Normalisers were given for the keys {list(choice)}, but a reward has no keys.")
        self._stages: list[tuple[Any, Mapper, Array | None]] = []
        for normalizer in choice:
            has_returns = isinstance(normalizer, ReturnNormalizer)
            returns = np.zeros((count, *space.shape)) if has_returns else None
            mapper, space = bind(space, [normalizer])
            self._stages.append((normalizer, mapper, returns))
        if space.shape != ():
            raise ValueError(
                f"A reward must stay one number, but its normaliser gives the shape {space.shape}."
            )
        self._returns = [returns for _, _, returns in self._stages if returns is not None]

    def __call__(self, rewards: Array, ends: Array, tasks: Any = ALL) -> Array:
        """Normalise some steps of ``tasks``. Both arrays start with the axes (steps, tasks)."""
        for normalizer, mapper, returns in self._stages:
            if returns is None:
                rewards = mapper(rewards)
                continue
            scaled = np.empty(rewards.shape)
            for step, (its_rewards, its_ends) in enumerate(zip(rewards, ends, strict=True)):
                advanced = normalizer.advance(returns[tasks], its_rewards)
                advanced[its_ends] = 0
                returns[tasks] = advanced
                scaled[step] = mapper(its_rewards)
            rewards = scaled
        return np.asarray(rewards, np.float64)

    def begin(self, tasks: Any = ALL) -> None:
        """Count the returns of ``tasks`` from 0."""
        for returns in self._returns:
            returns[tasks] = 0

    def get_state(self) -> list[dict[str, Any]]:
        return [{"returns": returns.tolist()} for returns in self._returns]

    def set_state(self, state: Sequence[Mapping[str, Any]]) -> None:
        for returns, its in zip(self._returns, state, strict=True):
            if (shape := np.shape(its.get("returns", 0))) != returns.shape:
                raise ValueError(
                    f"Expected returns of shape {returns.shape}, a row per task, but found {shape}."
                )
            returns[:] = its["returns"]
