"""A task as a ``dm_env.Environment``."""

from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.adapters.inspection import vector_reward_error
from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Info
from deeprl_tasks.tasks.gym.spaces import array_bounds, compact, gymnasium_space

dm_env: Any = require("dm_env", "remote")
specs: Any = require("dm_env.specs", "remote")


def to_dm_env(task: BaseTask) -> Any:
    """``task`` as a ``dm_env.Environment``, which has it as ``task`` and the latest info as ``info``.

    The last step's discount is 0 if the episode terminated, and 1 if it was cut short.
    """
    if not isinstance(task, BaseTask):
        raise TypeError(f"Expected one task, such as make('CartPole-v1'), but found {task!r}.")
    if isinstance(task, MultiAgentTask):
        raise TypeError(
            f"A dm_env has one agent, but {task.name} has several. Step it in a pool. "
            "For a MultiTask, use to_pettingzoo, or one of its `tasks`."
        )
    return _TaskEnvironment(task)


class _TaskEnvironment(dm_env.Environment):  # type: ignore[misc]
    """One task behind dm_env's time steps and specs."""

    def __init__(self, task: BaseTask) -> None:
        self.task = task
        self.info: Info = {}
        self._observation_spec = _spec(gymnasium_space(task.observation_space), "observation")
        self._action_spec = _spec(gymnasium_space(task.action_space), "action")
        self._running = False

    def reset(self) -> Any:
        state = self.task.reset()
        self.info, self._running = self.task.reset_info, True
        return dm_env.restart(_conformed(state, self._observation_spec))

    def step(self, action: Any) -> Any:
        if not self._running:
            return self.reset()
        state, reward, done, self.info = self.task.step(_plain(action, self._action_spec))
        self._running = not done
        if np.size(reward) != 1:
            raise vector_reward_error("to_dm_env", self.task)
        terminated = done and not self.info.get(TRUNCATED)
        discount = 0.0 if terminated else float(self.info.get("discount", 1.0))
        kind = dm_env.StepType.LAST if done else dm_env.StepType.MID
        return dm_env.TimeStep(kind, float(reward), discount, _conformed(state, self._observation_spec))

    def get_state(self) -> Any:
        """The task's saved state, with whether the next ``step`` continues an episode or starts one."""
        return self.task.get_state(), self._running

    def set_state(self, state: Any) -> None:
        self.task.set_state(state[0])
        self._running = state[1]

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def close(self) -> None:
        self.task.close()


def _spec(space: Any, name: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _spec(part, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_spec(part, f"{name}.{index}") for index, part in enumerate(space))
    if isinstance(space, spaces.Text):
        return specs.StringArray((), name=name)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype, name)
    bounds = array_bounds(space)
    if bounds is None:
        raise TypeError(
            f"dm_env describes only arrays of a fixed shape and text, but the {name} space is {space}. "
            "Give the task a Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of them."
        )
    if all(np.isinf(side).all() for side in bounds):
        return specs.Array(space.shape, space.dtype, name)
    return specs.BoundedArray(space.shape, space.dtype, *map(compact, bounds), name)


def _conformed(state: Any, spec: Any) -> Any:
    """``state`` in exactly the dtypes and containers of ``spec``, which envs often do not keep to."""
    if isinstance(spec, dict):
        return {key: _conformed(state[key], part) for key, part in spec.items()}
    if isinstance(spec, tuple):
        return tuple(map(_conformed, state, spec))
    return np.asarray(state, spec.dtype).reshape(spec.shape)


def _plain(action: Any, spec: Any) -> Any:
    """dm_env's agents send text and single integers as arrays."""
    if isinstance(spec, dict):
        return {key: _plain(action[key], part) for key, part in spec.items()}
    if isinstance(spec, tuple):
        return tuple(_plain(item, part) for item, part in zip(action, spec, strict=True))
    is_single = isinstance(spec, specs.StringArray | specs.DiscreteArray)
    return action.item() if is_single and isinstance(action, np.ndarray) and action.size == 1 else action
