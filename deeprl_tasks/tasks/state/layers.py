"""Reads and writes the state of a task and of each layer of its env, as plain data.

Pickling cannot do this: MuJoCo envs come back subtly different, and Box2D envs unusable. The task and its
layers are called parts, and are numbered from the task inwards. A saved state has three lists, by position:

- "own": what the parts with a ``get_state`` return, and a MuJoCo env's physics;
- "fields": the attributes that ``wrappers`` and ``simulators`` know to hold state;
- "generators": the random generators of each part.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper

from deeprl_tasks.common.layers import derives, library_of
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym.spaces import copy_of
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.state import generators, mujoco, simulators, wrappers
from deeprl_tasks.tasks.state.formats import is_declared
from deeprl_tasks.tasks.state.identity import playing_layers
from deeprl_tasks.tasks.state.options import same

# What snapshots call the seed that a task keeps for its next reset.
_PENDING_SEED = "_next_seed"
_NO_PENDING_SEED = [(0, {_PENDING_SEED: None})]
_FORGETFUL = ("deeprl_tasks", "ale_py", "pybullet_envs")
_MOST_NAMES = 4


class TaskState:
    """Saves and restores one task, with all layers of its env.

    If ``native`` is true, ``get`` holds the whole state. Otherwise the episode must be replayed from
    ``get_origin``. ``surely_native`` is false if a wrapper is only assumed to be stateless, because it has
    set no attribute yet; the episode must then be recorded in case it does.
    """

    def __init__(self, task: BaseTask) -> None:
        parts: list[Any] = [task, *playing_layers(task)]
        self._parts, self._core = parts, parts[-1]
        simulator = simulators.simulator_of(self._core)
        self._own, self._unknown = _survey(parts)
        self.surely_native = not self._unknown
        #: Whether `set` calls any part's own `set_state`.
        self.calls_set_state = any(_saves_itself(parts[each]) for each in self._own)
        # A stateless wrapper may still change a simulator's constants, which are not part of its state.
        self.native = self.surely_native or (
            simulator is None and all(wrappers.looks_stateless(parts[each]) for each in self._unknown)
        )
        self._is_mujoco = simulator is not None and simulator.is_mujoco
        self._has_console = simulators.has_console(self._core)

        self._fields = [_fields(part) for part in parts]
        self._carried = [_carried_fields(part) for part in parts]
        if simulator is not None:
            self._fields[-1] = simulator.fields
        elif carried := simulators.carried_fields(self._core):
            self._fields[-1] = self._carried[-1] = carried
        self._only_generators = not (any(self._carried[1:]) or self._own or self._has_console)
        paths = [*map(generators.attributes_of, parts[:-1]), generators.paths_in(self._core)]
        self._generators = [(position, path) for position, each in enumerate(paths) for path in each]

    def unknown_parts(self) -> list[Any]:
        """Those that may have more state than ``get`` holds."""
        return [self._parts[position] for position in self._unknown]

    def may_remember(self) -> bool:
        """Whether an episode may depend on attributes that earlier ones have left. In these, none does."""
        return not all(
            derives(kind, "gymnasium.Env", "gymnasium.envs.") or library_of(kind) in _FORGETFUL
            for kind in map(type, self.unknown_parts())
        )

    def get(self) -> dict[str, Any]:
        """All state that can be read."""
        state = self._read(self._fields, strict=True)
        if self._is_mujoco:
            state["own"].append((len(self._parts) - 1, mujoco.get_state(self._core)))
        return state

    def get_carried(self) -> dict[str, Any]:
        """The known state that outlives an episode."""
        return self._read(self._carried, strict=False)

    def has_stand_in(self) -> bool:
        """Whether a wrapper's ``get_state`` reads the env below it, whose state is otherwise unknown."""
        saving = [self._parts[each] for each in self._own if isinstance(self._parts[each], Wrapper)]
        return len(self._parts) - 1 in self._unknown and any(map(_reads_its_env, saving))

    def get_origin(self) -> dict[str, Any]:
        """What a replay of the next episode starts from. Call it just before the reset."""
        if self._only_generators and self._parts[0]._next_seed is None:  # the usual case, at each reset
            return {"own": [], "fields": _NO_PENDING_SEED, "generators": self.generators()}
        origin = self._read(self._carried, strict=False)
        if self._has_console:
            origin["console"] = simulators.console_state(self._core)
        return origin

    def generators(self) -> list[tuple[int, str, Any]]:
        """The position, the path and the state of each generator. One that is gone by now is left out."""
        return [
            (position, path, generators.state_of(each)) for position, path, each in self._find_generators()
        ]

    def set(self, state: dict[str, Any]) -> None:
        """Write back what ``get``, ``get_carried`` or ``get_origin`` gave, here or on a task of this kind.

        The task may be in the middle of any episode. It shares no memory with ``state`` afterwards.
        """
        if "console" in state:
            simulators.restore_console(self._core, state["console"])
        for position, own in state["own"]:
            if self._is_mujoco and self._parts[position] is self._core:
                mujoco.set_state(self._core, own)
            else:
                simulators.saver_of(self._parts[position]).set_state(copy.deepcopy(own))
        for position, values in state["fields"]:
            for path in self._fields[position]:
                if path in values:
                    _write(self._parts[position], path, values[path])
        for position, path, saved in state["generators"]:
            part = self._parts[position]
            # A file must not choose where to write, so a dotted path has to be one that was found here.
            holder, name = _resolve(part, path) if (position, path) in self._generators else (part, path)
            current = getattr(holder, name, None)
            if (generator := generators.restored(current, saved)) is not current:
                setattr(holder, name, generator)

    def reseed(self, seed: int) -> None:
        """Give the task other random numbers from here on, without starting an episode."""
        streams = np.random.SeedSequence(seed)
        for *_, generator in self._find_generators():
            generators.reseed(generator, streams.spawn(1)[0])
        # A `get_state` may cover generators that cannot be seen from here.
        hooks = [part.reseed for part in self._parts if hasattr(type(part), "reseed")]
        for hook in hooks or ([self._parts[0].seed] if self._own else []):
            hook(seed)

    def settings(self) -> dict[str, Any]:
        """The env's constants, such as its gravity, to compare on loading. ``get`` does not hold them."""
        return simulators.settings(self._core)

    def replay_problem(
        self, carried: dict[str, Any], symptom: str | None = None, paths: Sequence[Any] = ()
    ) -> str | None:
        """After a replay: how it failed, in which layer, and the remedy. None if it came back exactly.

        ``carried`` is the saved task's ``get_carried``. ``symptom`` is what the caller found different,
        such as "state", and ``paths`` lead to the attributes that are. Call this before ``set(carried)``.
        """
        differing: dict[int, list[str]] = {}
        # Only the saved generators count, since an earlier release may have found fewer.
        found = {(position, path): state for position, path, state in self.generators()}
        for position, path, state in carried["generators"]:
            if not same(state, found.get((position, path))):
                differing.setdefault(position, []).append(path)
        if not (symptom or differing):
            return None
        for position, name, *_ in paths:
            if position in self._unknown and name not in differing.setdefault(position, []):
                differing[position].append(name)
        return f"replaying its episode gave another {symptom or 'random generator'}. {self._cause(differing)}"

    def _cause(self, differing: dict[int, list[str]]) -> str:
        """The likely one, and its remedy. ``differing`` has the attributes that came back different."""
        names = [type(part).__name__ for part in self._parts]
        if (engine := simulators.reused_world(self._core)) and GymTask in map(type, self._parts):
            name = getattr(self._core.spec, "id", names[-1])
            return (
                f"{names[-1]} keeps one {engine} world, in which earlier episodes leave traces. Build "
                f"the task with deeprl_tasks.make({name!r}), which clears them, and put any wrappers on "
                "its `env`"
            )
        # Innermost first, since a difference there spreads to the layers around it.
        layers = "; ".join(
            f"{names[position]} differs in {', '.join(differing[position][:_MOST_NAMES])}"
            for position in sorted(differing, reverse=True)
        )
        suspects = " or ".join(names[position] for position in reversed(self._unknown))
        subject = f"{layers}. An episode there" if layers else suspects or "It"
        remedy = "Define get_state and set_state"
        return f"{subject} depends on more than generators, actions and plain data. {remedy}"

    def _find_generators(self) -> Iterator[tuple[int, str, Any]]:
        for position, path in self._generators:
            if isinstance(found := getattr(*_resolve(self._parts[position], path), None), generators.KINDS):
                yield position, path, found

    def _read(self, fields: list[tuple[str, ...]], strict: bool) -> dict[str, Any]:
        """Unless ``strict``, a ``get_state`` may fail, as many do before the first reset."""
        own = []
        for position in self._own:
            try:
                own.append((position, copy.deepcopy(simulators.saver_of(self._parts[position]).get_state())))
            except Exception:
                if strict:
                    raise
        values = [(each, _values(self._parts[each], paths)) for each, paths in enumerate(fields) if paths]
        return {"own": own, "fields": values, "generators": self.generators()}


