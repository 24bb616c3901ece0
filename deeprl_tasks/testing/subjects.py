"""The task under test, with its results checked and put in the form that a pool's caller gets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.monitor.recorder import as_reward
from deeprl_tasks.pool.protocol.agents.layout import ACTING, FLAGS, PRESENT, Agents, has
from deeprl_tasks.pool.worker.agents import AgentPacker
from deeprl_tasks.tasks.agents import ByAgent, MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask, Info, Options, reset_task
from deeprl_tasks.tasks.gym.spaces import Space, copy_of, gymnasium_space
from deeprl_tasks.tasks.rewards import as_parts, reward_parts
from deeprl_tasks.testing.inspections.watcher import Watcher, first_result
from deeprl_tasks.testing.spaces import SpaceChecker, wrong_dims
from deeprl_tasks.testing.time_steps import CheckError, Roles, TimeStep


class Specs(NamedTuple):
    """What the checks need to know of a built task."""

    name: str
    observation_space: Space | None
    action_space: Space | None
    time_limit: Any
    waits: bool
    #: Whether it has a ``sample_action`` of its own, which may know the legal moves.
    samples_itself: bool
    agents: Agents | None
    reward_parts: int


class Subject:
    """A task with one agent."""

    agents: Agents | None = None
    _space_checker: SpaceChecker

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self.watcher = Watcher(task)
        self.observation_space = gymnasium_space(task.observation_space)
        self.action_space = gymnasium_space(task.action_space)
        #: The length of a reward, or 0 if it is one number.
        self.reward_parts = reward_parts(task)

    def reset(self, seed: int | None, options: Options) -> TimeStep:
        task = self._task
        state = copy_of(self.watcher.call("reset", reset_task, task, seed, options))
        self._space_checker = checker = SpaceChecker(gymnasium_space(task.observation_space), state)
        violation = wrong_dims(task, checker.space) or checker.violation(state, "the state")
        return TimeStep(state, violation=violation, info=task.reset_info)

    def reset_after_an_end(self) -> TimeStep:
        state = copy_of(self.watcher.call("reset", self._task.reset))
        violation = self._space_checker.violation(state, "the state after a reset")
        return TimeStep(state, violation=violation, info=self._task.reset_info)

    def step(self, action: Any) -> TimeStep:
        # A subclass's own `step` may return anything.
        result = self.watcher.call("step", self._task.step, action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
            raise CheckError(
                f"Expected a task's step to return (state, reward, done, info), but found {found}."
            )
        state, reward, done, info = result
        if not isinstance(info, Mapping | None):
            raise CheckError(f"Expected a dict as the info, but found {info!r:.80}.")
        has_parts = self.reward_parts and np.size(reward) != 1
        reward = as_parts(reward, self.reward_parts) if has_parts else as_reward(reward)
        violation = self._space_checker.violation(state, "the terminal state" if done else "the state")
        return TimeStep(copy_of(state), reward, bool(done), violation=violation, info=dict(info or {}))


class AgentsSubject:
    """A task with several agents. The pool's own ``AgentPacker`` joins their states, rewards and masks."""

    def __init__(self, task: MultiAgentTask) -> None:
        self._task = task
        self.watcher = Watcher(task)
        packer = AgentPacker(task, global_state=False)
        hooks = replace(task.pool_hooks(), step=self._step_agents, reset=self._reset_agents)
        self._hooks = packer.around(hooks)
        self.agents = packer.agents
        self.observation_space, self.action_space = self.agents.observations.space, self.agents.actions.space
        self.reward_parts = len(task.possible_agents)
        self._space_checkers = {
            agent: SpaceChecker(space, None) for agent, space in task.observation_spaces.items()
        }
        self._first_states: ByAgent = {}

    def reset(self, seed: int | None, options: Options) -> TimeStep:
        packed = self._hooks.reset(seed, options)
        return self._result(packed, self._first_states, self._task.reset_info)

    def reset_after_an_end(self) -> TimeStep:
        return self.reset(None, None)

    def step(self, action: Any) -> TimeStep:
        with first_result(self._task, "step") as results:
            packed, rewards, done, info = self.watcher.call("step", self._hooks.step, action)
        return self._result(packed, results[0][0], info)._replace(reward=rewards, done=done)

    def _step_agents(self, actions: ByAgent) -> Any:
        return self._task.step(actions)  # looked up now, since `first_result` replaces it

    def _reset_agents(self, seed: int | None, options: Options) -> Any:
        self._first_states = self.watcher.call("reset", reset_task, self._task, seed, options)
        return self._first_states

    def _result(self, packed: Any, states: ByAgent, info: Info) -> TimeStep:
        """``states`` are the agents' own, since packing converts their dtypes."""
        checkers = self._space_checkers
        violations = (
            checkers[agent].violation(each, f"the state of {agent!r}") for agent, each in states.items()
        )
        violation = next(filter(None, violations), None)
        roles = Roles(has(packed[FLAGS], ACTING), has(packed[FLAGS], PRESENT))
        return TimeStep(copy_of(self.agents.states_in(packed)), roles=roles, violation=violation, info=info)
