"""Action masks: finding a task's, and drawing an action that it allows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.tasks.gym.spaces import Space

#: Gymnasium keeps a mask under this key of the info, and PettingZoo of the state.
KEY = "action_mask"
#: sb3-contrib calls a method of this name.
METHOD = "action_masks"


def mask_in(*holders: Any) -> Any:
    """The mask in the first of these infos or states that has one, or None."""
    return next((each[KEY] for each in holders if isinstance(each, Mapping) and KEY in each), None)


def legal_action(space: Space, mask: Any) -> Any:
    """A sample of ``space`` among the choices that ``mask`` allows. Only discrete parts are masked."""
    if mask is None:
        return space.sample()
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return {key: legal_action(part, mask.get(key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and len(mask) == len(space):
        return tuple(map(legal_action, space.spaces, mask))
    if isinstance(space, spaces.Discrete):
        return int(space.start) + _choices(space, [int(space.n)], mask)[0]
    if isinstance(space, spaces.MultiDiscrete):
        choices = _choices(space, space.nvec.ravel().tolist(), mask)
        return (space.start + np.reshape(choices, space.shape)).astype(space.dtype)
    return space.sample()


def _choices(space: Space, sizes: list[int], mask: Any) -> list[int]:
    flags = flat_mask(mask)
    if len(flags) != sum(sizes):
        raise ValueError(f"Expected an action mask of {sum(sizes)} flags, for {space}, but found {mask!r}.")
    allowed = [part.nonzero()[0] for part in np.split(flags, np.cumsum(sizes[:-1], dtype=int))]
    if not all(map(len, allowed)):
        raise ValueError(f"The action mask {mask!r} allows no action, but the episode has not ended.")
    return [int(part[space.np_random.integers(len(part))]) for part in allowed]


def flat_mask(mask: Any) -> np.ndarray[Any, Any]:
    """The flags of all parts in one row, as sb3-contrib takes them."""
    if isinstance(mask, tuple | list) and mask:
        return np.concatenate([flat_mask(part) for part in mask])
    return np.ravel(mask)
