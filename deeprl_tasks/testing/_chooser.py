"""Where a check's actions come from."""

import copy
from collections.abc import Callable
from typing import Any

from deeprl_tasks.pool.data.actions import ActionChecker, one_per_task
from deeprl_tasks.pool.data.batches import stacked
from deeprl_tasks.pool.data.layout import Layout, space_like
from deeprl_tasks.pool.rollout.policies import PolicyOutput
from deeprl_tasks.tasks.gym.masks import legal_action
from deeprl_tasks.testing._moments import Fault, Moment
from deeprl_tasks.testing._probe import Facts
from deeprl_tasks.testing.alarms import Overdue, alarm
from deeprl_tasks.testing.explaining import traced


class Chooser:
    """It has its own generator, and runs the policy in the caller, so that it disturbs none of the task's."""

    def __init__(self, facts: Facts, policy: Callable[[Any], Any] | None, seed: int, timeout: float) -> None:
        self._facts = facts
        self._policy = policy
        self._timeout = timeout
        self._checked = ActionChecker(facts.action_space)
        self._space = copy.deepcopy(facts.action_space)
        if self._space is not None:
            self._space.seed(seed + 2**32)  # offset, or the actions would be the env's own random numbers

    def choose(self, moment: Moment, sample_action: Callable[[], Any]) -> Any:
        """The action to follow ``moment``. ``sample_action`` is the task's own."""
        if self._policy is not None:
            return self._ask(self._policy, moment.state)
        if self._facts.samples_itself and (moment.mask is None or self._space is None):
            return sample_action()
        if self._space is None:
            raise Fault(
                "It has no action space to draw from. Set its `action_space`, or an `action_dim` that fits "
                "its env's; or give the check a policy."
            )
        try:
            return legal_action(self._space, moment.mask)
        except (TypeError, ValueError) as error:
            raise Fault(str(error)) from None

    def _ask(self, policy: Callable[[Any], Any], state: Any) -> Any:
        space = self._facts.observation_space
        try:
            states = stacked(Layout(space_like(state) if space is None else space), [state])
        except (TypeError, ValueError, OverflowError) as error:
            raise Fault(f"The state cannot be put in a batch for the policy. {error}") from None
        try:
            with alarm(self._timeout):
                output = policy(states)
        except Overdue:
            raise Fault(f"The policy did not return within the time limit of {self._timeout:g} s.") from None
        except Exception as error:
            raise Fault(f"The policy raised {traced(error)}") from None
        actions = output.actions if isinstance(output, PolicyOutput) else output
        try:
            return one_per_task(self._checked(actions, 1))[0]
        except (TypeError, ValueError) as error:
            raise Fault(f"The policy must return a batch, here of one action. {error}") from None
