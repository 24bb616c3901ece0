"""The caller's side of multi-agent tasks: it takes their packed states apart."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.rollout.carries import CarryTable
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.layout import (
    ACTING,
    AGENTS,
    CUT_SHORT,
    ENDED,
    FLAGS,
    GLOBAL,
    PRESENT,
    STATES,
    TERMINATED,
    Agents,
    flags_at_end,
    has,
)
from deeprl_tasks.pool.protocol.batches import stacked
from deeprl_tasks.pool.protocol.buffers import Buffers, batch_of, state_of
from deeprl_tasks.pool.protocol.infos import UNSET, Ending, Infos, View
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import Step
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.engine import End
from deeprl_tasks.tasks.gym.spaces import copy_of

_ENDS = {"terminated": TERMINATED, "truncated": CUT_SHORT}


class ShownAgents:
    """Keeps the flags and the global state of each packed state that the caller got last."""

    buffers: Buffers

    def __init__(self, spec: Agents, table: TaskTable, carries: CarryTable) -> None:
        self.spec, self._table, self.carries = spec, table, carries
        self._check, self._view = AgentsActionChecker(spec.actions), View(spec.observations.layout, {})
        #: A copy for the caller, who may edit its spaces.
        self.editable_spec = deepcopy(spec)
        self.flags = np.zeros((len(table.tasks), len(spec.names)), np.uint8)
        #: None without ``global_state``. The columns are empty until the first reset.
        self.global_layout: Layout | None = None
        self._global_columns: list[NDArray[Any]] = []

    def follow(self, buffers: Buffers) -> None:
        packed: Any = buffers.layout.space
        self.buffers = buffers
        self.global_layout = Layout(packed[GLOBAL]) if GLOBAL in packed.spaces else None

    def checked_step(self, tasks: Sequence[int], actions: Any) -> Step:
        """Only the agents that act need valid actions."""
        return Step(tasks, self._check(actions, self.flags[self._rows(tasks)] & ACTING))

    def show(self, tasks: Sequence[int]) -> None:
        flags, *columns = self.buffers.states[len(self._view.layout.leaves) :]
        rows = self._rows(tasks)
        self.flags[rows] = flags[rows]
        if columns and tasks:
            self._global_columns = self._global_columns or [
                np.full_like(each, pickling.dump_data(None) if each.dtype.hasobject else 0)
                for each in columns
            ]
            for kept, column in zip(self._global_columns, columns, strict=True):
                kept[rows] = column[rows]

    def global_states(self) -> Any:
        copies = [column.copy() for column in self._global_columns]
        return batch_of(self.global_layout, copies) if self.global_layout and copies else None

    def unpacked_step(
        self, tasks: Sequence[int], dones: NDArray[np.bool_], plain: Infos
    ) -> tuple[Any, Infos]:
        """The states and the infos that the caller gets of a step."""
        buffers, packed = self.buffers, plain.states
        states, flags, left = packed[STATES], packed[FLAGS].copy(), {}
        self.show(tasks)
        if np.count_nonzero(flags & ENDED):
            going_on = (has(flags, ENDED).any(1) & ~dones).nonzero()[0].tolist()
            left = {place: state_of(buffers.layout, buffers.states, tasks[place]) for place in going_on}
            states = self.spec.states_in(packed)
        if np.count_nonzero(dones):
            done = np.asarray(tasks)[dones]
            last = buffers.layout.join(buffers.terminal_states)[FLAGS][done]
            flags[dones] = flags_at_end(last, has(buffers.ends[done], End.RESTARTED.value))
            if self._table.autoreset is not AutoresetMode.SAME_STEP:
                self.flags[done] = 0
        return states, AgentsInfos(plain, self.spec, flags, left, self._view)

    def _rows(self, tasks: Sequence[int]) -> slice | NDArray[np.intp]:
        return slice(None) if tasks is self._table.tasks else np.array(tasks, np.intp)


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


def unpacked_rollout(rollout: Rollout, agents: Agents) -> Rollout:
    """``rollout``, whose states are packed, as the caller gets it."""
    before, after, last = rollout.states, rollout.next_states, rollout.terminal_observations
    ends = np.concatenate([before[FLAGS][1:], after[FLAGS][None]])
    ends[rollout.dones] = flags_at_end(last[FLAGS], rollout.restarted[rollout.dones])
    return replace(
        rollout,
        states=agents.states_in(before),
        next_states=agents.states_in(after),
        terminal_observations=agents.states_in(last),
        acting=has(before[FLAGS], ACTING),
        present=has(before[FLAGS], PRESENT),
        next_acting=has(after[FLAGS], ACTING),
        next_present=has(after[FLAGS], PRESENT),
        agent_terminated=has(ends, TERMINATED),
        agent_truncated=has(ends, CUT_SHORT),
        agent_terminal_observations=_last_states(rollout, agents, has(ends, ENDED)),
        global_states=before.get(GLOBAL),
        next_global_states=after.get(GLOBAL),
        terminal_global_states=last.get(GLOBAL),
        loose_parts=agents.observations.layout.loose_paths,
        agent_axis=agents.observations.has_axis,
    )


def _last_states(rollout: Rollout, agents: Agents, ended: NDArray[np.bool_]) -> Any:
    """An agent's last state lies in the packed state that its step led to."""
    joined, dones = agents.observations, rollout.dones
    before, after, last = (
        joined.layout.split(packed[STATES], STATES)
        for packed in (rollout.states, rollout.next_states, rollout.terminal_observations)
    )
    places = dones.cumsum().reshape(dones.shape) - 1
    found: list[list[Any]] = [[] for _ in agents.names]
    for step, task, agent in np.argwhere(ended).tolist():
        if dones[step, task]:
            leaves = [leaf[places[step, task]] for leaf in last]
        else:
            following = after if step + 1 == len(dones) else [leaf[step + 1] for leaf in before]
            leaves = [leaf[task] for leaf in following]
        found[0 if joined.has_axis else agent].append(joined.part_of(joined.layout.join(leaves), agent))
    if joined.has_axis:
        return stacked(joined.layouts[0], found[0])
    return dict(zip(agents.names, map(stacked, joined.layouts, found), strict=True))


