"""Gymnasium's ``SyncVectorEnv``."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, iterate

from deeprl_tasks.adapters.gymnasium.infos import batched
from deeprl_tasks.adapters.gymnasium.vector import VectorStep
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import accelerate
from deeprl_tasks.tasks.base import Info

_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
_CONTAINERS = (dict, np.ndarray)


class SyncVectorEnv(gymnasium.vector.SyncVectorEnv):
    """``gymnasium.vector.SyncVectorEnv`` with kernels on its envs, which run in this process."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        allow_drawing_without_display()
        super().__init__(*args, **kwargs)
        for env in self.envs:
            accelerate(env)

    def step(self, actions: Any) -> VectorStep:
        mode, finished = self.autoreset_mode, self._autoreset_envs.tolist()
        if mode is _DISABLED and any(finished):
            return super().step(actions)  # which refuses
        states: list[Any] = self._env_obs
        rewards, terminations, truncations = self._rewards, self._terminations, self._truncations
        infos = []
        reward: Any
        for row, (env, action) in enumerate(zip(self.envs, iterate(self.action_space, actions), strict=True)):
            if finished[row] and mode is not _SAME_STEP:
                (state, info), reward, terminated, truncated = env.reset(), 0.0, False, False
            else:
                state, reward, terminated, truncated, info = env.step(action)
            rewards[row], terminations[row], truncations[row] = reward, terminated, truncated
            info = _copied(info) if info else {}
            if (terminated or truncated) and mode is _SAME_STEP:
                ending = {"final_obs": state, "final_info": info}
                state, info = env.reset()
                info = ending | _copied(info)
            states[row] = state
            infos.append(info)
        self._autoreset_envs = terminations | truncations
        return self._stacked(states), rewards.copy(), terminations.copy(), truncations.copy(), batched(infos)

    def _stacked(self, states: list[Any]) -> Any:
        batch = self._observations
        if type(batch) is np.ndarray and (stacked := np.array(states)).shape == batch.shape:
            np.copyto(batch, stacked)
            return batch.copy() if self.copy else batch
        self._observations = concatenate(self.single_observation_space, states, batch)
        return copy.deepcopy(self._observations) if self.copy else self._observations


def _copied(info: Info) -> Info:
    """Infos are batched after all envs have stepped. A reset or another env may change them before that."""
    copied = dict(info)
    for key, value in info.items():
        if isinstance(value, _CONTAINERS):
            copied[key] = _copied(value) if isinstance(value, dict) else value.copy()
    return copied
