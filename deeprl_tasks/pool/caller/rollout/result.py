"""What a rollout returns."""

from dataclasses import dataclass, field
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
    #: For each of `info_keys`, an array that starts with the axes (steps, n), with NaN for gaps.
    infos: dict[str, NDArray[np.float64]] = field(default_factory=dict)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade.rollout(state))
