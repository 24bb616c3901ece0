"""Gets the caller's task functions and registered env ids into a clean interpreter."""

import copy
import dataclasses
import functools
import inspect
import math
import mmap
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.pool.protocol import captured, handles, pickling
from deeprl_tasks.pool.protocol.captured import CapturesPickler
from deeprl_tasks.pool.protocol.libraries import Libraries, libraries_of
from deeprl_tasks.pool.protocol.module_settings import ModuleSettings
from deeprl_tasks.pool.protocol.output import OutputSettings
from deeprl_tasks.pool.protocol.pickling import ArrayStore, Packed
from deeprl_tasks.pool.protocol.program import Program
from deeprl_tasks.tasks.gym.envs import signature_of
from deeprl_tasks.tasks.gym.ids import find_spec, old_gym_ids

#: In a template and its forks: the pickles of the ids that are registered already.
_registered: set[bytes] = set()


@dataclasses.dataclass(frozen=True)
class TaskRecipe:
    """All that a worker needs to build any task of the pool."""

    #: Names and callables; or each of them packed, for a worker that does not share the caller's memory.
    task_fns: Sequence[Any]
    log_dir: LogDir
    kernels: bool
    check_finite: bool
    #: Called once in each worker. It is packed if the task functions are.
    initializer: Any = None
    global_state: bool = False
    close_timeout: float | None = None
    threads: bool = False
    #: The large arrays that the packed functions left out, unless the transport has them in a file.
    arrays: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    #: The descriptors that the packed functions need. Each worker has them under the same numbers.
    descriptors: Sequence[handles.Descriptor] = ()
    #: What may be imported before a worker starts.
    libraries: Libraries = dataclasses.field(default_factory=Libraries)
    #: None for the worker in the caller's own process.
    program: Program | None = None
    output: OutputSettings | None = None
    #: None for a worker that has the caller's modules.
    modules: ModuleSettings | None = None
    registrations: "Registrations | None" = None


class CannotShip(TypeError):
    """Something that a task needs cannot be had in a clean interpreter. A forked worker would have it."""


def for_fork(recipe: TaskRecipe, same_machine: bool = True) -> TaskRecipe:
    """``recipe`` with the program's present settings, for every worker that the pool will start."""
    program = Program.of_this_process(same_machine)
    return dataclasses.replace(recipe, program=program, output=OutputSettings.of_this_process())


def pack(recipe: TaskRecipe, same_machine: bool = True) -> TaskRecipe:
    """``for_fork``, with the user's code pickled."""
    store = ArrayStore(captured.LARGE_BYTES, mmap.ALLOCATIONGRANULARITY)
    imported: list[Any] = []

    def pack_function(name: str, function: Any) -> Packed:
        pickler = CapturesPickler(store, same_machine)
        pickler.imported = imported
        return _pack_function(name, function, pickler)

    distinct = {id(task_fn): task_fn for task_fn in recipe.task_fns}
    with handles.collecting(same_machine) as descriptors:
        packed = {key: pack_function("task_fn", task_fn) for key, task_fn in distinct.items()}
        initializer = recipe.initializer and pack_function("initializer", recipe.initializer)
        registrations = Registrations(same_machine)
    pickles = [each.pickled for each in packed.values()]
    modules = ModuleSettings(lambda value: CapturesPickler(store, same_machine).pack(value), same_machine)
    return dataclasses.replace(
        for_fork(recipe, same_machine),
        modules=modules,
        task_fns=[packed[id(task_fn)] for task_fn in recipe.task_fns],
        initializer=initializer,
        registrations=registrations,
        descriptors=list(descriptors.values()),
        # An initializer may set what a library reads as it is imported.
        libraries=Libraries() if initializer else libraries_of(imported, pickles),
        arrays=store.arrays,
    )


