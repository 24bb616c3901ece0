"""One task as a ``gymnasium.Env``."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks.adapters.gymnasium.infos import drop_episode
from deeprl_tasks.adapters.inspection import action_space_of, traits_of
from deeprl_tasks.monitor.recorder import as_reward
from deeprl_tasks.pool.protocol.layout import Layout, space_like
from deeprl_tasks.tasks.base import TRUNCATED, BaseTask, Info, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space


class TaskEnv(gymnasium.Env[Any, Any]):
    """Gives ``task`` Gymnasium's five-value step. Closing it closes the task."""

    def __init__(self, task: BaseTask, render_mode: str | None) -> None:
        self.task = task
        self.action_space = action_space_of(task)
        space = gymnasium_space(task.observation_space)
        self.observation_space = space_like(task.reset()) if space is None else space
        self._layout = Layout(self.observation_space)
        self._traits = traits_of(task).rendering(render_mode)
        self.metadata, self.render_mode = self._traits.metadata, self._traits.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        state = reset_task(self.task, seed, options or None)
        return self._conformed(state), drop_episode(dict(self.task.reset_info), self._traits)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        state, reward, done, info = self.task.step(action)
        info = drop_episode(dict(info or {}), self._traits)
        cut_short = bool(info.pop(TRUNCATED, False))
        truncated = bool(done) and (cut_short or self._is_at_time_limit())
        reward = as_reward(reward) if np.size(reward) == 1 else reward
        return self._conformed(state), reward, bool(done) and not cut_short, truncated, info

    def render(self) -> Any:
        return self.task.render()

    def close(self) -> None:
        self.task.close()

    def _is_at_time_limit(self) -> bool:
        """Asks the wrapper, whose count is right after ``set_state`` too."""
        counts = (
            getattr(layer, "__dict__", {}).get("_elapsed_steps") for layer in envs.layers(self.task.env)
        )
        return self._traits.time_limit is not None and self._traits.time_limit in counts

    def _conformed(self, state: Any) -> Any:
        """A copy in the space's dtypes, as a pool would give it."""
        parts = zip(self._layout.leaves, self._layout.split(state, "the state"), strict=True)
        return self._layout.join(
            [
                part if leaf.loose or isinstance(leaf.space, spaces.Discrete) else np.array(part, leaf.dtype)
                for leaf, part in parts
            ]
        )
