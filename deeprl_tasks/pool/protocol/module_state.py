"""One view of the data in modules, classes and functions. Workers get the caller's, and watch their own."""

import copyreg
import gc
import pickle
import random
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from deeprl_tasks.common.switches import SHARED
from deeprl_tasks.pool.protocol.libraries import is_installed
from deeprl_tasks.tasks.gym.ids import old_gym_ids

#: The packages that keep an env's world neither in their modules nor in the globals of their native code.
KNOWN = sys.stdlib_module_names | {
    *("deeprl_tasks", "gymnasium", "gym", "pettingzoo", "shimmy", "stable_baselines3", "torchrl", "ray"),
    *("ale_py", "beogym", "Box2D", "dm_control", "gymnasium_robotics", "metaworld", "minigrid", "mujoco"),
    *("pybullet_envs_gymnasium", "pybullet_utils", "pygame", "pymunk", "pyspiel", "shapely"),
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "h5py", "numba", "sklearn", "skimage", "tree"),
    *("torch", "torchvision", "jax", "jaxlib", "tensorflow", "onnxruntime", "cv2", "PIL", "matplotlib", "av"),
    *("google", "grpc", "zmq", "msgpack", "orjson", "yaml", "lxml", "pydantic", "psutil"),
    *("absl", "anthropic", "httpx", "imageio", "loguru", "networkx", "nltk", "openai", "requests", "rich"),
    *("sympy", "tqdm", "transformers", "typing_extensions", "urllib3", "wandb"),
    *("attr", "attrs", "cloudpickle", "dateutil", "einops", "jinja2", "joblib", "jsonschema", "mpmath"),
    *("omegaconf", "packaging", "pint", "plotly", "pytz", "regex", "seaborn", "tensordict", "tyro", "xarray"),
}
_MOST_ARRAY_BYTES, _MOST_OTHER_BYTES = 64 * 2**20, 4 * 2**20
#: How many bytes of a larger array count.
_SAMPLES = 4096
_CODE = (type, FunctionType, BuiltinFunctionType)
#: The native objects of these modules are read by games, and hold no world.
_ASSETS = {"pygame.font", "pygame._freetype", "pygame.mixer", "pygame.time"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def package_of(name: str) -> str:
    return name.partition(".")[0]


def module_name_of(value: Any) -> str:
    """Of the module that defines ``value``, or else its class."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    return str(getattr(value if issubclass(type(value), _CODE) else type(value), "__module__", "builtins"))


def file_of(name: str) -> str:
    """The file of a module that has been imported, else nothing. A lazy module would load if it was asked."""
    module = sys.modules.get(name)
    return (type(module) is ModuleType and vars(module).get("__file__")) or ""


def is_own(name: str) -> bool:
    """Whether this module is the user's: it has been imported, and not from where packages are installed."""
    return package_of(name) not in KNOWN and bool(file_of(name)) and not is_installed(sys.modules[name])


def modules_with(packages: Collection[str], after: str = "") -> list[str]:
    """The modules of ``packages``, and the user's that were imported ``after`` this one."""
    # A fork gets a copy of each page with an object that it merely reads.
    names = list(sys.modules if packages else takewhile(after.__ne__, reversed(sys.modules)))
    return [name for name in names if is_own(name) or (package_of(name) in packages and file_of(name))]


def function_in(value: Any) -> FunctionType | None:
    """``value`` if it is a function, or the one behind it if it is a property or a static or class method."""
    if type(value) in (property, staticmethod, classmethod):
        value = value.fget if type(value) is property else value.__func__
    return value if type(value) is FunctionType else None


def variables_of(holder: Any) -> dict[str, Any]:
    """The attributes of ``holder``. A function also has its closure and its default arguments."""
    if type(holder) is not FunctionType:
        return dict(vars(holder))
    if package_of(str(holder.__globals__.get("__name__"))) in KNOWN:  # a decorator's, with caches of its own
        return {"wrapped": holder.__wrapped__} if hasattr(holder, "__wrapped__") else {}
    variables = vars(holder) | _defaults_of(holder) | (holder.__kwdefaults__ or {})
    for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            variables[name] = cell.cell_contents
    return variables


def assign(holder: Any, name: str, value: Any) -> None:
    """Set one of the ``variables_of`` ``holder``."""
    function = function_in(holder)
    if function and function.__closure__ and name in function.__code__.co_freevars:
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value
    elif function and name in (defaults := _defaults_of(function)):
        function.__defaults__ = tuple((defaults | {name: value}).values())
    elif function and function.__kwdefaults__ and name in function.__kwdefaults__:
        function.__kwdefaults__[name] = value
    else:
        setattr(holder, name, value)


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    code, defaults = function.__code__, function.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))


def holders(root: Any, with_functions: bool = False) -> dict[tuple[str, ...], Any]:
    """A module or a class and the classes that it defines, by the names that lead to each.

    ``with_functions``, there are also the functions in these that may hold something, and those in them.
    """
    found: list[tuple[tuple[str, ...], Any]] = [((), root)]
    seen, home = set[FunctionType](), module_name_of(root)
    for path, holder in found:
        for name, value in variables_of(holder).items():
            if issubclass(type(value), type):
                is_defined = value.__qualname__ == ".".join((*path, name)) and module_name_of(value) == home
                found += [((*path, name), value)] if is_defined and not issubclass(value, Enum) else []
            elif with_functions and (function := function_in(value)) and function not in seen:
                seen.add(function)
                holds = (
                    function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function)
                )
                found += [((*path, name), function)] if holds and is_own(module_name_of(function)) else []
    return dict(found)