def _pack_function(name: str, function: Any, pickler: CapturesPickler) -> Packed:
    try:
        return pickler.pack(_from_script(function))
    except Exception as error:
        culprit = next((each for each, value in _captured(function) if not _picklable(value)), None)
        what = f"{name} captures {culprit!r}, which" if culprit else name
        raise CannotShip(f"{what} cannot be pickled ({error})") from error


class Registrations:
    """The env ids that the caller has registered, with Gymnasium and with old Gym."""

    def __init__(self, same_machine: bool) -> None:
        self._specs = {library: _pack_specs(library, same_machine) for library in ("gymnasium", "gym")}

    def apply(self) -> None:
        """In a worker: register them with each library that has been imported since the last call."""
        for library in self._specs.keys() & sys.modules.keys():
            # A module that registers its ids on import will find them here already.
            warnings.filterwarnings("ignore", message=".*Overriding environment")
            for env_id, pickled in self._specs.pop(library).items():
                with suppress(Exception):  # an id that this pool may never use must not stop it
                    if pickled not in _registered:
                        _registry_of(library)[env_id] = pickling.load(pickled)

    def import_library_of(self, env_id: str) -> None:
        """``make`` looks among old Gym's ids only if that has been imported."""
        if env_id in self._specs.get("gym", ()) and find_spec(env_id) is None:
            __import__("gym")


class _DeferredEntryPoint:
    """Unpickles an env's class when the env is made, so that a worker imports nothing for other ids."""

    def __init__(self, env_id: str, entry_point: Any, same_machine: bool) -> None:
        self._what = f"The env registered as {env_id}"
        self._packed = Packed(b"")
        with suppress(Exception):
            # With its arrays, because an env's spec may go on to a process that lacks their file.
            self._packed = CapturesPickler(ArrayStore(math.inf), same_machine).pack(entry_point)
        self._loaded: Any = None

    def __call__(self, **kwargs: Any) -> Any:
        entry_point = self._loaded or load_function(self._what, self._packed)
        if len(self._packed.pickled) > 16 * captured.LARGE_BYTES:
            self._loaded = entry_point  # a copy for each task would multiply its arrays
        return entry_point(**kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None}


def _from_script(value: Any) -> Any:
    """A worker never runs the user's script, so what a name points to in there travels by value."""
    module, _, name = value.partition(":") if isinstance(value, str) else ("", "", "")
    return getattr(sys.modules["__main__"], name, value) if module == "__main__" else value


def _registry_of(library: str) -> dict[str, Any]:
    return old_gym_ids() if library == "gym" else gymnasium.registry


def _pack_specs(library: str, same_machine: bool) -> dict[str, bytes]:
    packed = {}
    placeholders = [
        *filter(inspect.isfunction, getattr(sys.modules.get(f"{library}.envs"), "__dict__", {}).values())
    ]
    for env_id, spec in _registry_of(library).items():
        entry_point = _from_script(getattr(spec, "entry_point", None))
        if callable(entry_point):
            if entry_point in placeholders:
                continue  # the library's own placeholder for a retired id
            entry_point = _DeferredEntryPoint(env_id, entry_point, same_machine)
        shipped = copy.copy(spec)
        shipped.entry_point = entry_point
        if not _picklable(shipped):
            shipped.entry_point, shipped.kwargs = _DeferredEntryPoint(env_id, spec, same_machine), {}
        with suppress(Exception):
            packed[env_id] = pickling.dump_code(shipped)
    return packed


def note_registered_ids() -> None:
    """In a template. Its forks then load only the ids that the caller has added or changed."""
    _registered.update(_pack_specs("gymnasium", same_machine=True).values())


def load_function(what: str, packed: Packed, array_file: int = -1) -> Any:
    if not packed.pickled:
        raise CannotShip(f"{what} cannot be pickled")
    try:
        return captured.unpack(packed, array_file)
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
        yield from ((name, each.default) for name, each in signature_of(function).parameters.items())
    else:
        yield from getattr(function, "__dict__", {}).items()


def _picklable(value: Any) -> bool:
    try:
        pickling.dump_code(value)
    except Exception:
        return False
    return True
