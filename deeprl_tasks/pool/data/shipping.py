"""Gets the caller's task functions and registered env ids into a clean interpreter."""

import copy
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.tasks.gym.ids import old_gym_ids


@dataclasses.dataclass(frozen=True)
class TaskRecipe:
    """All that a worker needs to build any task of the pool."""

    #: Names and callables; or each of them pickled, for a worker that does not share the caller's memory.
    task_fns: Sequence[Any]
    log_dir: LogDir
    kernels: bool
    check_finite: bool
    #: The env ids that the caller registered, with Gymnasium and with old Gym.
    registrations: Any = None


class CannotShip(TypeError):
    """Something that a task needs cannot be had in a clean interpreter. A forked worker would have it."""


def pack(recipe: TaskRecipe) -> TaskRecipe:
    """``recipe`` with the user's code pickled."""
    task_fns = []
    for task_fn in recipe.task_fns:
        try:
            task_fns.append(pickling.dump_code(_from_script(task_fn)))
        except Exception as error:
            culprit = next((name for name, value in _captured(task_fn) if not _picklable(value)), None)
            what = f"task_fn captures {culprit!r}, which" if culprit else "task_fn"
            raise CannotShip(f"{what} cannot be pickled ({error})") from error
    registrations = (_pack_specs(gymnasium.registry, "gymnasium"), _pack_specs(old_gym_ids(), "gym"))
    return dataclasses.replace(recipe, task_fns=task_fns, registrations=registrations)


class Unpacker:
    """A worker's view of a recipe, packed or not. It loads only the functions that it is asked for."""

    def __init__(self, recipe: TaskRecipe) -> None:
        self._task_fns = list(recipe.task_fns)
        registrations: list[dict[str, bytes]] = recipe.registrations or [{}, {}]
        specs, self._old_specs = registrations
        _register(specs, gymnasium.registry)

    def get(self, task: int) -> Any:
        position = task % len(self._task_fns)
        task_fn = self._task_fns[position]
        if isinstance(task_fn, bytes):
            task_fn = self._task_fns[position] = _load("task_fn", task_fn)
            if self._old_specs and self._needs_old_gym(task_fn):
                __import__("gym")
                _register(self._old_specs, old_gym_ids())
        return task_fn

    def _needs_old_gym(self, task_fn: Any) -> bool:
        names = getattr(getattr(task_fn, "__code__", None), "co_names", ())
        return (
            "gym" in sys.modules
            or "gym" in names
            or (isinstance(task_fn, str) and task_fn in self._old_specs)
        )


class _DeferredEntryPoint:
    """Unpickles an env's class when the env is made, so that a worker imports nothing for other ids."""

    def __init__(self, env_id: str, entry_point: Any) -> None:
        self._what = f"The env registered as {env_id}"
        self._pickled = pickling.dump_code(entry_point) if _picklable(entry_point) else b""

    def __call__(self, **kwargs: Any) -> Any:
        return _load(self._what, self._pickled)(**kwargs)


def _from_script(value: Any) -> Any:
    """A worker never runs the user's script, so what a name points to in there travels by value."""
    module, _, name = value.partition(":") if isinstance(value, str) else ("", "", "")
    return getattr(sys.modules["__main__"], name, value) if module == "__main__" else value


def _pack_specs(registry: dict[str, Any], library: str) -> dict[str, bytes]:
    packed = {}
    placeholders = [
        *filter(inspect.isfunction, getattr(sys.modules.get(f"{library}.envs"), "__dict__", {}).values())
    ]
    for env_id, spec in registry.items():
        entry_point = _from_script(getattr(spec, "entry_point", None))
        if callable(entry_point):
            if entry_point in placeholders:
                continue  # the library's own placeholder for a retired id
            entry_point = _DeferredEntryPoint(env_id, entry_point)
        shipped = copy.copy(spec)
        shipped.entry_point = entry_point
        if not _picklable(shipped):
            shipped.entry_point, shipped.kwargs = _DeferredEntryPoint(env_id, spec), {}
        with suppress(Exception):
            packed[env_id] = pickling.dump_code(shipped)
    return packed


def _register(specs: dict[str, bytes], registry: dict[str, Any]) -> None:
    if specs:
        # A module that registers its ids on import will find them here already.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
    for env_id, pickled in specs.items():
        with suppress(Exception):  # an id that this pool may never use must not stop it
            registry[env_id] = pickling.load(pickled)


def _load(what: str, pickled: bytes) -> Any:
    if not pickled:
        raise CannotShip(f"{what} cannot be pickled")
    try:
        return pickling.load(pickled)
    except (ImportError, AttributeError) as error:
        raise CannotShip(f"{what} cannot be loaded in a new interpreter ({error})") from error


def _captured(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        yield from ((f"argument {position}", value) for position, value in enumerate(function.args))
        yield from _captured(function.func)
    elif inspect.ismethod(function):
        yield from _captured(function.__self__)
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        yield from {**variables.nonlocals, **variables.globals}.items()
        yield from ((name, each.default) for name, each in inspect.signature(function).parameters.items())
    else:
        yield from getattr(function, "__dict__", {}).items()


def _picklable(value: Any) -> bool:
    try:
        pickling.dump_code(value)
    except Exception:
        return False
    return True
