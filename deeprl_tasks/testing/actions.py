"""Where a check's actions come from."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from deeprl_tasks.pool.protocol.actions import ActionChecker, one_per_task
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.layout import Agents
from deeprl_tasks.pool.protocol.batches import stacked
from deeprl_tasks.pool.protocol.layout import Layout, space_like
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.gym.masks import legal_action, mask_in
from deeprl_tasks.tasks.gym.spaces import Space
from deeprl_tasks.testing.alarms import AlarmTimeout, alarm
from deeprl_tasks.testing.reports import traced
from deeprl_tasks.testing.time_steps import CheckError, TimeStep


class Specs(NamedTuple):
    """What the checks need to know of a built task."""

    name: str
    observation_space: Space | None
    action_space: Space | None
    time_limit: Any
    waits: bool
    #: Whether it has a ``sample_action`` of its own, which may know the legal moves.
    samples_itself: bool
    #: The length of a reward, or 0 if it is one number.
    reward_parts: int
    agents: Agents | None = None


class RandomChooser:
    """Draws legal actions, but not from any generator that the task uses. It can be sent to a worker."""

    def __init__(self, specs: Specs, seed: int) -> None:
        self._specs = specs
        spaces = specs.agents.actions.by_agent.values() if specs.agents else [specs.action_space]
        #: One for each agent. They hold the generators.
        self.spaces = [copy.deepcopy(space) for space in spaces]
        for index, space in enumerate(self.spaces, 1):
            if space is not None:  # without the offset, the actions would be the env's own random numbers
                space.seed(seed + index * 2**32)

    def choose(self, time_step: TimeStep, sample_action: Callable[[], Any]) -> Any:
        """The action to follow ``time_step``. ``sample_action`` is the task's own."""
        if self._specs.agents:
            return self._for_agents(self._specs.agents, time_step)
        (space,) = self.spaces
        if self._specs.samples_itself and (time_step.mask is None or space is None):
            return sample_action()
        if space is None:
            raise CheckError(
                "It has no action space to draw from. Set its `action_space`, or an `action_dim` that fits "
                "its env's; or give the check a policy."
            )
        return _legal(space, time_step.mask)

    def _for_agents(self, agents: Agents, time_step: TimeStep) -> Any:
        acting, joined = time_step.roles.acting if time_step.roles else (), agents.actions
        masks = [
            _mask_of_agent(agents, time_step, index) if acts else None for index, acts in enumerate(acting)
        ]
        actions = list(map(_legal, self.spaces, masks))
        if joined.has_axis:
            return stacked(joined.layouts[0], actions)
        return dict(zip(agents.names, actions, strict=True))


def _legal(space: Any, mask: Any) -> Any:
    try:
        return legal_action(space, mask)
    except (TypeError, ValueError) as error:
        raise CheckError(str(error)) from None


def _mask_of_agent(agents: Agents, time_step: TimeStep, index: int) -> Any:
    own, joined = mask_in(agents.observations.part_of(time_step.state, index)), time_step.mask
    if own is not None or joined is None:
        return own
    return joined.get(agents.names[index]) if isinstance(joined, Mapping) else joined[index]


class PolicyChooser:
    """Asks a policy, with batches of one. An actor's memory starts anew with each play."""

    _driver: Driver

    def __init__(self, specs: Specs, policy: Policy, timeout: float) -> None:
        self._specs, self._policy, self._timeout = specs, policy, timeout
        self._mask: Any = None

    def choose(self, time_step: TimeStep, _sample_action: Callable[[], Any]) -> Any:
        """The action to follow ``time_step``."""
        state, space = time_step.state, self._specs.observation_space
        space = space_like(state) if space is None else space
        try:
            states = stacked(Layout(space), [state])
        except (TypeError, ValueError, OverflowError) as error:
            raise CheckError(f"The state cannot be put in a batch for the policy. {error}") from None
        try:
            with alarm(self._timeout):
                actions = self._ask(time_step, space, states)
        except AlarmTimeout:
            raise CheckError(
                f"The policy did not return within the time limit of {self._timeout:g} s."
            ) from None
        except Exception as error:
            raise CheckError(f"The policy raised {traced(error)}") from None
        try:
            return one_per_task(self._checked(actions, time_step))[0]
        except (TypeError, ValueError) as error:
            raise CheckError(f"The policy must return a batch, here of one action. {error}") from None

    def _ask(self, time_step: TimeStep, space: Any, states: Any) -> Any:
        specs, self._mask = self._specs, time_step.mask
        if time_step.first:
            shape = (specs.reward_parts,) if specs.reward_parts else ()
            self._driver = Driver.after_reset(
                self._policy, space, specs.action_space, [{}], lambda: [self._mask], shape
            )
        else:
            self._driver.observe([time_step.reward], [time_step.done], None)
        return self._driver.actions(states, *(flags[None] for flags in time_step.roles or ()))

    def _checked(self, actions: Any, time_step: TimeStep) -> Any:
        if self._specs.agents and time_step.roles:
            return AgentsActionChecker(self._specs.agents.actions)(actions, time_step.roles.acting[None])
        return ActionChecker(self._specs.action_space)(actions, 1)


Chooser: TypeAlias = RandomChooser | PolicyChooser
