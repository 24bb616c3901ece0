"""The work that every contender does: the same tasks, with the same pre-drawn actions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask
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
    sample: BaseTask
    action_space: Space
    #: Batches of actions, each in the form that a vector env takes.
    batches: list[Any]

    @classmethod
    def of(cls, name: str, options: dict[str, Any], count: int, cores: int) -> "Work":
        try:
            sample = make(name, **options)
        except UnknownTask:
            raise
        except (TypeError, ValueError) as error:
            raise click.UsageError(f"Cannot build {name}: {error}") from error
        with sample:
            space = gymnasium_space(sample.action_space)
        if space is None:
            raise click.ClickException(f"{name} has no `action_space` to draw actions from. Give it one.")
        batched = batch_space(space, count)
        batched.seed(0)
        return cls(name, options, count, cores, sample, space, [batched.sample() for _ in range(_BATCHES)])

    @property
    def busy_cores(self) -> int:
        """How many cores the tasks can occupy."""
        return min(self.cores, self.count)

    @property
    def env_fn(self) -> Callable[[], Any]:
        """Builds one of the tasks as a Gymnasium env."""
        return partial(_as_env, self.name, self.options)

    def action_lists(self, tasks: slice = slice(None)) -> list[list[Any]]:
        """The batches as lists with an action for each of ``tasks``. Discrete ones are Python ints."""
        if isinstance(self.action_space, gymnasium.spaces.Discrete):
            return [batch[tasks].tolist() for batch in self.batches]
        batched = batch_space(self.action_space, self.count)
        return [list(iterate(batched, batch))[tasks] for batch in self.batches]

    def shares(self) -> list[slice]:
        """The tasks, dealt out evenly among the cores."""
        return [slice(core, self.count, self.busy_cores) for core in range(self.busy_cores)]


def _as_env(name: str, options: dict[str, Any]) -> Any:
    task = make(name, **options)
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
        state, reward, done, info = self._step(action)
        if not done:
            return state, reward, False, False, info
        cut_short = bool(info.get(TRUNCATED))
        return state, reward, not cut_short, cut_short, info

    def close(self) -> None:
        self._task.close()
