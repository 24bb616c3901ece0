"""A choice of normalisers, fitted to the rewards of one task or pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.normalizers.base import Array
from deeprl_tasks.normalizers.returns import ReturnNormalizer
from deeprl_tasks.normalizers.transform import Present, bind

ALL = slice(None)


class Rewards:
    """Maps rewards, and keeps the discounted returns for each ``ReturnNormalizer``.

    ``axes`` is ``(tasks,)`` or ``(tasks, agents)``, all of which share their statistics. If a reward has
    several ``parts``, each has statistics of its own.
    """

    def __init__(self, choice: Any, axes: tuple[int, ...], parts: int) -> None:
        if isinstance(choice, dict):
            raise ValueError(f"Normalisers were given for the keys {list(choice)}, but a reward has no keys.")
        self._axes, self._parts, shape = axes, parts, (parts,) if parts else ()
        space: Any = spaces.Box(-np.inf, np.inf, shape, np.float64)
        #: Each normaliser, bound. A `ReturnNormalizer` also has its returns, laid out as a step's rewards.
        self._stages = []
        for normalizer in choice:
            returns = np.zeros(axes + space.shape) if isinstance(normalizer, ReturnNormalizer) else None
            self._stages.append((normalizer, bound := bind(space, [normalizer]), returns))
            space = bound.space
        if space.shape != shape:
            kept = f"{parts} numbers" if parts else "one number"
            raise ValueError(f"A reward must stay {kept}, but its normaliser gives the shape {space.shape}.")
        self._returns = [returns for *_, returns in self._stages if returns is not None]

    def __call__(
        self, rewards: Array, ends: Array | None, tasks: Any = ALL, present: Present = None
    ) -> Array:
        """Normalise some steps of ``tasks``. Each array has an axis of steps, followed by ``axes``.

        Rewards that are not ``present`` stay 0. If ``ends`` is None, the returns stand still.
        """
        if self._parts and rewards.ndim == 1 + len(self._axes):
            # A wrapper has turned the declared vectors into numbers, which only a step can show.
            return self(np.repeat(rewards[..., None], self._parts, -1), ends, tasks, present)[..., 0]
        for normalizer, bound, all_returns in self._stages:
            if all_returns is None or ends is None:
                rewards = bound(rewards, present)
                continue
            returns, scaled = all_returns[tasks], np.empty(rewards.shape)
            for step, (its_rewards, its_ends) in enumerate(zip(rewards, ends, strict=True)):
                rows = ALL if present is None else present[step]
                returns[rows] = normalizer.advance(returns[rows], its_rewards[rows])
                returns[its_ends] = 0
                scaled[step] = bound.map(its_rewards)  # which keeps zeros
            all_returns[tasks], rewards = returns, scaled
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


def rewarded_agents(present: Any, ended: Any, dones: Any) -> Any:
    """The agents that a step has rewards for. After a done, ``present`` is of the next episode."""
    return ended | (present & ~dones[..., None])
