"""The policy of ``deeprl-tasks run`` if the user gives none."""

import copy
from collections.abc import Mapping
from typing import Any

import click

from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.pool.protocol.batches import stacked
from deeprl_tasks.pool.protocol.rollout.actors import Actor, Seen
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.gym.masks import legal_action


def random_policy(pool: ParallelizedTask, states: Any, seed: int) -> tuple[Policy, list[Any]]:
    """A policy for a pool that is in ``states``, and the spaces whose generators it draws from."""
    if pool.action_space is None:
        return lambda _states: pool.call("sample_action"), []
    if Driver.for_pool(_MaskReader(), pool).act(states) is None:
        return lambda _states: pool.sample_actions(), []  # a plain function costs a step less than an actor
    actor = _LegalActions(pool, seed)
    return actor, actor.spaces


class _MaskReader(Actor):
    """Returns the action mask that it is shown, in place of actions."""

    def act(self, seen: Seen, memory: None) -> tuple[Any, None]:
        return seen.action_mask, None


class _LegalActions(Actor):
    """Draws random actions for ``pool``, among those that the masks allow."""

    def __init__(self, pool: ParallelizedTask, seed: int) -> None:
        self._name = pool.name
        self._agents = JoinedSpace(copy.deepcopy(pool.action_spaces)) if pool.agents else None
        #: Each agent's action space. A task with one agent has one.
        self.spaces = (
            [*self._agents.by_agent.values()] if self._agents else [copy.deepcopy(pool.action_space)]
        )
        for index, space in enumerate(self.spaces):
            space.seed(seed + (index << 32))

    def act(self, seen: Seen, memory: None) -> tuple[Any, None]:
        try:
            return [self._legal(seen, task) for task in seen.ids], None
        except ValueError as error:
            raise click.ClickException(f"{self._name}: {error}") from error

    def _legal(self, seen: Any, task: int) -> Any:
        mask, joined = _row(seen.action_mask, task), self._agents
        if joined is None:
            return legal_action(self.spaces[0], mask)
        by_agent = isinstance(mask, Mapping) and mask.keys() == joined.by_agent.keys()
        actions = {}
        for index, (agent, space) in enumerate(joined.by_agent.items()):
            own = mask[agent] if by_agent else _row(mask, index)
            # The mask of an agent that does not act may allow nothing. The pool ignores its action anyway.
            actions[agent] = legal_action(space, own if seen.acting[task, index] else None)
        return stacked(joined.layouts[0], list(actions.values())) if joined.has_axis else actions


def _row(mask: Any, row: int) -> Any:
    if isinstance(mask, Mapping):
        return {key: _row(part, row) for key, part in mask.items()}
    if isinstance(mask, tuple):
        return tuple(_row(part, row) for part in mask)
    return None if mask is None else mask[row]
