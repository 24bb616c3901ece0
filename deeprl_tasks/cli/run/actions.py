"""Where the actions of ``deeprl-tasks run`` come from: the user's policy, or random legal choices."""

import copy
from functools import partial
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.inspection import has_attribute
from deeprl_tasks.evaluation import ChooseActions, Policy, Step, checked_policy, following
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.testing.reports import traced


def policy_actions(policy: Policy, pool: ParallelizedTask) -> ChooseActions:
    """The policy's actions. Its faults become messages for the command line."""
    act = checked_policy(policy)

    def ask(states: Any) -> Any:
        try:
            return act(states)
        except Exception as error:
            raise click.ClickException(f"The policy raised {traced(error)}") from error

    def choose(states: Any, playing: NDArray[np.intp]) -> Any:
        try:
            return checked_actions(states, playing)
        except (TypeError, ValueError) as error:
            raise click.ClickException(f"The policy must return an action for each task. {error}") from error

    checked_actions = following(ask, pool)
    return choose


class RandomActions:
    """Draws random actions. They keep to a mask if the tasks show one at their first reset."""

    def __init__(self, pool: ParallelizedTask, states: Any, seed: int) -> None:
        self._pool = pool
        self._unmasked = following(lambda _states: pool.sample_actions(), pool)
        self._infos = pool.reset_infos
        [self._has_method] = pool.apply(partial(has_attribute, masks.METHOD), ids=[0])
        self._masked = self._has_method or masks.mask_in(states, *self._infos) is not None
        self._space = copy.deepcopy(pool.action_space)
        if self._space is not None:
            self._space.seed(seed)

    def __call__(self, states: Any, playing: NDArray[np.intp]) -> Any:
        pool = self._pool
        if self._space is None:
            return pool.call("sample_action", ids=playing)
        if not self._masked:
            return pool.sample_actions() if playing.size == len(pool) else self._unmasked(states, playing)
        if self._has_method:
            allowed = pool.call(masks.METHOD, ids=playing)
        elif (column := masks.mask_in(states)) is not None:
            allowed = [_row(column, task) for task in playing]
        else:
            allowed = [masks.mask_in(self._infos[task]) for task in playing]
        try:
            return [masks.legal_action(self._space, mask) for mask in allowed]
        except ValueError as error:
            raise click.ClickException(f"{pool.name}: {error}") from error

    def observe(self, step: Step) -> None:
        """Keep the infos, which may hold the next masks."""
        if self._masked:  # reading infos makes the pool build them, which takes time
            for task, info in zip(step.tasks, step.infos, strict=True):
                self._infos[task] = info.get("reset_info", info)


def _row(column: Any, task: int) -> Any:
    if isinstance(column, dict):
        return {key: _row(part, task) for key, part in column.items()}
    return tuple(_row(part, task) for part in column) if isinstance(column, tuple) else column[task]
