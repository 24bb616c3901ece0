"""A multi-agent pool as a ``gymnasium.vector.VectorEnv`` with a row for each agent."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.adapters.gymnasium.infos import batched, rename_agents_episode
from deeprl_tasks.adapters.gymnasium.vector import PoolVectorEnv, VectorStep
from deeprl_tasks.adapters.rows import ABSENT, AgentRows, RowStep
from deeprl_tasks.pool.protocol.batches import stacked, with_rows
from deeprl_tasks.pool.protocol.infos import Infos
from deeprl_tasks.tasks.base import Info


class AgentsVectorEnv(PoolVectorEnv):
    """The rows of one task share its env, so they are reset together and have the same attributes."""

    _rows: AgentRows

    def _reset_infos(self) -> list[Info]:
        pairs = zip(self._rows.absent().tolist(), self._rows.reset_infos(), strict=True)
        return [({} if absent else own) | {ABSENT: absent} for absent, own in pairs]

    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VectorStep:
        rows = self._rows
        states, before, now = rows.states(states), rows.absent_before, rows.absent()
        steps = rows.steps(infos, np.where(infos.began.repeat(rows.width), now, before))
        ended = [row for row, step in enumerate(steps) if step.done and not step.absent]
        for row in ended:
            rename_agents_episode(steps[row].info)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            row_infos = self._with_final_infos(steps, rows.for_each_row(dones))
        else:
            # An end would mark the next step as a reset, but an agent that has just joined acts in it.
            for row in (before & ~now).nonzero()[0].tolist():
                steps[row] = RowStep(steps[row].info, steps[row].absent)
            row_infos = [step.info for step in steps]
            if ended:
                last_states = stacked(rows.layout, [steps[row].last_state for row in ended])
                states = with_rows(rows.layout, states, ended, last_states)
        flagged = [{**info, ABSENT: step.absent} for info, step in zip(row_infos, steps, strict=True)]
        terminated, truncated = np.array([(step.terminated, step.truncated) for step in steps]).T.copy()
        return states, rewards.flatten(), terminated, truncated, batched(flagged)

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