def _survey(parts: list[Any]) -> tuple[list[int], list[int]]:
    """The positions of the parts to ask for their state, and of those whose state nothing covers."""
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
                unknown.append(position)
        elif covered and (declared or (part is parts[-1] and not is_task)):
            continue
        elif is_task:
            # Only a family's outermost task is known to keep all of its state in its env.
            if not declared or position > 0 or len(parts) == 1:
                unknown.append(position)
        elif has_own_state(part):
            own.append(position)
        elif not (wrappers.is_known(part) or simulators.simulator_of(part)):
            unknown.append(position)
    return own, unknown


def parts_of(task: Any) -> list[Any]:
    """The task and its layers, and then those of the tasks that it consists of."""
    inner = (part for each in task._inner_tasks() for part in parts_of(each))
    return list({id(part): part for part in (task, *playing_layers(task), *inner)}.values())


def has_own_state(part: Any) -> bool:
    return _saves_itself(simulators.saver_of(part))


def _reads_its_env(wrapper: Any) -> bool:
    env, wrapper.env = wrapper.env, None
    try:
        simulators.saver_of(wrapper).get_state()
    except Exception:
        return True
    finally:
        wrapper.env = env
    return False


def _saves_itself(part: Any) -> bool:
    get_state, set_state = getattr(type(part), "get_state", None), getattr(type(part), "set_state", None)
    return get_state not in (None, BaseTask.get_state) and set_state not in (None, BaseTask.set_state)


