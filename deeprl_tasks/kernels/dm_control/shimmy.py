"""The step of shimmy's ``DmControlCompatibilityV0``, without its copies of the observation."""

from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
from dm_env import StepType
from shimmy.utils.dm_env import dm_env_step2gym_step, dm_obs2gym_obs, dm_spec2gym_space

from deeprl_tasks.kernels.dm_control.environment import example
from deeprl_tasks.kernels.kernel import Kernel, Unsupported

_MID, _NUMBERS = StepType.MID, (float, np.float64)


def _build(layer: Any) -> Any:
    if layer.env_type.name != "RL_CONTROL":
        raise Unsupported("it holds an env of dm_control's composer")

    def step(action: Any) -> Any:
        if layer.render_mode == "human":
            return NotImplemented
        result = layer._env.step(action)
        kind, reward, observation = result.step_type, result.reward, result.observation
        if kind is not _MID or type(reward) not in _NUMBERS or type(observation) is not OrderedDict:
            return dm_env_step2gym_step(result)
        state = {}
        for key, value in observation.items():
            state[key] = value if type(value) is np.ndarray else dm_obs2gym_obs(value)
        return state, reward, False, False, {"timestep.discount": result.discount, "timestep.step_type": kind}

    return step


def _example(layer: Any) -> Any:
    """The constructor would write the example's frame rate into the class."""
    twin: Any = object.__new__(type(layer))
    env = example()
    vars(twin).update(_env=env, env_type=layer.env_type, render_mode=None)
    twin.action_space = dm_spec2gym_space(env.action_spec())
    return twin


COMPATIBILITY = Kernel(_build, examples=lambda layer: [partial(_example, layer)], trial_steps=20)
