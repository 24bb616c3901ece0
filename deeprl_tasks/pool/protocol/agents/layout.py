"""How a multi-agent task's state lies in the buffers, and what the caller sees of it."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.tasks.gym.spaces import Space

# The keys of a packed state. Snapshots store them, and the values of the flags.
STATES, FLAGS, GLOBAL = "states", "flags", "global"
# An agent that is in the game is PRESENT. One that has left it in this step is TERMINATED or CUT_SHORT.
PRESENT, ACTING, TERMINATED, CUT_SHORT = 1, 2, 4, 8
ENDED = TERMINATED | CUT_SHORT
#: The key under which an info has the agents' own infos.
AGENTS = "agents"
#: The key of a last step's info that lists the agents which never joined the episode, if there are any.
SAT_OUT = "sat_out"


class Agents(NamedTuple):
    """What a pool knows of a multi-agent task.

    A packed state has the agents' states, their flags, and the global state if the pool keeps it. An agent
    that has just ended still has its last state there, which the caller sees only in that agent's info.
    """

    observations: JoinedSpace
    actions: JoinedSpace
    turn_based: bool

    @property
    def names(self) -> tuple[Any, ...]:
        return self.observations.agents

    def packed_space(self, global_space: Space | None) -> spaces.Dict:
        parts = [(STATES, self.observations.space), (FLAGS, spaces.Box(0, 255, (len(self.names),), np.uint8))]
        return spaces.Dict(parts if global_space is None else [*parts, (GLOBAL, global_space)])

    def states_in(self, packed: Any) -> Any:
        """The agents' states in a packed state, or in a batch of them with any number of axes.

        Agents that have just ended get zeros, unless the whole task has ended. ``packed`` is not changed.
        """
        flags, joined = packed[FLAGS], self.observations
        left = has(flags, ENDED)
        if not left.any() or not (left := left & has(flags, PRESENT).any(-1, keepdims=True)).any():
            return packed[STATES]
        leaves = zip(
            joined.layout.leaves, joined.layout.split(packed[STATES], STATES), joined.owners, strict=True
        )
        return joined.layout.join(
            [(_without if leaf.loose else _zeroed)(part, left[..., owner]) for leaf, part, owner in leaves]
        )


def has(flags: NDArray[np.uint8], flag: int) -> NDArray[np.bool_]:
    return (flags & flag).astype(bool)


def flags_at_end(flags: NDArray[np.uint8], restarted: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """The flags of tasks' last states. A restarted task's is the one before, and its agents are cut short."""
    cut_short = has(flags, PRESENT) * np.uint8(CUT_SHORT)
    return np.where(restarted[:, None], cut_short, flags)


def _zeroed(part: Any, mask: NDArray[np.bool_]) -> NDArray[Any]:
    copy = np.array(part)
    copy[mask] = 0
    return copy


def _without(part: Any, mask: NDArray[np.bool_]) -> Any:
    """Values of no fixed size lie in nested tuples, and None takes the place of zeros."""
    return tuple(map(_without, part, mask)) if mask.ndim else None if mask else part
