"""Kernels for the wrappers that change the action, the observation or the reward.

A function of the user's runs as it is. Some of Gymnasium's own have a *shortcut*: a function of the layer and
the value, which gives the same result sooner, or else ``NotImplemented``.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Wrapper
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import DtypeObservation, FilterObservation, TimeAwareObservation, utils

from deeprl_tasks.kernels.kernel import Builder, Kernel, Unsupported
from deeprl_tasks.kernels.methods import original_method
from deeprl_tasks.kernels.wrappers import compiled, has_own_func
from deeprl_tasks.kernels.wrappers.examples import pendulum, wrapper_kernel

Shortcut: TypeAlias = Callable[[Any, Any], Any]


def _transform(
    value: str, *arguments: Any, shortcut: Callable[..., Shortcut | None] | None = None, **options: Any
) -> Kernel:
    """For a wrapper that gives this value to its ``func``.

    ``shortcut`` gets that function and the variables that it holds, if it is the one that Gymnasium made.
    """

    def build(layer: Any) -> Callable[..., Any]:
        func, faster = layer.func, None
        if shortcut and has_own_func(layer):
            faster = shortcut(func, **inspect.getclosurevars(func).nonlocals)
        return partial(getattr(compiled, f"{value}_step"), layer, "func", faster)

    return wrapper_kernel(build, *arguments, replaces=(value,), **options)


def _flatten(func: Any, env: Any) -> Shortcut:
    space_property = Wrapper.observation_space

    def flatten_dict(layer: Any, observation: Any) -> Any:
        flat = compiled.flattened_dict(Box, Dict, space_property, func, env, layer, observation)
        if flat is not NotImplemented:
            return flat
        space = env.observation_space
        parts = space.spaces.items() if type(space) is Dict else ()
        if layer.func is not func or {type(part) for _, part in parts} != {Box}:
            return NotImplemented
        return np.concatenate([np.asarray(observation[key], part.dtype).ravel() for key, part in parts])

    if type(env.observation_space) is Dict:
        return flatten_dict
    return partial(compiled.flattened, Box, space_property, func, env)


def _clip_action(func: Any, env: Any) -> Shortcut:
    return partial(compiled.clipped_action, Box, Wrapper.action_space, func, env)


def _clip_reward(func: Any, min_reward: Any, max_reward: Any) -> Shortcut | None:
    low = -math.inf if min_reward is None else min_reward
    high = math.inf if max_reward is None else max_reward

    def clip_reward(layer: Any, reward: Any) -> Any:
        # A zero that equals a bound may take that bound's sign.
        if layer.func is not func or type(reward) not in (float, np.float64) or reward in (low, high):
            return NotImplemented
        return np.float64(low if reward < low else high if reward > high else reward)

    return clip_reward if {type(low), type(high)} <= {int, float} and low <= high else None


def _bound_to_updates(function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.getfile(utils.update_mean_var_count_from_moments.__code__) != utils.__file__:
        raise Unsupported("Gymnasium's update of the running mean has been replaced")
    statistics = utils.RunningMeanStd()  # type: ignore[no-untyped-call]
    methods = [original_method(statistics, name) for name in ("update", "update_from_moments")]
    return partial(function, *methods)


def _normalize_observation(function: Callable[..., Any]) -> Builder:
    return lambda layer: partial(
        function, layer, "observation", _bound_to_updates(compiled.normalized_observation)
    )


def _normalize_reward(layer: Any) -> Callable[..., Any]:
    usual = _bound_to_updates(compiled.normalized_reward)
    return partial(compiled.normalizing_step, layer, usual, _normalized_unusual_reward)


def _normalized_unusual_reward(layer: Any, reward: Any, terminated: Any) -> Any:
    """By now the env has stepped, so the layer's own method cannot take over."""
    kept = layer.discounted_reward * layer.gamma * (1 - terminated)
    layer.discounted_reward = kept + float(reward)
    if layer._update_running_mean:
        layer.return_rms.update(layer.discounted_reward)
    return reward / np.sqrt(layer.return_rms.var + layer.epsilon)


def _pendulum_in_dict() -> Any:
    return TimeAwareObservation(pendulum(), flatten=False)


def _pendulum_alone_in_dict() -> Any:
    return FilterObservation(_pendulum_in_dict(), ["obs"])


TRANSFORM_ACTION = _transform("action", np.negative, None)
CLIP_ACTION = _transform("action", shortcut=_clip_action)
RESCALE_ACTION = _transform("action", np.float32(0), np.float32(1))

TRANSFORM_OBSERVATION = _transform("observation", np.negative, None)
FLATTEN_OBSERVATION = _transform(
    "observation", shortcut=_flatten, envs=(pendulum, _pendulum_in_dict, _pendulum_alone_in_dict)
)
FILTER_OBSERVATION = _transform("observation", ["obs"], envs=(_pendulum_in_dict,))
RESHAPE_OBSERVATION = _transform("observation", (3, 1))
RESCALE_OBSERVATION = _transform("observation", np.float32(0), np.float32(1))
DTYPE_OBSERVATION = _transform("observation", np.float64)
NORMALIZE_OBSERVATION = wrapper_kernel(
    _normalize_observation(compiled.observation_step),
    reset=_normalize_observation(compiled.observation_reset),
    replaces=("observation",),
    envs=(pendulum, lambda: DtypeObservation(pendulum(), np.float64)),
)

TRANSFORM_REWARD = _transform("reward", abs)
CLIP_REWARD = _transform("reward", -4, -1.5, shortcut=_clip_reward)
NORMALIZE_REWARD = wrapper_kernel(_normalize_reward)
SB3_CLIP_REWARD = wrapper_kernel(lambda layer: partial(compiled.reward_step, layer, "reward", None))
