"""Where an env departs from Gymnasium's interface. A pool puts up with all of these; other tools do not."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.passive_env_checker import check_action_space, check_observation_space

from deeprl_tasks.tasks.gym import envs

_ARRAY_SPACES = (spaces.Box, spaces.MultiBinary, spaces.MultiDiscrete)
# What Gymnasium's logger puts around a warning.
_DECORATION = re.compile(r"\x1b\[\d+m|WARN: ")


def declaration_faults(env: Any) -> Iterator[str]:
    """What is wrong with an env's class, its spaces and the parameters of its ``reset``."""
    if not isinstance(env, gymnasium.Env):
        yield f"{type(env).__name__} is not a gymnasium.Env. Derive it from that class."
        return
    for name, check in (("action_space", check_action_space), ("observation_space", check_observation_space)):
        if not hasattr(env, name):
            yield f"It has no {name}. Set one in its constructor."
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                check(getattr(env, name))
            except (AssertionError, TypeError) as error:
                yield f"Gymnasium refuses its {name}: {error}"
        yield from (f"In its {name}: {_DECORATION.sub('', str(each.message))}" for each in caught)
    for layer in envs.layers(env):
        reset = f"{type(layer).__name__}.reset"
        if missing := [name for name in ("seed", "options") if not envs.accepts(layer.reset, name)]:
            yield f"{reset} takes no {' and no '.join(missing)}. Give it `*, seed=None, options=None`."
        elif (seed := _default_seed(layer)) is not None:
            yield f"{reset} has the default seed={seed!r}, so every episode starts alike. Make it None."


def _default_seed(layer: Any) -> Any:
    seed = envs.signature_of(layer.reset).parameters.get("seed")
    return None if seed is None or seed.default is seed.empty else seed.default


def reset_faults(env: gymnasium.Env[Any, Any], result: Any) -> Iterator[str]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        yield f"Expected reset to return (state, info) with a dict as the info, but found {_kinds(result)}."
    elif not _is_converted(env):
        yield from _state_faults(env, result[0])


def step_faults(env: gymnasium.Env[Any, Any], result: Any) -> Iterator[str]:
    if not isinstance(result, tuple) or len(result) < 5:
        expected = "the tuple (state, reward, terminated, truncated, info)"
        yield f"Expected step to return {expected}, but found {_kinds(result)}."
        return
    state, reward, *_, terminated, truncated, info = result
    if not isinstance(info, dict):
        yield f"Expected a dict as the info of a step, but found {_kinds(info)}."
    if _is_converted(env):
        return
    yield from flag_faults("terminated", terminated)
    yield from flag_faults("truncated", truncated)
    is_number = isinstance(reward, float | int | np.floating | np.integer) and not isinstance(reward, bool)
    if not is_number and not any(hasattr(layer, "reward_space") for layer in envs.layers(env)):
        yield f"Expected a float or an int as the reward, but found {_kinds(reward)}. Return float(reward)."
    yield from _state_faults(env, state)


def flag_faults(name: str, *flags: Any) -> Iterator[str]:
    for flag in flags:
        if not isinstance(flag, bool | np.bool_):
            yield f"Expected a bool as {name}, but found {_kinds(flag)}. Return bool({name})."


def _is_converted(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the env declares that it returns another library's arrays, which Gymnasium converts."""
    return bool(env.metadata.get("jax") or env.metadata.get("torch"))


def _state_faults(env: gymnasium.Env[Any, Any], state: Any) -> Iterator[str]:
    if isinstance(space := getattr(env, "observation_space", None), spaces.Space):
        yield from _type_faults(space, state, "the state")


def _type_faults(space: spaces.Space[Any], value: Any, what: str) -> Iterator[str]:
    """Shapes, keys and bounds are left to the check of spaces."""
    expected = None
    if isinstance(space, spaces.Dict | spaces.Tuple):
        kind = dict if isinstance(space, spaces.Dict) else tuple
        expected = None if isinstance(value, kind) else f"a {kind.__name__}"
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            if key in (value if isinstance(value, Mapping) else range(len(value))):
                yield from _type_faults(part, value[key], f"{what}[{key!r}]")
    elif isinstance(space, spaces.Discrete):
        expected = None if isinstance(value, int | np.integer) else "an int"
    elif isinstance(space, _ARRAY_SPACES) and space.shape:
        # The check of spaces fails a dtype that is too wide for the space.
        is_array = isinstance(value, np.ndarray)
        narrower = is_array and value.dtype != space.dtype and np.can_cast(value.dtype, space.dtype)
        if not is_array or (narrower and isinstance(space, spaces.Box)):
            expected = f"an array of {space.dtype}"
    if expected:
        yield f"Expected {expected} as {what}, but found {_kinds(value)}. Convert it."


def _kinds(value: Any) -> str:
    """The type and never the value, so that one fault reads the same in every step."""
    if isinstance(value, tuple):
        return f"({', '.join(type(part).__name__ for part in value[:8])})"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype}"
    return "None" if value is None else f"the type {type(value).__name__}"
