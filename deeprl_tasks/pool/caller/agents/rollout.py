"""Rollouts of multi-agent tasks: what the caller gets of their packed states."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.protocol.agents.layout import (
    ACTING,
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


def unpacked(rollout: Rollout, agents: Agents) -> Rollout:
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
