"""A choice of normalisers, fitted to the states of tasks with several agents."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.normalizers.transform import Mapper, bind_states, by_key
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.protocol.layout import Layout

#: Which agents have a state or a reward. The agent axis is the last. None where each task has one agent.
Present: TypeAlias = NDArray[np.bool_] | None


class AgentStates:
    """Maps the states of the agents that are present. The others' are not learnt from, and stay zeros.

    Normalisers are bound to an agent's own space. Agents along an axis share their statistics, and agents
    in a dict each have their own.
    """

    def __init__(self, raw: JoinedSpace, states: Any, goals: Any) -> None:
        if raw.has_axis:
            bound = dict.fromkeys(raw.agents, bind_states(raw.layouts[0].space, states, goals))
        else:
            chosen = by_key(raw.space, states)
            bound = {
                agent: bind_states(space, chosen.get(agent), goals, f"[{agent!r}]")
                for agent, space in raw.by_agent.items()
            }
        #: Each agent's function on its own states, and the space of their results.
        self.mappers: dict[Any, Mapper] = {agent: mapper for agent, (mapper, _) in bound.items()}
        self.spaces = {agent: space for agent, (_, space) in bound.items()}
        self.space = JoinedSpace(self.spaces).space if raw.has_axis else spaces.Dict([*self.spaces.items()])
        self._raw = raw

    def __call__(self, states: Any, present: NDArray[np.bool_]) -> Any:
        layouts = self._raw.layouts
        if self._raw.has_axis:
            return _mapped(self.mappers[self._raw.agents[0]], layouts[0], states, present)
        return {
            agent: _mapped(mapper, layouts[index], states[agent], present[..., index])
            for index, (agent, mapper) in enumerate(self.mappers.items())
        }

    def of_ended(self, states: Any) -> Any:
        """Map a rollout's ``agent_terminal_observations``, in which no agent is absent."""
        if self._raw.has_axis:
            return self.mappers[self._raw.agents[0]](states)
        return {agent: self.mappers[agent](batch) for agent, batch in states.items()}


def _mapped(mapper: Mapper, layout: Layout, states: Any, present: NDArray[np.bool_]) -> Any:
    """``states`` are values of ``layout``, with the axes of ``present`` in front."""
    if present.all():
        return mapper(states)
    leaves = list(zip(layout.leaves, layout.split(states, "the states"), strict=True))
    # A task that awaits its reset has no agent present, and still shows their last states.
    for leaf, part in leaves:
        if not leaf.loose:
            present = present | np.any(part, tuple(range(np.ndim(present), np.ndim(part))))
    # Values of no fixed size pass through every mapper unchanged.
    mapped = mapper(layout.join([part if leaf.loose else np.asarray(part)[present] for leaf, part in leaves]))
    pairs = zip(layout.leaves, layout.split(mapped, "the states"), strict=True)
    return layout.join([rows if leaf.loose else among_zeros(rows, present) for leaf, rows in pairs])


def rewarded_agents(present: Any, ended: Any, dones: Any) -> Any:
    """The agents that a step has rewards for. After a done, ``present`` is of the next episode."""
    return ended | (present & ~dones[..., None])


def among_zeros(rows: NDArray[Any], present: NDArray[np.bool_]) -> NDArray[Any]:
    """An array with ``rows`` where ``present`` is true, and zeros elsewhere."""
    whole = np.zeros(np.shape(present) + rows.shape[1:], rows.dtype)
    whole[present] = rows
    return whole[()]
