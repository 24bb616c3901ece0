"""The schedulers of pools whose rewards have several parts. Other pools run none of this code."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.agents.infos import AgentsInfos
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.scheduler import Scheduler, StepResult
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.layout import (
    ACTING,
    ENDED,
    FLAGS,
    GLOBAL,
    STATES,
    Agents,
    flags_at_end,
    has,
)
from deeprl_tasks.pool.protocol.batches import with_rows
from deeprl_tasks.pool.protocol.buffers import batch_of, state_of
from deeprl_tasks.pool.protocol.infos import View
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.messages import Step
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.tasks.engine import End
from deeprl_tasks.tasks.gym.spaces import copy_of


def scheduler_for(settings: Settings, table: TaskTable, builder: Builder) -> Scheduler:
    specs = table.specs[0]
    if specs.agents:
        return AgentsScheduler(settings, table, builder, specs.agents)
    return (PartsScheduler if specs.part_keys else Scheduler)(settings, table, builder)


class PartsScheduler(Scheduler):
    """Delivers the parts of each reward, in place of their sum."""

    def _deliver(self, tasks: Sequence[int]) -> StepResult:
        states, _, dones, infos = super()._deliver(tasks)
        rows = None if tasks is self._all_tasks else tasks
        return states, self._copy_results([self.buffers.shown_rewards()], rows)[0], dones, infos


class AgentsScheduler(PartsScheduler):
    """Delivers the agents' states, and keeps the rest of each packed state that the caller got last."""

    def __init__(self, settings: Settings, table: TaskTable, builder: Builder, agents: Agents) -> None:
        super().__init__(settings, table, builder)
        self.agents, self._check = agents, AgentsActionChecker(agents.actions)
        self._agents_view = View(agents.observations.layout, {})
        #: A copy for the caller, who may edit its spaces.
        self.shown_agents = copy.deepcopy(agents)
        self.flags = np.zeros((len(table.tasks), len(agents.names)), np.uint8)
        #: None without ``global_state``, and before the first reset.
        self.global_states: Any = None

    def checked_step(self, tasks: Sequence[int], actions: Any) -> Step:
        """Only the agents that act need valid actions."""
        return Step(tasks, self._check(actions, self.flags[self._rows(tasks)] & ACTING))

    def latest(self) -> Self:
        """For reading ``flags`` and ``global_states``, which change at any time while a collector runs."""
        if self.guard.stream:
            raise NotReady("A collector is playing the tasks. Its rollouts say who acts in each step.")
        return self

    def global_state_space(self) -> Any:
        packed: Any = self.buffers.layout.space.spaces if self.transport.buffers else {}  # type: ignore[attr-defined]
        return copy.deepcopy(packed.get(GLOBAL))

    def show(self, tasks: Sequence[int]) -> None:
        super().show(tasks)
        self._keep(tasks, batch_of(self.buffers.layout, self._copy_rows(self.buffers.states, tasks)))

    def states(self, tasks: Sequence[int]) -> Any:
        return self.agents.states_in(super().states(tasks))

    def state(self, task: int) -> Any:
        return self.agents.states_in(super().state(task))

    def latest_states(self) -> Any:
        return self.agents.states_in(super().latest_states())

    def _deliver(self, tasks: Sequence[int]) -> StepResult:
        packed, rewards, dones, infos = super()._deliver(tasks)
        buffers, flags = self.buffers, packed[FLAGS].copy()
        self._keep(tasks, packed)
        if not np.count_nonzero(flags & ENDED) and not np.count_nonzero(dones):  # as in most steps
            return (
                packed[STATES],
                rewards,
                dones,
                AgentsInfos(infos, self.agents, flags, {}, self._agents_view),
            )
        going_on = (has(flags, ENDED).any(1) & ~dones).nonzero()[0].tolist()
        left = {place: state_of(buffers.layout, buffers.states, tasks[place]) for place in going_on}
        if dones.any():
            done = np.asarray(tasks)[dones]
            last = buffers.layout.join(buffers.terminal_states)[FLAGS][done]
            flags[dones] = flags_at_end(last, has(buffers.ends[done], End.RESTARTED.value))
            if self.table.autoreset is not AutoresetMode.SAME_STEP:
                self.flags[done] = 0
        return (
            self.agents.states_in(packed),
            rewards,
            dones,
            AgentsInfos(infos, self.agents, flags, left, self._agents_view),
        )

    def _keep(self, tasks: Sequence[int], packed: Any) -> None:
        self.flags[self._rows(tasks)] = packed[FLAGS]
        if GLOBAL in packed and tasks:
            self._keep_global_states(tasks, packed[GLOBAL])

    def _keep_global_states(self, tasks: Sequence[int], states: Any) -> None:
        if tasks is self._all_tasks:
            self.global_states = copy_of(states)
            return
        layout, count = Layout(self.buffers.layout.space[GLOBAL]), len(self._all_tasks)  # type: ignore[index]
        zeros = (
            (None,) * count if leaf.loose else np.zeros((count, *leaf.shape), leaf.dtype)
            for leaf in layout.leaves
        )
        before = layout.join(list(zeros)) if self.global_states is None else self.global_states
        self.global_states = with_rows(layout, before, list(tasks), states)

    def _rows(self, tasks: Sequence[int]) -> slice | NDArray[np.intp]:
        return slice(None) if tasks is self._all_tasks else np.array(tasks, np.intp)
