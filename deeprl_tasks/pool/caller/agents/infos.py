"""A step's infos in a pool of multi-agent tasks."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.agents.layout import (
    AGENTS,
    CUT_SHORT,
    ENDED,
    GLOBAL,
    STATES,
    TERMINATED,
    Agents,
    has,
)
from deeprl_tasks.pool.protocol.infos import UNSET, Ending, Infos, View
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym.spaces import copy_of

_ENDS = {"terminated": TERMINATED, "truncated": CUT_SHORT}


class AgentsInfos(Infos):
    """Adds each agent's info and end to the ``plain`` infos, and unpacks the last states in them.

    ``left`` has, by position, the packed state of each task that goes on after an agent has left it.
    """

    __slots__ = ("_agents", "_flags", "_left", "_plain")

    def __init__(
        self, plain: Infos, agents: Agents, flags: NDArray[np.uint8], left: dict[int, Any], view: View
    ) -> None:
        super().__init__(plain._tasks, None, None, plain._began, plain.states[STATES], view)  # noqa: SLF001
        self._plain, self._agents, self._flags, self._left = plain, agents, flags, left

    def array(self, key: str, default: Any = UNSET) -> NDArray[Any]:
        if key in _ENDS and self._built is None:
            return has(self._flags, _ENDS[key])
        return super().array(key, default)

    def endings(self) -> list[Ending]:
        if self._ended is None:
            states_in = self._agents.states_in
            self._ended = [
                replace(each, last_state=states_in(each.last_state)) for each in self._plain.endings()
            ]
        return self._ended

    def _flags_of(self, flag: int) -> NDArray[np.bool_]:
        return self._plain._flags_of(flag)  # noqa: SLF001

    def _dicts(self) -> list[Info]:
        if self._built is None:
            self._built = [self._unpacked(position, dict(info)) for position, info in enumerate(self._plain)]
        return self._built

    def _unpacked(self, position: int, info: Info) -> Info:
        agents, flags, own = self._agents, self._flags[position], info.get(AGENTS, {})
        by_agent = info[AGENTS] = {agent: own.get(agent, {}) for agent in agents.names}
        info |= {key: has(flags, flag) for key, flag in _ENDS.items()}
        last: Any = info.get("terminal_observation", self._left.get(position))
        for index in has(flags, ENDED).nonzero()[0].tolist():
            by_agent[agents.names[index]] |= {
                "terminal_observation": copy_of(agents.observations.part_of(last[STATES], index)),
                TRUNCATED: bool(flags[index] & CUT_SHORT),
            }
        if "terminal_observation" in info:
            info["terminal_observation"] = agents.states_in(last)
            if GLOBAL in last:
                info["terminal_global_state"] = last[GLOBAL]
        return info
