"""Whether a task's states fit what it declares, and if not, which part does not."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.pool.protocol.layout import Layout, Leaf, space_like
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym.spaces import Space, dims_of, fits_dims, gymnasium_space
from deeprl_tasks.testing.time_steps import first_of


class SpaceChecker:
    """Checks states against a task's observation space or, without one, against its first state's layout."""

    def __init__(self, declared: Space | None, first_state: Any) -> None:
        self._declared = declared is not None
        self.space = space_like(first_state) if declared is None else declared
        self._layout = Layout(self.space)

    def violation(self, state: Any, what: str) -> str | None:
        try:
            for leaf, part in zip(self._layout.leaves, self._layout.split(state, what), strict=True):
                if leaf.loose:
                    _check_loose(leaf, part, what)
                else:
                    self._check_numbers(leaf, part, what)
        except ValueError as error:
            return str(error)
        return None

    def _check_numbers(self, leaf: Leaf, part: Any, what: str) -> None:
        array, space = leaf.numbers(part, what), leaf.space
        if not self._declared:
            leaf.cast(array, what)
        what += leaf.path
        unusable = ~np.isfinite(array)
        if self._declared and isinstance(space, spaces.Box) and unusable.any():
            unusable &= (array != space.low) & (array != space.high)  # an infinite bound allows that infinity
        if unusable.any():
            position, index = first_of(array, unusable)
            raise ValueError(f"Expected {what} to be finite, but {what}{position} is {array[index]}.")
        if not self._declared or _contains(space, part):
            return
        if isinstance(space, spaces.Box):
            if (outside := (array < space.low) | (array > space.high)).any():
                position, index = first_of(array, outside)
                raise ValueError(
                    f"Expected {what}{position} from {space.low[index]!s} to {space.high[index]!s}, "
                    f"but found {array[index]!s}. Clip it, or widen the space."
                )
            if not np.can_cast(array.dtype, leaf.dtype):
                raise ValueError(
                    f"Expected {what} to have the space's dtype {leaf.dtype}, but found {array.dtype}. "
                    "Convert it, or change the space."
                )
        raise ValueError(f"Expected {what} to be in {space}, but found {part!r:.100}.")


def _check_loose(leaf: Leaf, part: Any, what: str) -> None:
    if not _contains(leaf.space, part):
        raise ValueError(f"Expected {what}{leaf.path} to be in {leaf.space}, but found {part!r:.100}.")


def _contains(space: Any, value: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # Box warns of a list, and takes it
            return bool(space.contains(value))
    except NotImplementedError:
        return True


def wrong_dims(task: BaseTask, observation_space: Space) -> str | None:
    """What is wrong with ``state_dim`` or ``action_dim``, or None."""
    return _wrong_dims("state_dim", task.state_dim, observation_space) or _wrong_dims(
        "action_dim", task.action_dim, gymnasium_space(task.action_space)
    )


def _wrong_dims(name: str, dims: Any, space: Any) -> str | None:
    # Other spaces have no single right value: for an image it may be the channels or the pixels.
    plain = isinstance(space, spaces.Discrete) or (isinstance(space, spaces.Box) and len(space.shape) == 1)
    if not plain or fits_dims(space, dims):
        return None
    return f"Its {name} is {dims!r}, but its {name.removesuffix('_dim')}s call for {dims_of(space)}."
