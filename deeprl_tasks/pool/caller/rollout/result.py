"""What a rollout returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool import upgrade


@dataclass(frozen=True)
class Rollout:
    """``steps`` steps of ``n`` tasks. ``states[t]`` is what the policy saw when it chose ``actions[t]``."""

    #: These six, and each of `extras`, start with the axes (steps, n).
    states: Any
    actions: Any
    rewards: NDArray[np.float64]
    dones: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    #: Where an end is a restart after a failure, as ``info["restarted"]`` says after a step.
    restarted: NDArray[np.bool_]
    extras: dict[str, NDArray[Any]]
    #: The states after the last step, one per task.
    next_states: Any
    #: A batch with the last state of each `done`, in the order of ``dones.nonzero()``.
    terminal_observations: Any
    #: The episodes that ended: each has ``r``, ``l``, ``t``, ``step``, ``task`` and the `info_keywords`.
    episodes: list[dict[str, Any]]
    #: The memory that an actor got at step 0, with a row per task.
    memory: Any = None
    #: For each of `info_keys`, an array that starts with the axes (steps, n): of floats with NaN for
    #: gaps, or else of objects with None.
    infos: dict[str, NDArray[Any]] = field(default_factory=dict)

    #: The rest is None unless the tasks have several agents. These three go with `states`.
    acting: NDArray[np.bool_] | None = None
    present: NDArray[np.bool_] | None = None
    global_states: Any = None
    #: These three go with `next_states`.
    next_acting: NDArray[np.bool_] | None = None
    next_present: NDArray[np.bool_] | None = None
    next_global_states: Any = None
    #: This goes with `terminal_observations`.
    terminal_global_states: Any = None
    #: Whether each agent ended in each step, with the axes (steps, n, agents).
    agent_terminated: NDArray[np.bool_] | None = None
    agent_truncated: NDArray[np.bool_] | None = None
    #: A batch with the last state of each agent that ended, by step, then task, then agent. If the agents'
    #: spaces differ, it is a dict with such a batch for each agent.
    agent_terminal_observations: Any = None

    #: The name from which the pool made its tasks. None if it had a function, or is normalised.
    made_from: str | None = field(default=None, repr=False)
    #: For `successors`: the paths of the parts of a state that have no fixed size, and whether the agents'
    #: states share an axis.
    loose_parts: tuple[str, ...] = field(default=(), repr=False)
    agent_axis: bool = field(default=True, repr=False)

    @property
    def terminated(self) -> NDArray[np.bool_]:
        """The ends that came by the rules of the game."""
        return self.dones & ~self.truncated

    @cached_property
    def successors(self) -> Any:
        """Laid out like ``states``: the state that each action led to. At an end, that is the last state."""
        found = self._each(_shifted, self.states, self.next_states)
        found = self._each(partial(_put, self.dones), found, self.terminal_observations)
        if self.agent_terminated is None or self.agent_truncated is None:
            return found
        ended, last = self.agent_terminated | self.agent_truncated, self.agent_terminal_observations
        if self.agent_axis:
            return self._each(partial(_put, ended), found, last)
        return {
            agent: self._each(partial(_put, ended[..., index]), part, last[agent], f"[{agent!r}]")
            for index, (agent, part) in enumerate(found.items())
        }

    def _each(self, function: Callable[[Any, Any], Any], one: Any, other: Any, path: str = "") -> Any:
        """Apply ``function`` to each pair of arrays, tensors or loose parts in two batches of states."""
        if isinstance(one, dict):
            return {key: self._each(function, one[key], other[key], f"{path}[{key!r}]") for key in one}
        if isinstance(one, tuple) and path not in self.loose_parts:
            pairs = enumerate(zip(one, other, strict=True))
            return tuple(self._each(function, *pair, f"{path}[{place}]") for place, pair in pairs)
        return function(one, other)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade.rollout(state))


def _shifted(states: Any, next_states: Any) -> Any:
    if isinstance(states, tuple):
        return *states[1:], next_states
    shifted = states[[*range(1, len(states)), 0]]
    shifted[-1] = next_states
    return shifted


def _put(mask: Any, batch: Any, values: Any) -> Any:
    def nested(mask: Any, part: Any, remaining: Iterator[Any]) -> Any:
        if mask.ndim:
            return tuple(nested(*pair, remaining) for pair in zip(mask, part, strict=True))
        return next(remaining) if mask else part

    if isinstance(batch, tuple):
        return nested(mask, batch, iter(values))
    batch[mask] = values
    return batch
