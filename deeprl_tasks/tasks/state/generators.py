"""Finds the random generators of a task's parts, and reads and writes their states and the global ones."""

import random
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from gymnasium import Env

from deeprl_tasks.common.own_generators import BIT_GENERATORS

KINDS = (np.random.Generator, np.random.RandomState, random.Random)


def attributes_of(part: Any) -> list[str]:
    """The names of the part's attributes that are generators."""
    return [name for name, value in getattr(part, "__dict__", {}).items() if isinstance(value, KINDS)]


def paths_in(env: Any, holders: tuple[Any, ...] = ()) -> list[str]:
    """Dotted paths to the generators of an innermost env. They include two kinds that no attribute holds.

    ``np_random`` may be a property that forwards to a simulator, as in dm_control. And an env may drive
    other envs without being their wrapper, as FrankaKitchen and PointMaze do.
    """
    try:
        # Read it first: Gymnasium creates it on first use, which could otherwise be in mid-episode.
        main = env.np_random
    except Exception:  # it has none, or none before its first reset
        main = None
    paths, holders = attributes_of(env), (*holders, env)
    if isinstance(main, KINDS) and not any(vars(env)[name] is main for name in paths):
        paths.append("np_random")
    for name, value in getattr(env, "__dict__", {}).items():
        if isinstance(value, Env) and all(value.unwrapped is not each for each in holders):
            paths += [f"{name}.unwrapped.{inner}" for inner in paths_in(value.unwrapped, holders)]
    return paths


def global_states(_task: object = None) -> dict[str, Any]:
    """Those of ``random``, ``np.random`` and torch, as checkpoints store them. A pool can ``apply`` this."""
    states: dict[str, Any] = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if of_torch := torch_globals():
        states["torch"] = [generator.get_state().numpy() for generator in of_torch]
    return states


def set_global_states(states: Mapping[str, Any], _task: object = None) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = import_module("torch")
        if states["torch"][1:] and torch.cuda.is_available():
            torch.cuda.init()  # or the seed that is still pending would overwrite the states
        for generator, state in zip(torch_globals(), states["torch"], strict=False):
            generator.set_state(torch.from_numpy(state))


def torch_globals() -> list[Any]:
    """If torch is loaded, its global generator, and those of the GPUs once they are in use."""
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    # Only a RandomState on its default algorithm has the tuple form. Any other gets a list around it.
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return [state]
    return "MT19937", state["state"]["key"], state["state"]["pos"], state["has_gauss"], state["gauss"]


def restored(current: Any, state: Any) -> Any:
    """A generator in ``state``. ``current`` is reused if it is of that kind, since others may refer to it."""
    if isinstance(state, dict):
        name = state["bit_generator"]
        if type(getattr(current, "bit_generator", None)).__name__ != name:
            current = np.random.Generator(BIT_GENERATORS[name]())
        current.bit_generator.state = state
    elif isinstance(state[0], int):
        current = current if isinstance(current, random.Random) else random.Random()
        current.setstate(state)
    else:
        name, state = (state[0]["bit_generator"], state[0]) if len(state) == 1 else (state[0], state)
        if not isinstance(current, np.random.RandomState):
            current = np.random.RandomState(BIT_GENERATORS[name]())
        current.set_state(state)
    return current


def reseed(generator: Any, stream: np.random.SeedSequence) -> None:
    """Start ``generator`` on ``stream``, in place, since others may refer to it."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(stream).state
    else:
        generator.seed(int(stream.generate_state(1)[0]))
