"""Where a check's actions come from."""

import copy
from collections.abc import Callable
from typing import Any

from deeprl_tasks.pool.data.actions import ActionChecker, one_per_task
from deeprl_tasks.pool.data.batches import stacked
from deeprl_tasks.pool.data.layout import Layout, space_like
from deeprl_tasks.tasks.gym.masks import legal_action
from deeprl_tasks.testing.alarms import AlarmTimeout, alarm
from deeprl_tasks.testing.probe import Specs
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.time_steps import CheckError, TimeStep


class ActionChooser:
    """Chooses a check's actions, without drawing from any generator that the task uses."""

    def __init__(self, specs: Specs, policy: Callable[[Any], Any] | None, seed: int, timeout: float) -> None:
        self._specs = specs
        self._policy = policy
        self._timeout = timeout
        self._checked = ActionChecker(specs.action_space)
        self._space = copy.deepcopy(specs.action_space)
        if self._space is not None:
            self._space.seed(seed + 2**32)  # offset, or the actions would be the env's own random numbers

    def choose(self, time_step: TimeStep, sample_action: Callable[[], Any]) -> Any:
        """The action to follow ``time_step``. ``sample_action`` is the task's own."""
        if self._policy is not None:
            return self._ask(self._policy, time_step.state)
        if self._specs.samples_itself and (time_step.mask is None or self._space is None):
            return sample_action()
        if self._space is None:
            raise CheckError(
                "It has no action space to draw from. Set its `action_space`, or an `action_dim` that fits "
                "its env's; or give the check a policy."
            )
        try:
            return legal_action(self._space, time_step.mask)
        except (TypeError, ValueError) as error:
            raise CheckError(str(error)) from None

    def _ask(self, policy: Callable[[Any], Any], state: Any) -> Any:
        space = self._specs.observation_space
        try:
            states = stacked(Layout(space_like(state) if space is None else space), [state])
        except (TypeError, ValueError, OverflowError) as error:
            raise CheckError(f"The state cannot be put in a batch for the policy. {error}") from None
        try:
            with alarm(self._timeout):
                actions = policy(states)
        except AlarmTimeout:
            raise CheckError(
                f"The policy did not return within the time limit of {self._timeout:g} s."
            ) from None
        except Exception as error:
            raise CheckError(f"The policy raised {traced(error)}") from None
        try:
            return one_per_task(self._checked(actions, 1))[0]
        except (TypeError, ValueError) as error:
            raise CheckError(f"The policy must return a batch, here of one action. {error}") from None
