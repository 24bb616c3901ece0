"""Reads and writes the state of a task and of each layer of its env, as plain data.

Pickling an env is no way to do that: MuJoCo's come back subtly different, and Box2D's unusable.
"""

import copy
import random
import sys
from collections import deque
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.state.identity import playing_layers

# The attributes that hold all the state of Gymnasium's classes. Those of the first table start anew at
# each reset, and those of the second carry over from one episode to the next.
_WITHIN_EPISODES = {
    "AcrobotEnv": ("state",),
    "CartPoleEnv": ("state", "steps_beyond_terminated"),
    "Continuous_MountainCarEnv": ("state",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "MountainCarEnv": ("state",),
    "OrderEnforcing": ("_has_reset",),
    "PendulumEnv": ("state", "last_u"),
    "TimeLimit": ("_elapsed_steps",),
}
_RUNNING_STATS = ("mean", "var", "count")
_ACROSS_EPISODES = {
    "MaxAndSkipObservation": ("_obs_buffer",),
    "NormalizeObservation": ("_update_running_mean", *(f"obs_rms.{name}" for name in _RUNNING_STATS)),
    "NormalizeReward": (
        "_update_running_mean",
        "discounted_reward",
        *(f"return_rms.{name}" for name in _RUNNING_STATS),
    ),
    "RecordEpisodeStatistics": (
        "episode_count",
        "episode_returns",
        "episode_lengths",
        "time_queue",
        "return_queue",
        "length_queue",
    ),
}
_NO_NEXT_SEED = [(0, {"_next_seed": None})]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_WRAPPER_FIELDS = ("env", "_metadata", "_cached_spec", "_saved_kwargs", "_action_space", "_observation_space")


class TaskState:
    """The parts of one task that hold state.

    If the task is ``native``, ``get`` covers all of it. Otherwise ``get_carried`` covers what an
    episode starts from, and the rest comes from playing the episode again. It is ``surely_native``
    unless that rests on a wrapper which has shown no state so far.
    """

    def __init__(self, task: BaseTask) -> None:
        self._parts: list[Any] = [task, *playing_layers(task)]
        self._own, unknown = _survey(self._parts)
        self.surely_native = not unknown
        # A wrapper without state may still change the env below it, which only the env's own state shows.
        core_is_known = _known_name(self._parts[-1]) in _WITHIN_EPISODES
        self.native = not unknown or (not core_is_known and all(map(_looks_stateless, unknown)))
        self._carriers = [
            (position, paths) for position, part in enumerate(self._parts) if (paths := _carried_fields(part))
        ]
        self._has_console = type(self._parts[-1]).__module__.startswith("ale_py.")
        self._only_generators = len(self._carriers) == 1 and not (self._own or self._has_console)
        if unknown and isinstance(self._parts[-1], Env):
            _ = self._parts[-1].np_random  # made on first use, which may be in mid-episode
        self._generators = [
            (position, name)
            for position, part in enumerate(self._parts)
            for name, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
        ]

    def get(self) -> dict[str, Any]:
        fields = [(position, _fields(part)) for position, part in enumerate(self._parts)]
        return self._read(fields, strict=True)

    def get_carried(self) -> dict[str, Any]:
        # Before its first reset an env may have no state to give, and then needs none.
        return self._read(self._carriers, strict=False)

    def get_origin(self) -> dict[str, Any]:
        """``get_carried``, before a reset. ALE keeps the generator for its sticky actions to itself."""
        if self._only_generators and self._parts[0]._next_seed is None:  # the usual case, at each reset
            return {"own": [], "fields": _NO_NEXT_SEED, "generators": self.generators()}
        origin = self.get_carried()
        if self._has_console:
            origin["console"] = self._parts[-1].ale.cloneState(include_rng=True).serialize()
        return origin

    def generators(self) -> list[tuple[int, str, Any]]:
        return [
            (position, name, generator_state(getattr(self._parts[position], name)))
            for position, name in self._generators
        ]

    def set(self, state: dict[str, Any]) -> None:
        """Write back what ``get``, ``get_carried`` or ``get_origin`` gave."""
        state = copy.deepcopy(state)
        if "console" in state:
            self._parts[-1].ale.restoreState(sys.modules["ale_py"].ALEState(state["console"]))
        for position, own in state["own"]:
            self._parts[position].set_state(own)
        for position, values in state["fields"]:
            for path in _fields(self._parts[position]):
                if path in values:
                    _write(self._parts[position], path, values[path])
        for position, name, generator in state["generators"]:
            part = self._parts[position]
            setattr(part, name, restored_generator(getattr(part, name, None), generator))

    def settings(self) -> dict[str, Any]:
        """The numbers that a known env runs on, such as its gravity. A native state does not hold them."""
        core = self._parts[-1]
        fields = _WITHIN_EPISODES.get(_known_name(core))
        return {
            name: value
            for name, value in (vars(core).items() if fields else ())
            if type(value) is float and name not in (fields or ())
        }

    def _read(self, fields: list[tuple[int, tuple[str, ...]]], strict: bool) -> dict[str, Any]:
        own = []
        for position in self._own:
            try:
                own.append((position, copy.deepcopy(self._parts[position].get_state())))
            except Exception:
                if strict:
                    raise
        values = [(position, _values(self._parts[position], paths)) for position, paths in fields]
        return {"own": own, "fields": values, "generators": self.generators()}


def _survey(parts: list[Any]) -> tuple[list[int], list[Any]]:
    """The positions of the parts to ask for their state, and the parts whose state nothing covers."""
    own: list[int] = []
    unknown = []
    covered = False  # by a built-in `get_state`, which knows nothing of what a user has added
    for position, part in enumerate(parts):
        built_in = _is_built_in(type(part))
        if isinstance(part, BaseTask) and _saves_itself(part):
            if not covered:
                own.append(position)
            if not _is_built_in(type(part).get_state):
                break
            covered = True
            if not built_in:
                unknown.append(part)
        elif covered and built_in:
            continue
        elif isinstance(part, BaseTask):
            if not built_in or position or len(parts) == 1:
                unknown.append(part)
        elif _saves_itself(part):
            own.append(position)
        elif not _is_known(part):
            unknown.append(part)
    return own, unknown


def _is_built_in(definition: Any) -> bool:
    return str(definition.__module__).startswith("deeprl_tasks.")


def _saves_itself(part: Any) -> bool:
    defaults = (BaseTask.get_state, BaseTask.set_state)
    return all(getattr(type(part), default.__name__, default) is not default for default in defaults)


def _known_name(part: Any) -> str:
    return type(part).__name__ if type(part).__module__.startswith("gymnasium.") else ""


def _is_known(layer: Any) -> bool:
    """Whether ``_fields`` holds all of the layer's state."""
    name, module = _known_name(layer), type(layer).__module__
    return (
        name in _WITHIN_EPISODES
        or name in _ACROSS_EPISODES
        or module.startswith("gymnasium.wrappers.transform_")
    )


def _looks_stateless(part: Any) -> bool:
    attributes = getattr(part, "__dict__", {})
    return "env" in attributes and all(
        name in _WRAPPER_FIELDS or isinstance(value, spaces.Space) for name, value in attributes.items()
    )


def _fields(part: Any) -> tuple[str, ...]:
    """The attributes that are known to hold state."""
    return _WITHIN_EPISODES.get(_known_name(part)) or _carried_fields(part)


def _carried_fields(part: Any) -> tuple[str, ...]:
    if isinstance(part, BaseTask):
        return ("_next_seed",)
    for kind in type(part).__mro__:
        if kind.__name__ in _ACROSS_EPISODES and kind.__module__.startswith("gymnasium."):
            return _ACROSS_EPISODES[kind.__name__]
    return ()


def _values(part: Any, paths: tuple[str, ...]) -> dict[str, Any]:
    values = {}
    for path in paths:
        holder, name = _resolve(part, path)
        if hasattr(holder, name):
            value = getattr(holder, name)
            values[path] = list(value) if isinstance(value, deque) else copy.copy(value)
    return values


def _write(part: Any, path: str, value: Any) -> None:
    holder, name = _resolve(part, path)
    current = getattr(holder, name, None)
    setattr(holder, name, deque(value, current.maxlen) if isinstance(current, deque) else value)


def _resolve(part: Any, path: str) -> tuple[Any, str]:
    inner, _, name = path.rpartition(".")
    return (getattr(part, inner) if inner else part), name


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.getstate()


def restored_generator(current: Any, state: Any) -> Any:
    """``current`` in this state, since others may hold it too; or a new generator if there is none yet."""
    if isinstance(state, dict):
        kinds = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
        kind = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]
        if not isinstance(getattr(current, "bit_generator", None), kind):
            current = np.random.Generator(kind())
        current.bit_generator.state = state
    elif isinstance(state[0], str):
        current = current if isinstance(current, np.random.RandomState) else np.random.RandomState()
        current.set_state(state)
    else:
        current = current if isinstance(current, random.Random) else random.Random()
        current.setstate(state)
    return current
