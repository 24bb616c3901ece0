"""Stable-Baselines3's ``SubprocVecEnv`` and ``DummyVecEnv``."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeprl_tasks.adapters.drop_in.task import pool_of, with_own_errors
from deeprl_tasks.adapters.rows import Rows
from deeprl_tasks.adapters.sb3 import PoolVecEnv, VecStep
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import accelerate
from deeprl_tasks.pool.protocol.infos import Infos
from deeprl_tasks.tasks.base import TRUNCATED, Info, derived

_DummyVecEnv: Any = require("stable_baselines3.common.vec_env", "sb3").DummyVecEnv
_dict_to_obs = require("stable_baselines3.common.vec_env.util", "sb3").dict_to_obs

_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class SubprocVecEnv(PoolVecEnv):
    """Stable-Baselines3's ``SubprocVecEnv`` on a pool. The manual lists the differences.

    ``pool_keywords`` are those of ``ParallelizedTask``, such as ``log_dir`` and ``on_failure``.
    """

    _run = staticmethod(with_own_errors)
    _starts_new_games = False

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **pool_keywords: Any
    ) -> None:
        tasks = pool_of(env_fns, True, {"start_method": start_method, **pool_keywords})
        try:
            super().__init__(Rows(tasks))
        except BaseException:
            tasks.close()
            raise

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"Images need the render mode 'rgb_array', but it is {self.render_mode!r}.", stacklevel=2
            )
            return [None] * self.num_envs
        return self.env_method("render")

    @derived
    def reset_infos(self) -> Sequence[Info]:
        """A tuple, as in the namesake."""
        return tuple(self.tasks.reset_infos)

    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VecStep:
        own = infos.own() or [{} for _ in range(self.num_envs)]
        for info in own:
            info[TRUNCATED] = False
        for ending in infos.endings():
            info = own[ending.position]
            info[TRUNCATED], info["terminal_observation"] = not ending.terminated, ending.last_state
        return states, rewards, dones, tuple(own)


class DummyVecEnv(_DummyVecEnv):  # type: ignore[misc]
    """Stable-Baselines3's ``DummyVecEnv`` with kernels on its envs, which run in this process."""

    def __init__(self, env_fns: Sequence[Callable[[], Any]]) -> None:
        allow_drawing_without_display()
        super().__init__(env_fns)
        for env in self.envs:
            accelerate(env)

    def step_wait(self) -> VecStep:
        for row, env in enumerate(self.envs):
            state, self.buf_rews[row], terminated, truncated, info = env.step(self.actions[row])
            self.buf_infos[row], self.buf_dones[row] = info, terminated or truncated
            info[TRUNCATED] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = state
                state, self.reset_infos[row] = env.reset()
            self._save_obs(row, state)
        buffers = type(self.buf_obs)((key, batch.copy()) for key, batch in self.buf_obs.items())
        states = _dict_to_obs(self.observation_space, buffers)
        return states, self.buf_rews.copy(), self.buf_dones.copy(), list(map(_copied, self.buf_infos))


def _copied(value: Any) -> Any:
    """``copy.deepcopy``, which alone takes longer over a few numbers than most envs take over a step."""
    if type(value) is dict:
        return {key: each if type(each) in _IMMUTABLE else _copied(each) for key, each in value.items()}
    return copy.deepcopy(value)
