"""Reads and writes the state of a task and of each layer of its env, as plain data.

Pickling an env is no way to do that: MuJoCo's come back subtly different, and Box2D's unusable.
"""

import copy
import random
from collections import deque
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.tasks import envs
from deeprl_tasks.tasks.base import BaseTask

# The attributes that hold all the state of Gymnasium's classes. Those of the first table start anew at
# each reset, and those of the second carry over from one episode to the next.
_WITHIN_EPISODES = {
    "AcrobotEnv": ("state",),
    "CartPoleEnv": ("state", "steps_beyond_terminated"),
    "Continuous_MountainCarEnv": ("state",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "MountainCarEnv": ("state",),
    "OrderEnforcing": ("_has_reset",),
    "PassiveEnvChecker": (),
    "PendulumEnv": ("state", "last_u"),
    "TimeLimit": ("_elapsed_steps",),
    "Monitor": ("_finished",),
    "OldGymMonitor": ("_finished",),
}
_RUNNING_STATS = ("mean", "var", "count")
_ACROSS_EPISODES = {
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
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_WRAPPER_FIELDS = ("env", "_metadata", "_cached_spec", "_saved_kwargs", "_action_space", "_observation_space")


class TaskState:
    """The parts of one task that hold state.

    If the task is ``native``, ``get`` covers all of it. Otherwise ``get_carried`` covers what an
    episode starts from, and the rest comes from playing the episode again.
    """

    def __init__(self, task: BaseTask) -> None:
        self._parts = [task, *envs.layers(task.env)]
        layers = self._parts[1:]
        if type(task).get_state is not BaseTask.get_state:
            self.native = True
            self._own = [0]
        else:
            self._own = [position for position, layer in enumerate(layers, 1) if _saves_itself(layer)]
            self.native = (
                bool(layers)
                and type(task).__module__.startswith("deeprl_tasks.")
                and all(_saves_itself(layer) or _fields(layer) is not None for layer in layers)
            )
        self._carriers = [
            (position, _ACROSS_EPISODES[_known_name(part)])
            for position, part in enumerate(self._parts)
            if _known_name(part) in _ACROSS_EPISODES
        ]
        self._generators = [
            (position, name)
            for position, part in enumerate(self._parts)
            for name, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
        ]

    def get(self) -> dict[str, Any]:
        fields = [(position, _fields(part) or ()) for position, part in enumerate(self._parts) if position]
        return self._read(fields, strict=True)

    def get_carried(self) -> dict[str, Any]:
        # Before its first reset an env may have no state to give, and then needs none.
        return self._read(self._carriers, strict=False)

    def generators(self) -> list[tuple[int, str, Any]]:
        return [
            (position, name, generator_state(getattr(self._parts[position], name)))
            for position, name in self._generators
        ]

    def set(self, state: dict[str, Any]) -> None:
        """Write back what ``get`` or ``get_carried`` gave."""
        state = copy.deepcopy(state)
        for position, own in state["own"]:
            self._parts[position].set_state(own)
        for position, values in state["fields"]:
            for path in _fields(self._parts[position]) or ():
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


def _saves_itself(layer: Any) -> bool:
    return getattr(type(layer), "get_state", BaseTask.get_state) is not BaseTask.get_state and hasattr(
        type(layer), "set_state"
    )


def _known_name(part: Any) -> str:
    kind = type(part)
    return kind.__name__ if kind.__module__.startswith(("gymnasium.", "deeprl_tasks.monitor.")) else ""


def _fields(layer: Any) -> tuple[str, ...] | None:
    """The attributes that hold a layer's state; None if they are not known."""
    name = _known_name(layer)
    if name in _WITHIN_EPISODES or name in _ACROSS_EPISODES:
        return _WITHIN_EPISODES.get(name) or _ACROSS_EPISODES.get(name, ())
    attributes = getattr(layer, "__dict__", {})
    stateless = type(layer).__module__.startswith("gymnasium.wrappers.transform_") or all(
        name in _WRAPPER_FIELDS or isinstance(value, spaces.Space) for name, value in attributes.items()
    )
    return () if stateless and "env" in attributes else None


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
