"""One way to reset, seed, render and look into an env, be it Gymnasium's or any generation of Gym's."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from gymnasium import Env
from gymnasium.utils import seeding

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.layers import class_at as class_at
from deeprl_tasks.common.layers import innermost as innermost
from deeprl_tasks.common.layers import layers as layers
from deeprl_tasks.common.layers import weakly_cached

TRUNCATED = "TimeLimit.truncated"

_SPARE = "_deeprl_tasks_spare"

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """``inspect.signature``, which since Python 3.14 fails on an annotation whose name is not defined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def accepts(function: Callable[..., Any], keyword: str, *, by_name: bool = False) -> bool:
    """Whether ``function`` takes ``keyword``. With ``by_name``, ``**kwargs`` does not count."""
    names, takes_any = _keywords(function)
    return keyword in names or (takes_any and not by_name)


def _keywords(function: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    if inspect.ismethod(function):
        return _method_keywords(function.__func__)
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):  # compiled functions may have no signature
        return frozenset(), False
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return (
        frozenset(parameter.name for parameter in parameters if parameter.kind in named),
        any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
    )


_method_keywords = weakly_cached(_keywords)


def reset_env(env: Any, seed: int | None, options: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """Reset ``env`` and return its state and info."""
    arguments: dict[str, Any] = {} if options is None else {"options": options}
    if seed is not None:
        if _seeds_in_reset(env):
            arguments["seed"] = seed
        else:
            seed_generator(env, seed)
    result = env.reset(**arguments)
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
        return result, {}
    # An old env's state looks like (state, info) if its space is a Tuple that ends in a Dict.
    if (
        not isinstance(env, Env)
        and type(getattr(env, "observation_space", None)).__name__ == "Tuple"
        and not _seeds_in_reset(env)
    ):
        return result, {}
    return result[0], result[1]


def _seeds_in_reset(env: Any) -> bool:
    *wrappers, core = layers(env)
    return accepts(core.reset, "seed", by_name=hasattr(core, "seed")) and all(
        accepts(wrapper.reset, "seed") for wrapper in wrappers
    )


def seed_generator(env: Any, seed: int) -> None:
    """Seed ``env`` now, without a reset."""
    for layer in layers(env):
        if callable(getattr(layer, "seed", None)):
            layer.seed(seed)
            return
    if hasattr(layer, "np_random"):
        layer.np_random = seeding.np_random(seed)[0]


def speed_up_attributes(layer: Any) -> None:
    """Undo the slowdown that reading ``layer.__dict__`` causes.

    Before Python 3.13 it makes all of the object's attributes slower to read, which adds a tenth to a step
    of CartPole in ``benchmarks/step_path.py``. ``popitem`` turns the dict into a kind that is fast again.
    """
    attributes = getattr(layer, "__dict__", None)
    if sys.version_info < (3, 13) and type(attributes) is dict:
        attributes[_SPARE] = None
        name, value = attributes.popitem()
        if name != _SPARE:  # one of the env's threads has just added this attribute
            attributes.setdefault(name, value)
            del attributes[_SPARE]


def time_limit(env: Any) -> int | None:
    limits = [getattr(layer, "__dict__", {}).get("_max_episode_steps") for layer in layers(env)]
    return min((int(limit) for limit in limits if limit is not None), default=None)


def set_time_limit(env: Any, steps: int) -> None:
    limits = [layer for layer in layers(env) if "_max_episode_steps" in getattr(layer, "__dict__", ())]
    if not limits:
        raise AttributeError("The env has no TimeLimit wrapper whose limit could change. Wrap it in one.")
    for limit in limits:
        limit._max_episode_steps = whole_number("max_steps", steps, minimum=1)


def life_layers(env: Any) -> list[Any]:
    """The episodic-life wrappers in ``env``. Baselines' and all its descendants have ``was_real_done``."""
    return [layer for layer in layers(env) if "was_real_done" in getattr(layer, "__dict__", ())]


def render_env(env: Any, drawing: Sequence[Any] = ()) -> Any:
    """An RGB frame of ``env``, also if it was made without a render mode.

    ``drawing`` has the layers that need a render mode, if those are not just the innermost one.
    """
    core = drawing[0] if drawing else innermost(env)
    wants_a_window = getattr(core, "render_mode", None) == "human"
    with nullcontext() if wants_a_window else _no_search_for_a_display():
        return _frame(env, core, drawing or with_held_envs(core))


@contextmanager
def _no_search_for_a_display() -> Iterator[None]:
    """Without a display, pygame prints an error when it looks for one, though a frame needs none."""
    if sys.platform != "linux" or any(name in os.environ for name in _DISPLAY_VARIABLES):
        yield
        return
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    try:
        yield
    finally:
        os.environ.pop("SDL_VIDEODRIVER", None)


def _frame(env: Any, core: Any, drawing: Sequence[Any]) -> Any:
    if accepts(core.render, "mode", by_name=True):
        return env.render(mode="rgb_array")
    modes = getattr(core, "metadata", {}).get("render_modes", ())
    if getattr(core, "render_mode", None) is not None or "rgb_array" not in modes:
        return env.render()
    unset = [each for each in drawing if getattr(each, "render_mode", None) is None]
    for each in unset:
        each.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        for each in unset:
            each.render_mode = None


def with_held_envs(core: Any) -> list[Any]:
    """``core`` and the envs in its attributes, and in theirs. PointMaze, for one, has such an env draw it."""
    found = [core]
    for holder in found:
        for value in getattr(holder, "__dict__", {}).values():
            for each in value if type(value) in (list, tuple) else [value]:
                if isinstance(each, Env) and not any(innermost(each) is known for known in found):
                    found.append(innermost(each))
    return found
