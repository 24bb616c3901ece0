"""Reads and writes the state of a task and of each layer of its env, as plain data.

Pickling cannot do this: MuJoCo envs come back subtly different, and Box2D envs unusable. The task and its
layers are called parts, and are numbered from the task inwards. A saved state has three lists, by position:

- "own": what the parts with a ``get_state`` return;
- "fields": the attributes that ``wrappers`` and ``simulators`` know to hold state;
- "generators": every random generator that is an attribute of a part.
"""

import copy
import random
from collections import deque
from typing import Any

import numpy as np
from gymnasium import Env

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.state import simulators, wrappers
from deeprl_tasks.tasks.state.formats import is_declared
from deeprl_tasks.tasks.state.identity import playing_layers

# What snapshots call the seed that a task keeps for its next reset.
_PENDING_SEED = "_next_seed"
_NO_PENDING_SEED = [(0, {_PENDING_SEED: None})]
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class TaskState:
    """Saves and restores one task, with all layers of its env.

    If ``native`` is true, ``get`` holds the whole state. Otherwise the episode must be replayed from
    ``get_origin``. ``surely_native`` is false if a wrapper is only assumed to be stateless, because it has
    set no attribute yet; the episode must then be recorded in case it does.
    """

    def __init__(self, task: BaseTask) -> None:
        self._parts: list[Any] = [task, *playing_layers(task)]
        core = self._parts[-1]
        self._own, unknown = _survey(self._parts)
        self.surely_native = not unknown
        # A stateless wrapper may still change the env's constants, which `simulators.fields` leaves out.
        self.native = not unknown or (
            not simulators.fields(core) and all(map(wrappers.looks_stateless, unknown))
        )
        self._carriers = [
            (position, paths) for position, part in enumerate(self._parts) if (paths := _carried_fields(part))
        ]
        self._has_console = simulators.has_console(core)
        self._only_generators = len(self._carriers) == 1 and not (self._own or self._has_console)
        if unknown and isinstance(core, Env):
            _ = core.np_random  # Gymnasium creates it on first use, which could be in mid-episode
        self._generators = [
            (position, name)
            for position, part in enumerate(self._parts)
            for name, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
        ]

    def get(self) -> dict[str, Any]:
        """All state that can be read."""
        fields = [(position, _fields(part)) for position, part in enumerate(self._parts)]
        return self._read(fields, strict=True)

    def get_carried(self) -> dict[str, Any]:
        """The state that outlives an episode. Before its first reset, an env may have none to give."""
        return self._read(self._carriers, strict=False)

    def get_origin(self) -> dict[str, Any]:
        """What a replay of the next episode starts from. Call it just before the reset."""
        if self._only_generators and self._parts[0]._next_seed is None:  # the usual case, at each reset
            return {"own": [], "fields": _NO_PENDING_SEED, "generators": self.generators()}
        origin = self.get_carried()
        if self._has_console:
            origin["console"] = simulators.console_state(self._parts[-1])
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
            simulators.restore_console(self._parts[-1], state["console"])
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
        """The env's constants, such as its gravity, to compare on loading. ``get`` does not hold them."""
        return simulators.settings(self._parts[-1])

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
    covered = False  # by a family's `get_state`, which knows nothing of what a user has added
    for position, part in enumerate(parts):
        declared, is_task = is_declared(type(part)), isinstance(part, BaseTask)
        if is_task and _saves_itself(part):
            if not covered:
                own.append(position)
            if not _has_family_state(part):
                break  # a user's `get_state` answers for everything below it
            covered = True
            if not declared:
                unknown.append(part)
        elif covered and (declared or (part is parts[-1] and not is_task)):
            continue
        elif is_task:
            # Only a family's outermost task is known to keep all of its state in its env.
            if not declared or position > 0 or len(parts) == 1:
                unknown.append(part)
        elif _saves_itself(part):
            own.append(position)
        elif not (wrappers.is_known(part) or simulators.fields(part)):
            unknown.append(part)
    return own, unknown


def _saves_itself(part: Any) -> bool:
    defaults = (BaseTask.get_state, BaseTask.set_state)
    return all(getattr(type(part), default.__name__, default) is not default for default in defaults)


def _has_family_state(task: BaseTask) -> bool:
    """Whether the task's ``get_state`` is that of a declared class, and not a user's override."""
    method = type(task).get_state
    return any(
        is_declared(kind) and getattr(kind, "get_state", None) is method for kind in type(task).__mro__
    )


def _fields(part: Any) -> tuple[str, ...]:
    return (
        (_PENDING_SEED,) if isinstance(part, BaseTask) else wrappers.fields(part) or simulators.fields(part)
    )


def _carried_fields(part: Any) -> tuple[str, ...]:
    return (_PENDING_SEED,) if isinstance(part, BaseTask) else wrappers.carried_fields(part)


def _values(part: Any, paths: tuple[str, ...]) -> dict[str, Any]:
    if isinstance(part, BaseTask):
        return {_PENDING_SEED: part._next_seed}
    values = {}
    for path in paths:
        holder, name = _resolve(part, path)
        if hasattr(holder, name):
            value = getattr(holder, name)
            values[path] = list(value) if isinstance(value, deque) else copy.copy(value)
    return values


def _write(part: Any, path: str, value: Any) -> None:
    if isinstance(part, BaseTask):
        part._next_seed = value
        return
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
    """A generator in ``state``. ``current`` is reused if it is of that kind, since others may refer to it."""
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
