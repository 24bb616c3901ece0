"""The class that every task with several agents derives from."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from gymnasium import spaces
from gymnasium.error import ResetNeeded

from deeprl_tasks.tasks.base import BaseTask, derived
from deeprl_tasks.tasks.gym.spaces import Space

#: The key of ``dones`` that says whether no agent is left.
ALL = "__all__"

ByAgent: TypeAlias = dict[Any, Any]


class MultiAgentTask(BaseTask):
    """A task whose states, actions, rewards, dones and infos are dicts by agent.

    ``step`` takes an action for each agent in ``acting``. It returns the results of all agents that are in
    the game or have just left it, and ``dones["__all__"]`` is true once none is left.
    """

    #: Every agent that may ever play.
    possible_agents: tuple[Any, ...]
    #: The agents that are in the game now.
    agents: list[Any]
    #: Those that have not been in it since its reset.
    sitting_out: tuple[Any, ...] = ()
    #: Each agent's space, or None if it declares none.
    observation_spaces: dict[Any, Space | None]
    action_spaces: dict[Any, Space | None]
    #: Whether the agents move one at a time.
    turn_based = False

    _saved_fields = (*BaseTask._saved_fields, "agents")

    @derived
    def acting(self) -> list[Any]:
        """The agents that must act in the next step."""
        return self._acting()

    def step(self, action: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent]:  # type: ignore[override]
        """Return the states, rewards, dones and infos by agent."""
        raise NotImplementedError

    def _acting(self) -> list[Any]:
        return self.agents

    def _set_spaces(self, observation_spaces: ByAgent, action_spaces: ByAgent) -> None:
        self.possible_agents = tuple(observation_spaces)
        self.observation_spaces, self.action_spaces = observation_spaces, action_spaces
        self.observation_space, self.action_space = (
            None if any(space is None for space in each.values()) else spaces.Dict(list(each.items()))
            for each in (observation_spaces, action_spaces)
        )

    def _checked(self, action: Any) -> ByAgent:
        acting = self._acting()
        if not acting:
            raise ResetNeeded("No agent is playing. Call reset() before step().")
        if not isinstance(action, Mapping):
            raise TypeError(f"Expected a dict with an action for each of {acting}, but found {action!r}.")
        if not self.action_spaces.keys() >= action.keys() >= set(acting):
            raise ValueError(f"Expected an action for each of {acting}, but found {list(action)}.")
        checked = {}
        for agent in acting:
            try:
                checked[agent] = self._checked_for(agent, action[agent])
            except ValueError as error:
                raise ValueError(f"Agent {agent!r}: {error}") from None
        return checked

    def _checked_for(self, agent: Any, action: Any) -> Any:
        raise NotImplementedError
