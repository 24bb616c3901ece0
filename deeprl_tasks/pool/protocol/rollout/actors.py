"""Actors: policies that have a memory, and see more of a step than its states."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Seen(NamedTuple):
    """What an actor acts on. Each field has a row per task, as tensors if the actor is a torch module."""

    states: Any
    #: Whether the state follows a reset or a `done`, and so begins an episode.
    starts: NDArray[np.bool_]
    #: The rewards of the steps that led to the states, and 0 where an episode begins.
    rewards: NDArray[np.float64]
    #: The tasks' indices in their pool.
    ids: NDArray[np.int64]
    #: True for each action that is allowed. None if the tasks have no mask.
    action_mask: Any = None
    #: Which agents must act. None if each task has only one.
    acting: NDArray[np.bool_] | None = None
    #: Which agents are in the game. None if each task has only one.
    present: NDArray[np.bool_] | None = None


class Actor:
    """The base class of policies with memory. Whoever plays one keeps each task's memory for it."""

    def start(self, observation_space: Any, action_space: Any) -> Any:
        """One task's memory at the start of an episode: an array, or dicts, tuples and lists of arrays."""
        return None

    def act(self, seen: Seen, memory: Any) -> tuple[Any, Any]:
        """Return the actions, or a ``PolicyOutput``, and the new memory. All have a row per task."""
        raise NotImplementedError
