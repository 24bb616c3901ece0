"""What counts as a policy, and how one that works in torch is run on numpy arrays."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from deeprl_tasks.common.tensors import to_numpy
from deeprl_tasks.pool.protocol.rollout.actors import Actor, Seen
from deeprl_tasks.pool.protocol.rollout.memory import map_memory

Policy: TypeAlias = Callable[[Any], Any] | Actor


class PolicyOutput(NamedTuple):
    """What a policy returns if it has more than actions: ``extras`` are arrays with a row per task."""

    actions: Any
    extras: Mapping[str, Any]


def check_policy(policy: Any) -> None:
    if isinstance(policy, type) and issubclass(policy, Actor):
        raise TypeError(f"policy is the class {policy.__name__}. Pass an instance of it.")
    if isinstance(policy, Actor):
        if getattr(policy.act, "__func__", None) is Actor.act:
            raise TypeError(f"The actor {type(policy).__name__} must define act(self, seen, memory).")
    elif not callable(policy):
        hint = " Derive its class from deeprl_tasks.Actor." if hasattr(policy, "act") else ""
        raise TypeError(
            f"policy must be a function from states to actions or an Actor, but is {policy!r}.{hint}"
        )


def on_arrays(policy: Any) -> Any:
    """``policy``, a function or an actor, as one that takes and gives numpy arrays."""
    if (torch := sys.modules.get("torch")) is None:
        return policy
    as_tensor = _converter(torch, policy)
    if isinstance(policy, Actor):
        return _ActorOnArrays(policy, as_tensor)

    def without_gradients(states: Any) -> Any:
        with torch.no_grad():
            return _each(to_numpy, policy(_each(as_tensor, states) if as_tensor else states))

    return without_gradients


def asker(policy: Any) -> Callable[..., Any]:
    """What to call for a step's actions, with numpy arrays: a function of states, or an actor's ``act``."""
    converted = on_arrays(policy)
    return converted.act if isinstance(converted, Actor) else converted


class _ActorOnArrays(Actor):
    """Runs an actor without gradients. ``as_tensor`` converts what it gets, if it is a torch module."""

    def __init__(self, actor: Actor, as_tensor: Callable[[Any], Any] | None) -> None:
        self._actor, self._as_tensor = actor, as_tensor

    def start(self, observation_space: Any, action_space: Any) -> Any:
        with sys.modules["torch"].no_grad():
            return map_memory(to_numpy, self._actor.start(observation_space, action_space))

    def act(self, seen: Seen, memory: Any) -> Any:
        if as_tensor := self._as_tensor:
            seen, memory = Seen(*_each(as_tensor, tuple(seen))), map_memory(as_tensor, memory)
        with sys.modules["torch"].no_grad():
            result = self._actor.act(seen, memory)
        if type(result) is not tuple or len(result) != 2:
            return result  # for the driver to refuse
        return _each(to_numpy, result[0]), map_memory(to_numpy, result[1])


def _converter(torch: Any, policy: Any) -> Callable[[Any], Any] | None:
    """What turns an array into a tensor for ``policy``, or None if that takes arrays."""
    if not isinstance(policy, torch.nn.Module | torch.jit.ScriptFunction):
        return None
    parameter = next(policy.parameters(), None) if isinstance(policy, torch.nn.Module) else None
    dtype, device = (None, None) if parameter is None else (parameter.dtype, parameter.device)

    def as_tensor(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        return torch.as_tensor(array, dtype=dtype if array.dtype.kind == "f" else None, device=device)

    return as_tensor


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, PolicyOutput):
        return PolicyOutput(_each(convert, value.actions), _each(convert, value.extras))
    if isinstance(value, Mapping):
        return {key: _each(convert, part) for key, part in value.items()}
    return tuple(_each(convert, part) for part in value) if type(value) is tuple else convert(value)