class _OfAgents:
    """An attribute that is None unless the tasks have several agents. A subclass may assign its own value."""

    def __init__(self, read: Callable[[ShownAgents], Any], doc: str, moves: bool = False) -> None:
        self._read, self.__doc__, self._moves = read, doc, moves

    def __get__(self, pool: Any, owner: type | None = None) -> Any:
        if pool is None:
            return self
        scheduler = pool._scheduler  # noqa: SLF001 (this is a part of the pool's class)
        if scheduler.agents and self._moves and scheduler.guard.stream:
            raise NotReady("A collector is playing the tasks. Its rollouts say who acts in each step.")
        return scheduler.agents and self._read(scheduler.agents)

    if TYPE_CHECKING:

        def __set__(self, pool: Any, value: Any) -> None: ...


class AgentAttributes:
    """A part of ``ParallelizedTask``. In a pool of single-agent tasks, these attributes are all None."""

    agents = _OfAgents(
        lambda shown: shown.spec.names, "Every agent that may ever play, in the order of their axis."
    )
    acting = _OfAgents(
        lambda shown: has(shown.flags, ACTING),
        "For each task and agent, whether it must act in the next step.",
        moves=True,
    )
    present = _OfAgents(
        lambda shown: has(shown.flags, PRESENT),
        "For each task and agent, whether it is in the game. In a turn-based game, only one of these acts.",
        moves=True,
    )
    global_states = _OfAgents(
        lambda shown: shown.global_states(),
        "With ``global_state=True``, a batch of each env's ``state()``, which goes with its latest states.",
        moves=True,
    )
    global_state_space = _OfAgents(
        lambda shown: shown.global_layout and deepcopy(shown.global_layout.space),
        "The space of one global state. If the env declares none, it is None until the first reset.",
    )
    info_masks = _OfAgents(
        lambda shown: shown.carries.info_masks(shown.buffers),
        "For each task, the agents' action masks from the infos that came with its latest states, or None.",
        moves=True,
    )
    turn_based = _OfAgents(lambda shown: shown.spec.turn_based, "Whether agents move one at a time.")
    observation_spaces = _OfAgents(
        lambda shown: dict(shown.editable_spec.observations.by_agent),
        "Each agent's own observation space.",
    )
    action_spaces = _OfAgents(
        lambda shown: dict(shown.editable_spec.actions.by_agent), "Each agent's own action space."
    )
