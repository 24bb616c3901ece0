"""In a worker: makes a multi-agent task step like any other task."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.pool.protocol.actions import one_per_task
from deeprl_tasks.pool.protocol.agents.layout import (
    ACTING,
    AGENTS,
    CUT_SHORT,
    FLAGS,
    GLOBAL,
    PRESENT,
    SAT_OUT,
    STATES,
    TERMINATED,
    Agents,
)
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.worker.reward_parts import RewardParts
from deeprl_tasks.tasks.agents import ALL, ByAgent, MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, Info, Options, PoolHooks
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space, gymnasium_space
from deeprl_tasks.tasks.multi import MultiTask


class AgentPacker(RewardParts):
    """Turns the task's dicts by agent into a packed state, a reward for each agent, and one info."""

    _task: MultiAgentTask

    def __init__(self, task: MultiAgentTask, global_state: bool) -> None:
        super().__init__(task, task.possible_agents)
        self._global_state = global_state
        self.agents = Agents(
            _joined(task, task.observation_spaces), _joined(task, task.action_spaces), task.turn_based
        )
        self._index = {agent: index for index, agent in enumerate(task.possible_agents)}
        joined = self.agents.observations
        #: The arrays of the packed state. They are used again in each step, since the pool copies them.
        self._columns = [
            np.empty(len(self._index) if joined.has_axis else (), object)
            if leaf.loose
            else np.zeros(leaf.shape, leaf.dtype)
            for leaf in joined.layout.leaves
        ]
        #: For each agent, a view of its part of each array.
        self._cells: list[list[NDArray[Any]]] = [[] for _ in self._index]
        for column, owner in zip(self._columns, joined.owners, strict=True):
            for index in [owner] if isinstance(owner, int) else range(len(self._index)):
                self._cells[index].append(column[index, ...] if joined.has_axis else column)

    @property
    def space(self) -> Space | None:
        """That of the packed state. None if only a reset can show the form of the global state."""
        global_space = gymnasium_space(getattr(self._task.env, "state_space", None))
        if self._global_state and global_space is None:
            return None
        return self.agents.packed_space(global_space if self._global_state else None)

    def around(self, hooks: PoolHooks) -> PoolHooks:
        return replace(hooks, step=partial(self._step, hooks.step), reset=partial(self._reset, hooks.reset))

    def _reset(self, reset: Callable[[int | None, Options], Any], seed: int | None, options: Options) -> Any:
        states = reset(seed, options)
        info = self._info(self._task.reset_info)
        info[AGENTS] = {agent: info.get(AGENTS, {}).get(agent, {}) for agent in self._index}
        self._task.reset_info = info
        return self._packed(states, self._flags())

    def _step(
        self, step: Callable[[ByAgent], Any], action: Any
    ) -> tuple[Any, NDArray[np.float64], bool, Info]:
        states, rewards, dones, infos = step(self._actions(action))
        parts, flags = np.zeros(len(self._index)), self._flags()
        for agent, reward in rewards.items():
            parts[self._index[agent]] = reward
        self.returns += parts
        for agent in (agent for agent, done in dones.items() if done and agent != ALL):
            flags[self._index[agent]] = CUT_SHORT if infos[agent].get(TRUNCATED) else TERMINATED
            # Each of a MultiTask's games reports its own score, such as Atari's from unclipped rewards.
            if isinstance(self._task, MultiTask) and (episode := reported_episode(infos[agent])):
                self.returns[self._index[agent]] = episode[0]
        info = self._info(infos)
        if dones[ALL]:
            info[TRUNCATED] = CUT_SHORT in flags
            if self._task.sitting_out:
                info[SAT_OUT] = list(self._task.sitting_out)
        return self._packed(states, flags), parts, dones[ALL], info

    def _actions(self, action: Any) -> ByAgent:
        joined, acting = self.agents.actions, self._task.acting
        if not joined.has_axis:
            return {agent: action[agent] for agent in acting}
        if joined.layout.flat:
            listed = one_per_task(action)
            return {agent: listed[self._index[agent]] for agent in acting}
        leaves = [
            one_per_task(leaf) if isinstance(leaf, np.ndarray) else leaf
            for leaf in joined.layout.split(action, "the action")
        ]
        join = joined.layouts[0].join
        return {agent: join([leaf[self._index[agent]] for leaf in leaves]) for agent in acting}

    def _flags(self) -> list[int]:
        flags = [0] * len(self._index)
        for agent in self._task.agents:
            flags[self._index[agent]] = PRESENT
        for agent in self._task.acting:
            flags[self._index[agent]] = PRESENT | ACTING
        return flags

    def _packed(self, states: ByAgent, flags: list[int]) -> dict[str, Any]:
        joined = self.agents.observations
        for agent, layout, cells in zip(self._index, joined.layouts, self._cells, strict=True):
            state, cell = states.get(agent), cells[0]
            if (
                layout.flat
                and type(state) is np.ndarray
                and (state.shape, state.dtype) == (cell.shape, cell.dtype)
            ):
                cell[...] = state
            elif agent in states:
                what = f"the state of {agent!r}"
                for leaf, cell, part in zip(layout.leaves, cells, layout.split(state, what), strict=True):
                    cell.fill(part) if leaf.loose else np.copyto(cell, leaf.fitted(part, what))
            else:
                for cell in cells:
                    cell.fill(None if cell.dtype.hasobject else 0)
        leaves = [_unboxed(column) if column.dtype.hasobject else column for column in self._columns]
        packed = {STATES: joined.layout.join(leaves), FLAGS: np.array(flags, np.uint8)}
        if self._global_state:
            packed[GLOBAL] = self._state_of_env()
        return packed

    def _state_of_env(self) -> Any:
        try:
            return self._task.env.state()
        except NotImplementedError as error:
            raise TypeError(
                f"global_state=True needs the env's state(), which {self._task.name} does not define. "
                "Define it, or drop global_state."
            ) from error

    def _info(self, infos: Mapping[Any, Any]) -> Info:
        """Most envs' infos are all empty. Leaving those out spares the step their packing."""
        if infos.keys() <= self._index.keys() and not any(infos.values()):
            return {}
        by_agent = {agent: dict(each) for agent, each in infos.items() if agent in self._index and each}
        info = {key: value for key, value in infos.items() if key not in self._index}
        if by_agent:
            info[AGENTS] = by_agent
        found = {agent: each[masks.KEY] for agent, each in by_agent.items() if masks.KEY in each}
        if any(mask is not None for mask in found.values()):
            info[masks.KEY] = self._joined_masks(found)
        return info

    def _joined_masks(self, found: ByAgent) -> Any:
        """The masks from the agents' infos, laid out as the actions are. Ragged ones stay by agent."""
        first = next(mask for mask in found.values() if mask is not None)
        if self.agents.actions.has_axis and isinstance(first, np.ndarray | list):
            with suppress(ValueError):
                rows = (found.get(agent, np.zeros_like(first)) for agent in self._index)
                return np.array([np.ones_like(first) if row is None else row for row in rows])
        return dict.fromkeys(self._index) | found


def _joined(task: MultiAgentTask, by_agent: ByAgent) -> JoinedSpace:
    if lacking := [agent for agent, space in by_agent.items() if space is None]:
        raise TypeError(
            f"A pool needs every agent's spaces, but {lacking[0]!r} of {task.name} lacks one. "
            "Give it an observation_space and an action_space."
        )
    return JoinedSpace(by_agent)


def _unboxed(column: NDArray[Any]) -> Any:
    return tuple(column) if column.ndim else column.item()