def _has_family_state(task: BaseTask) -> bool:
    """Whether the task's ``get_state`` is that of a declared class, and not a user's override."""
    method = type(task).get_state
    return any(
        is_declared(kind) and getattr(kind, "get_state", None) is method for kind in type(task).__mro__
    )


def _fields(part: Any) -> tuple[str, ...]:
    return part._saved_fields if isinstance(part, BaseTask) else wrappers.fields(part)


def _carried_fields(part: Any) -> tuple[str, ...]:
    return (_PENDING_SEED,) if isinstance(part, BaseTask) else wrappers.carried_fields(part)


def _values(part: Any, paths: tuple[str, ...]) -> dict[str, Any]:
    if isinstance(part, BaseTask):
        return {name: copy.copy(getattr(part, name)) for name in paths}
    values = {}
    for path in paths:
        holder, name = _resolve(part, path)
        if hasattr(holder, name):
            value = getattr(holder, name)
            values[path] = list(map(copy_of, value)) if isinstance(value, deque) else copy_of(value)
    return values


def _write(part: Any, path: str, value: Any) -> None:
    if isinstance(part, BaseTask):
        setattr(part, path, copy.copy(value))
        return
    holder, name = _resolve(part, path)
    current = getattr(holder, name, None)
    if isinstance(current, deque):
        setattr(holder, name, deque(map(copy_of, value), current.maxlen))
    else:
        setattr(holder, name, copy_of(value))


def _resolve(part: Any, path: str) -> tuple[Any, str]:
    """The object that holds the last name of a dotted path, and that name."""
    *steps, name = path.split(".")
    for step in steps:
        part = getattr(part, step, None)
    return part, name
