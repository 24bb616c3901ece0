"""One task as a ``gymnasium.Env``."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks.adapters.gymnasium.infos import drop_episode
from deeprl_tasks.adapters.inspection import action_space_of, traits_of
from deeprl_tasks.monitor.recorder import as_reward
from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.pool.protocol.layout import Layout, space_like
from deeprl_tasks.tasks.base import BaseTask, Info, five_values, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import equal_spaces, gymnasium_space


class TaskEnv(gymnasium.Env[Any, Any]):
    """Gives ``task`` Gymnasium's five-value step. Closing it closes the task."""

    def __init__(self, task: BaseTask, render_mode: str | None) -> None:
        self.task = task
        self.action_space = action_space_of(task)
        space = gymnasium_space(task.observation_space)
        self.observation_space = space_like(task.reset()) if space is None else space
        self._layout = Layout(self.observation_space)
        self._traits = traits_of(task).rendering(render_mode)
        self.render_mode = mode = self._traits.render_mode
        # The task is built, so it has no other mode. `check_env` would try each, windows included.
        self.metadata = {**self._traits.metadata, "render_modes": [mode] if mode else []}
        self.spec = self._spec_of_env()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        state = reset_task(self.task, seed, options or None)
        return self._conformed(state), drop_episode(dict(self.task.reset_info), self._traits)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        state, reward, terminated, truncated, info = five_values(self.task, self.task.step(action))
        reward = as_reward(reward) if np.size(reward) == 1 else reward
        info = drop_episode(dict(info or {}), self._traits)
        return self._conformed(state), reward, terminated, truncated, info

    def render(self) -> Any:
        return self.task.render()

    def close(self) -> None:
        self.task.close()

    def _spec_of_env(self) -> Any:
        """What makes the task's env again, if that has the task's states and actions."""
        env = next((layer for layer in envs.layers(self.task.env) if not isinstance(layer, Monitor)), None)
        is_alike = isinstance(env, gymnasium.Env) and all(
            equal_spaces(getattr(env, name), getattr(self, name))
            for name in ("observation_space", "action_space")
        )
        return env.spec if env and is_alike and type(self.task).step is BaseTask.step else None

    def _conformed(self, state: Any) -> Any:
        """A copy in the space's dtypes, as a pool would give it."""
        parts = zip(self._layout.leaves, self._layout.split(state, "the state"), strict=True)
        return self._layout.join(
            [
                part if leaf.loose or isinstance(leaf.space, spaces.Discrete) else np.array(part, leaf.dtype)
                for leaf, part in parts
            ]
        )