def data_in(namespace: Any) -> Iterator[tuple[str, Any]]:
    """All but imports and definitions. A function under another name, or from the script, is data too."""
    registries = sys.modules, sys.path, gymnasium.registry, old_gym_ids()
    for name, value in list(namespace.items()):
        kind = type(value)
        if issubclass(kind, _CODE):
            is_data = value.__name__ != name or (kind is FunctionType and value.__module__ == "__main__")
        else:
            is_data = not (issubclass(kind, ModuleType) or hasattr(kind, "__get__"))
        if is_data and not name.startswith("__") and not any(value is each for each in registries):
            yield name, value


class Digest(NamedTuple):
    """Stands for a value, and changes if that does."""

    #: Text for a value without an identity, such as a number.
    checksum: int | str
    #: False if the value is so large that only a part of it counts.
    is_whole: bool = True
    #: The class of a native object in the value, whose state cannot be read.
    opaque: str = ""


def digest(value: Any, watching: bool) -> Digest:
    """Draws from a generator and what a function holds count only while ``watching``."""
    if type(value) in (bool, int, float, str, type(None)):
        return Digest(repr(value))
    return _DigestPickler(watching).digest(value)


class _DigestPickler(pickle.Pickler):
    """Makes a checksum of a pickle that is never loaded. Code, and what cannot be pickled, go by name."""

    def __init__(self, watching: bool) -> None:
        self._watching, self._sum, self._opaque = watching, 0, ""
        self._array_bytes = self._other_bytes = 0
        super().__init__(self, pickle.HIGHEST_PROTOCOL, buffer_callback=self._add_array)

    def digest(self, value: Any) -> Digest:
        try:
            self.dump(value)
        except Exception:
            return Digest(self._sum, False, self._opaque)
        return Digest(self._sum, self._array_bytes <= _MOST_ARRAY_BYTES, self._opaque)

    def write(self, data: Any) -> None:
        self._other_bytes += memoryview(data).nbytes
        if self._other_bytes > _MOST_OTHER_BYTES:
            raise OverflowError
        self._sum = zlib.crc32(data, self._sum)

    def _add_array(self, buffer: pickle.PickleBuffer) -> None:
        data = buffer.raw()
        self._array_bytes += len(data)
        is_sampled = self._array_bytes > _MOST_ARRAY_BYTES
        self._sum = zlib.crc32(bytes(data[:: len(data) // _SAMPLES | 1]) if is_sampled else data, self._sum)

    def reducer_override(self, value: Any) -> Any:
        kind, name, state = type(value), module_name_of(value), None
        if value is str:
            return NotImplemented
        # The global generators belong to the task that runs, and the pool changes the class of one.
        if value is SHARED[0] or value is SHARED[1]:
            name = "random" if value is SHARED[0] else "np.random"
        elif kind is BuiltinFunctionType and isinstance(value.__self__, random.Random):
            name = f"random.{value.__name__}"
        elif kind is FunctionType:
            name += f"{value.__qualname__}{value.__code__.co_firstlineno}"
            state = variables_of(value) if self._watching else None
        elif issubclass(kind, _CODE):
            name += value.__qualname__
        elif kind is np.memmap:
            name += f"{value.filename}{value.shape}"
        elif issubclass(kind, _GENERATORS) and not self._watching:
            # Only a seed that someone has given counts. One from the system has 128 bits.
            seed = getattr(getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None)
            name += str(seed) if type(seed) is int and seed < 2**64 else ""
        else:
            try:
                reduce = copyreg.dispatch_table.get(kind)
                if not isinstance(parts := reduce(value) if reduce else value.__reduce_ex__(5), str):
                    return _without_caches(kind, parts) if package_of(name) in KNOWN else parts
            except Exception:
                name, state = name + kind.__name__, self._inside(value) if self._watching else None
        return str, (name,), state

    def _inside(self, value: Any) -> Any:
        """What there is to see of an object that cannot be pickled."""
        kind, home = type(value), module_name_of(value)
        if kind is GeneratorType or home == "itertools":
            position = value.gi_frame and value.gi_frame.f_lasti if kind is GeneratorType else repr(value)
            return position, [each for each in gc.get_referents(value) if type(each) is not FrameType]
        if home == "pygame.surface":
            return zlib.crc32(value.get_buffer())
        is_pythons = kind is CodeType or (home != "builtins" and package_of(home) in sys.stdlib_module_names)
        if not (is_pythons or home in _ASSETS or gc.is_tracked(value)):
            self._opaque = kind.__name__
        return None


def _without_caches(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Merely reading a library's object, such as a graph of networkx, fills its cached properties."""
    if len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    cached = _cached_properties(kind)
    return *reduced[:2], {name: it for name, it in reduced[2].items() if name not in cached}, *reduced[3:]


@cache
def _cached_properties(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name, it in vars(base).items() if type(it) is cached_property}
