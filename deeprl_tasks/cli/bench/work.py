"""The work that every contender does: the same tasks, with the same pre-drawn actions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from deeprl_tasks.cli.bench.race import CannotRun, library
from deeprl_tasks.cli.options import building
from deeprl_tasks.pool.protocol.agents.spaces import JoinedSpace
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask, five_values
from deeprl_tasks.tasks.gym.spaces import Space, gymnasium_space
from deeprl_tasks.tasks.registry import make

# Drawing costs more than the cheapest steps do, so contenders go round this many batches.
_BATCHES = 509


@dataclass(frozen=True)
class Work:
    """``count`` tasks of one kind, and the actions to step them with."""

    name: str
    options: dict[str, Any]
    count: int
    cores: int
    #: One of the tasks, already closed. It tells the peers what to imitate.
    sample: Any
    action_space: Space
    #: Batches of actions, each in the form that a vector env takes.
    batches: list[Any]
    #: For a multi-agent task, how the agents' actions lie in `action_space`.
    agents: JoinedSpace | None

    @classmethod
    def of(cls, name: str, options: dict[str, Any], count: int, cores: int) -> "Work":
        with building(name, options):
            sample = make(name, **options)
        with sample:
            space = gymnasium_space(sample.action_space)
        if space is None:
            raise click.ClickException(f"{name} has no `action_space` to draw actions from. Give it one.")
        agents = JoinedSpace(space.spaces) if isinstance(sample, MultiAgentTask) else None  # type: ignore[attr-defined]
        space = agents.space if agents else space
        batched = batch_space(space, count)
        batched.seed(0)
        batches = [batched.sample() for _ in range(_BATCHES)]
        return cls(name, options, count, cores, sample, space, batches, agents)

    @property
    def busy_cores(self) -> int:
        """How many cores the tasks can occupy."""
        return min(self.cores, self.count)

    @property
    def task_fn(self) -> Callable[[], BaseTask]:
        return partial(make, self.name, **self.options)

    @property
    def env_fn(self) -> Callable[[], Any]:
        """Builds one of the tasks as a Gymnasium env."""
        if self.agents:
            raise CannotRun("it plays only envs with one agent")
        return partial(_as_env, self.task_fn)

    @property
    def parallel_env_fn(self) -> Callable[[], Any]:
        """Builds one of the tasks' PettingZoo envs, for the peers that give each agent a row."""
        env = self.sample.env
        if not self.agents or not isinstance(env, library("pettingzoo", "pettingzoo").ParallelEnv):
            raise CannotRun("it has rows only for the agents of PettingZoo's parallel envs")
        first, *others = self.sample.observation_spaces.values()
        if not self.agents.has_axis or any(other != first for other in others):
            raise CannotRun("it needs all agents to have the same spaces")
        return partial(env_of, self.task_fn)

    def batches_by_agent(self) -> list[Any]:
        """The batches, with a row for each agent of each task."""
        if self.agents and not isinstance(self.batches[0], np.ndarray):
            raise CannotRun("it takes only arrays as the agents' actions")
        return [batch.reshape(-1, *batch.shape[2:]) if self.agents else batch for batch in self.batches]

    def action_lists(self, tasks: slice = slice(None)) -> list[list[Any]]:
        """The batches as lists with an action for each of ``tasks``. Discrete ones are Python ints."""
        if isinstance(self.action_space, gymnasium.spaces.Discrete):
            return [batch[tasks].tolist() for batch in self.batches]
        batched = batch_space(self.action_space, self.count)
        lists = [list(iterate(batched, batch))[tasks] for batch in self.batches]
        return (
            [[_by_agent(self.agents, each) for each in listed] for listed in lists] if self.agents else lists
        )


def _by_agent(agents: JoinedSpace, action: Any) -> dict[Any, Any]:
    parts = {agent: agents.part_of(action, index) for index, agent in enumerate(agents.agents)}
    return {agent: int(part) if isinstance(part, np.integer) else part for agent, part in parts.items()}


def env_of(task_fn: Callable[[], BaseTask]) -> Any:
    return task_fn().env


def _as_env(task_fn: Callable[[], BaseTask]) -> Any:
    task = task_fn()
    # Where the task only passes calls on, peers get its env, and pay for no layer of ours.
    bare = (
        isinstance(task.env, gymnasium.Env)
        and type(task).step is BaseTask.step
        and task.action_space == task.env.action_space
        and task.observation_space == task.env.observation_space
    )
    return task.env if bare else _TaskEnv(task)


class _TaskEnv(gymnasium.Env[Any, Any]):
    """The thinnest Gymnasium env over a task. Like a pool, it skips the checks and copies of ``step``."""

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self._step = task.pool_hooks().step
        self.action_space: Any = gymnasium_space(task.action_space)
        self.observation_space: Any = gymnasium_space(task.observation_space)
        if self.observation_space is None:
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, np.shape(task.reset()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._task.seed(seed)
        return self._task.reset(), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return five_values(self._task, self._step(action))

    def close(self) -> None:
        self._task.close()
