"""A multi-agent pool as a ``gymnasium.vector.VectorEnv`` with a row for each agent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.adapters.agent_rows import ABSENT, AgentRows, RowStep
from deeprl_tasks.adapters.gymnasium.arguments import seeds_from
from deeprl_tasks.adapters.gymnasium.infos import batched, rename_agents_episode
from deeprl_tasks.adapters.gymnasium.vector import PoolVectorEnv, Seeds, VectorStep
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.batches import stacked, with_rows
from deeprl_tasks.tasks.base import Info


class AgentsVectorEnv(PoolVectorEnv):
    """The rows of one task share its env, so they are reset together and have the same attributes."""

    def __init__(
        self, tasks: ParallelizedTask, autoreset_mode: AutoresetMode, render_mode: str | None
    ) -> None:
        self._rows = rows = AgentRows(tasks)
        super().__init__(tasks, autoreset_mode, render_mode)
        self._set_spaces(rows.observation_space, rows.action_space, len(rows))

    def _start_reset(
        self, rows: list[int] | None, seed: Seeds, options: Any
    ) -> Callable[[], tuple[Any, Info]]:
        """An int ``seed`` gives task ``i`` the seed ``seed + i``. A list has one for each row."""
        if isinstance(seed, Sequence | np.ndarray):
            seed = self._rows.for_each_task(seeds_from(seed, self.num_envs))
        finish_reset = super()._start_reset(rows and self._whole_tasks(rows), seed, options)

        def finish() -> tuple[Any, Info]:
            states, asked = finish_reset()[0], set(rows or range(self.num_envs))
            each = enumerate(zip(self._rows.absent(), self._rows.reset_infos(), strict=True))
            infos = [
                ({} if gone else own) | {ABSENT: gone} if row in asked else {} for row, (gone, own) in each
            ]
            return self._rows.states(states), batched(infos)

        return finish

    def _actions(self, actions: Any) -> Any:
        self._absent_before = self._rows.absent()
        return self._rows.actions(actions)

    def _result(self, result: StepResult) -> VectorStep:
        (states, rewards, dones, infos), rows, absent = result, self._rows, self._absent_before
        states, began = rows.states(states), infos.began
        steps = [
            step
            for task, info in enumerate(infos)
            for step in (self._reset_steps(task, info) if began[task] else rows.steps(task, info, absent))
        ]
        for step in steps:
            if step.done and not step.absent:
                rename_agents_episode(step.info)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            row_infos = self._with_final_infos(steps, rows.for_each_row(dones))
        else:
            # An end would mark the next step as a reset, but an agent that has just joined acts in it.
            joined = np.logical_and(absent, np.logical_not(rows.absent()))
            steps = [
                RowStep(step.info, step.absent) if new else step
                for step, new in zip(steps, joined, strict=True)
            ]
            states, row_infos = self._with_last_states(states, steps), [step.info for step in steps]
        flagged = [{**info, ABSENT: step.absent} for info, step in zip(row_infos, steps, strict=True)]
        terminated, truncated = np.array([(step.terminated, step.truncated) for step in steps]).T.copy()
        return states, rewards.flatten(), terminated, truncated, batched(flagged)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Each task is called once, and all its rows get the answer."""
        return tuple(self._rows.for_each_row(super().call_wait(timeout)))

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has one value for each row, and a task takes that of its first."""
        if isinstance(values, list | tuple):
            if len(values) != self.num_envs:
                raise ValueError(f"Expected {self.num_envs} values, one per row, but found {len(values)}.")
            values = self._rows.for_each_task(values)
        super().set_attr(name, values)

    def _whole_tasks(self, asked: list[int]) -> list[int]:
        """The tasks whose rows are all among ``asked``. The row of an absent agent needs no reset."""
        rows, absent, chosen = self._rows, self._rows.absent(), set(asked)
        whole = {task for task in range(len(self.tasks)) if chosen.issuperset(rows.rows_of(task))}
        if alone := [row for row in asked if not absent[row] and rows.task_of(row) not in whole]:
            together = rows.rows_of(rows.task_of(alone[0]))
            raise ValueError(
                f"reset_mask has row {alone[0]}, whose agent is in a game and cannot be reset alone. "
                f"To reset its task, set all of the rows {together[0]} to {together[-1]}."
            )
        return sorted(whole)

    def _reset_steps(self, task: int, info: Info) -> list[RowStep]:
        rows, acting = self._rows, np.asarray(self.tasks.acting)[task]
        own = (info["agents"][agent] for agent in rows.agents)
        return [
            RowStep(each, False) if acts else rows.absent_step(each)
            for each, acts in zip(own, acting, strict=True)
        ]

    def _with_last_states(self, states: Any, steps: list[RowStep]) -> Any:
        ended = [row for row, step in enumerate(steps) if step.done and not step.absent]
        if not ended:
            return states
        last_states = stacked(self._rows.layout, [steps[row].last_state for row in ended])
        return with_rows(self._rows.layout, states, ended, last_states)

    def _with_final_infos(self, steps: list[RowStep], was_reset: list[bool]) -> list[Info]:
        """Each row's info goes with its new state, and holds its last state and info if the row is done."""
        reset_infos = self._rows.reset_infos() if any(was_reset) else []
        infos = []
        for row, step in enumerate(steps):
            present, final = ({}, step.info) if step.done and not step.absent else (step.info, {})
            present = reset_infos[row] if was_reset[row] else present
            infos.append(
                {**present, "final_obs": step.last_state, "final_info": final} if step.done else present
            )
        return infos
