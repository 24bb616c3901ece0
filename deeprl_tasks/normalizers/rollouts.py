"""Normalisers in a rollout: around its policy in the workers, and on its arrays in the caller."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from deeprl_tasks.normalizers.normalization import Normalization
from deeprl_tasks.normalizers.rewards import rewarded_agents
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.protocol.rollout.actors import Actor, Seen
from deeprl_tasks.pool.protocol.rollout.policies import Policy, on_arrays


def normalized_policy(policy: Policy, normalization: Normalization) -> Policy:
    """A policy to send to the workers, which shows ``policy`` the raw pool's states normalised."""
    # Only an actor is told which agents are present.
    needs_actor = isinstance(policy, Actor) or normalization.agents
    return (_NormalizedActor if needs_actor else _NormalizedPolicy)(policy, normalization)


def normalized_rollout(raw: Any, statistics: Any, normalization: Normalization, layout: Layout) -> Rollout:
    """Map the states with the ``statistics`` that the policy had, and then learn from them.

    ``layout`` is that of the raw states.
    """
    states, seen = normalization.states, {}
    # Who ends in each step, is in the states after the first, is in the last states, and is rewarded.
    ends, later, last, rewarded = raw.dones, None, None, None
    with normalization.as_of(statistics):
        if normalization.agents:
            ends, later = raw.agent_terminated | raw.agent_truncated, raw.present[1:]
            present_after = np.concatenate([later, raw.next_present[None]])
            last, rewarded = ends[raw.dones], rewarded_agents(present_after, ends, raw.dones)
            seen["agent_terminal_observations"] = states(raw.agent_terminal_observations)
        seen["states"] = states(raw.states, raw.present)
        seen["next_states"] = states(raw.next_states, raw.next_present)
        seen["terminal_observations"] = states(raw.terminal_observations, last)
        if normalization.globals:
            names = ("global_states", "next_global_states", "terminal_global_states")
            seen |= {name: normalization.globals(getattr(raw, name)) for name in names}
    if normalization.learns_from_states:
        # Skip the first states: they were learnt from when the previous call returned them.
        states(layout.join([part[1:] for part in layout.split(raw.states, "the states")]), later)
        states(raw.next_states, raw.next_present)
        normalization.learn_globals(raw.global_states, slice(1, None))
        normalization.learn_globals(raw.next_global_states, slice(None))
    rewards = normalization.rewards(raw.rewards, ends, present=rewarded)
    return replace(cast(Rollout, raw), rewards=rewards, made_from=None, **seen)


class _NormalizedPolicy:
    """Shows a policy normalised states. In a worker's copy nothing is learnt, and the policy takes arrays."""

    def __init__(self, policy: Any, normalization: Normalization) -> None:
        self._policy, self._normalization = policy, normalization

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._policy = on_arrays(self._policy)
        self._normalization.hold(True)

    def __call__(self, states: Any) -> Any:
        return self._policy(self._normalization.states(states))


class _NormalizedActor(_NormalizedPolicy, Actor):
    """Shows an actor normalised states and rewards, or a plain policy the states."""

    def start(self, observation_space: Any, action_space: Any) -> Any:
        if not isinstance(self._policy, Actor):
            return None
        return on_arrays(self._policy).start(self._normalization.space, action_space)

    def act(self, seen: Seen, memory: Any) -> Any:
        normalization = self._normalization
        states = normalization.states(seen.states, seen.present)
        if not isinstance(self._policy, Actor):
            return self._policy(states), None
        rewards = seen.rewards
        if normalization.changes_rewards:
            rewarded = None if seen.present is None else seen.present[None]
            rewards = normalization.rewards(rewards[None], None, present=rewarded)[0]
            rewards[seen.starts] = 0
        return self._policy.act(seen._replace(states=states, rewards=rewards), memory)
