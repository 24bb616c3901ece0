"""What a policy keeps outside an actor's memory: random generators, and whatever its ``get_state`` gives.

A checkpoint has every generator that the policy or its module holds, under the route that leads to it. An
object holds its attributes, a container its items, and a function the values that are bound into it.
"""

import copy
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import click
import numpy as np

from deeprl_tasks.common.notices import notice
from deeprl_tasks.tasks.gym.envs import signature_of
from deeprl_tasks.tasks.state import generators
from deeprl_tasks.testing.reports import traced

#: The names and indices that lead from the policy, or from its module, to a value.
Route: TypeAlias = tuple[Any, ...]

_LEAVES = (ModuleType, str, bytes, int, float, np.ndarray, np.generic, random.SystemRandom)


class PolicyState:
    """Reads and writes the state of ``policy``, with the generators that it and its ``module`` hold."""

    def __init__(self, policy: Any, module: ModuleType | None = None) -> None:
        self._roots = {"policy": policy, "module": module and vars(module)}
        function = policy.func if isinstance(policy, partial) else policy
        owner = function.__self__ if isinstance(function, MethodType) else function
        has_methods = hasattr(owner, "set_state") and _takes_no_arguments(getattr(owner, "get_state", None))
        self._owner = owner if has_methods and not isinstance(owner, type) else None

    def get(self) -> dict[str, Any]:
        found = {route: _state_of(generator) for route, generator in _generators_in(self._roots)}
        return {"own": self._call("get_state"), "generators": found}

    def set(self, state: Mapping[str, Any]) -> None:
        self._call("set_state", state["own"])
        for (*route, last), saved in state["generators"].items():
            holder: Any = self._roots
            for key in route:
                holder = _members(holder).get(key)
            members: Any = _members(holder)
            generator = _restored(members.get(last), saved)
            if generator is members.get(last):
                continue
            # The policy has not made this generator yet, as one does that makes it in its first step.
            if isinstance(members, dict) and members is getattr(holder, "__dict__", holder):
                members[last] = generator
            else:
                notice(
                    f"The generator {'.'.join(map(str, [*route, last]))} is in the checkpoint, but the "
                    "policy has no place for it, so the run may differ from an unbroken one. Make it on "
                    "import or in the policy's constructor."
                )

    def _call(self, method: str, *arguments: Any) -> Any:
        """What goes in and out is copied, since the policy may change it as it plays on."""
        if self._owner is None:
            return None
        try:
            return copy.deepcopy(getattr(self._owner, method)(*copy.deepcopy(arguments)))
        except Exception as error:
            raise click.ClickException(f"The policy's {method} raised {traced(error)}") from error


def _takes_no_arguments(method: Any) -> bool:
    """A policy may have a ``get_state`` for another purpose, such as one that is given an observation."""
    try:
        signature_of(method).bind()
    except TypeError:
        return False
    except ValueError:  # a compiled method may have no signature
        pass
    return True


def _generators_in(roots: Mapping[str, Any]) -> Iterator[tuple[Route, Any]]:
    kinds = (*generators.KINDS, getattr(sys.modules.get("torch"), "Generator", ()))
    waiting: deque[tuple[Route, Any]] = deque([((), roots)])
    seen = set()
    while waiting:
        route, holder = waiting.popleft()
        for key, value in list(_members(holder).items()):
            if issubclass(type(value), _LEAVES) or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), kinds):
                yield (*route, key), value
            else:
                waiting.append(((*route, key), value))


def _members(value: Any) -> Any:
    """What ``value`` holds, as a mapping. For most dicts and objects, this is their own dict."""
    match value:
        case dict() if all(type(key) in (str, int) for key in value):
            return value
        case dict():  # a checkpoint cannot hold every kind of key
            return {repr(key): each for key, each in value.items()}
        case list() | tuple():
            return dict(enumerate(value))
        case partial():
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        case MethodType():
            return {"self": value.__self__}
        case FunctionType():
            members = {**vars(value), "defaults": value.__defaults__, "keywords": value.__kwdefaults__}
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # the variable has no value yet
                    members[name] = cell.cell_contents
            return members
    attributes = getattr(value, "__dict__", {})
    state = object.__getstate__(value)  # a pair, if the object has slots
    return {**attributes, **state[1]} if isinstance(state, tuple) else attributes


def _state_of(generator: Any) -> Any:
    if isinstance(generator, generators.KINDS):
        return generators.state_of(generator)
    return {"device": str(generator.device), "torch": generator.get_state().numpy()}


def _restored(current: Any, state: Any) -> Any:
    if not (isinstance(state, dict) and "torch" in state):
        return generators.restored(current, state)
    torch = import_module("torch")
    generator = current if isinstance(current, torch.Generator) else torch.Generator(state["device"])
    generator.set_state(torch.from_numpy(state["torch"]))
    return generator
