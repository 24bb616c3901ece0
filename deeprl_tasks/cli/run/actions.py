"""Gets the actions of ``deeprl-tasks run`` from a policy."""

from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.errors import TaskError
from deeprl_tasks.evaluation import Step, following
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.rollout.driver import Driver
from deeprl_tasks.pool.rollout.policies import Policy
from deeprl_tasks.testing.reports import traced


class PolicyActions:
    """Asks ``policy`` for a pool's actions. Its faults become messages for the command line."""

    def __init__(self, policy: Policy, pool: ParallelizedTask) -> None:
        try:
            self.driver = Driver.for_pool(policy, pool)
        except Exception as error:
            raise click.ClickException(f"Starting the policy raised {traced(error)}") from error
        self._pool = pool
        self._choose = following(self._ask, pool)

    def __call__(self, states: Any, playing: NDArray[np.intp]) -> Any:
        try:
            return self._choose(states, playing)
        except (TypeError, ValueError) as error:
            raise click.ClickException(f"The policy must return an action for each task. {error}") from error

    def observe(self, step: Step) -> None:
        ids = None if step.tasks.size == len(self._pool) else step.tasks
        self.driver.observe(step.rewards, step.dones, step.infos, ids)

    def _ask(self, states: Any) -> Any:
        try:
            return self.driver.actions(states, self._pool.acting, self._pool.present)
        except (TaskError, click.ClickException):
            raise
        except Exception as error:
            raise click.ClickException(f"The policy raised {traced(error)}") from error
