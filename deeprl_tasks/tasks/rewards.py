"""Rewards with several parts, as MO-Gymnasium's envs give them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.gym import envs

_SCALARISER = "mo_gymnasium.wrappers.wrappers.LinearReward"


def reward_parts(task: Any) -> int:
    """The length of the vectors that the task's ``reward_space`` declares, or 0 if it has none.

    An unknown wrapper may still turn them into numbers. Only a step shows that.
    """
    scalariser = envs.class_at(_SCALARISER) or ()
    for layer in (task, *envs.layers(task.env)):
        if isinstance(layer, scalariser):
            return 0
        # Old Gym's wrappers forward attributes, so ask each layer only for its own.
        if "reward_space" in getattr(layer, "__dict__", ()) or hasattr(type(layer), "reward_space"):
            shape: Any = getattr(layer.reward_space, "shape", None) or ()
            return int(shape[0]) if len(shape) == 1 and shape[0] > 1 else 0
    return 0


def as_parts(reward: Any, count: int) -> NDArray[np.float64]:
    """A copy of ``reward`` as a vector of ``count`` floats."""
    array = np.asarray(reward)
    if array.shape != (count,) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected {count} numbers as the reward, as the reward_space says, but found {reward!r}."
        )
    return array.astype(np.float64)
