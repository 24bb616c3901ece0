"""One view of the data in modules' globals and classes. Workers get the caller's, and watch their own."""

import copyreg
import pickle
import random
import sys
import zlib
from collections.abc import Collection, Iterator
from enum import Enum
from itertools import takewhile
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from deeprl_tasks.common.own_generators import SHARED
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
}
TOO_LARGE = "too large"
_MOST_ARRAY_BYTES, _MOST_OTHER_BYTES = 64 * 2**20, 4 * 2**20
_CODE = (type, FunctionType, BuiltinFunctionType)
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


def holders(holder: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A module or a class and the classes that it defines, each with the names that lead to it."""
    yield path, holder
    for name, value in list(vars(holder).items()):
        is_class = issubclass(type(value), type) and not issubclass(value, Enum)
        if (
            is_class
            and value.__qualname__ == ".".join((*path, name))
            and module_name_of(value) == module_name_of(holder)
        ):
            yield from holders(value, (*path, name))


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


def digest(value: Any, with_draws: bool) -> Any:
    """Changes if ``value`` does. Unless ``with_draws``, it is not changed by drawing from a generator."""
    if type(value) in (bool, int, float, str, type(None)):
        return repr(value)
    try:
        return _Digest(with_draws).of(value)
    except Exception:
        return TOO_LARGE


class _Digest(pickle.Pickler):
    """Makes a checksum of a pickle that is never loaded. Code, and what cannot be pickled, go by name."""

    def __init__(self, with_draws: bool) -> None:
        self._with_draws, self._sum, self._size = with_draws, 0, 0
        super().__init__(self, pickle.HIGHEST_PROTOCOL, buffer_callback=self._add_array)

    def of(self, value: Any) -> int:
        self.dump(value)
        return self._sum

    def write(self, data: Any, weight: int = _MOST_ARRAY_BYTES // _MOST_OTHER_BYTES) -> None:
        self._size += memoryview(data).nbytes * weight
        if self._size > _MOST_ARRAY_BYTES:
            raise OverflowError
        self._sum = zlib.crc32(data, self._sum)

    def _add_array(self, buffer: pickle.PickleBuffer) -> None:
        self.write(buffer.raw(), 1)

    def reducer_override(self, value: Any) -> Any:
        kind, name = type(value), module_name_of(value)
        if value is str:
            return NotImplemented
        # The global generators belong to the task that runs, and the pool changes the class of one.
        if value is SHARED[0] or value is SHARED[1]:
            name = "random" if value is SHARED[0] else "np.random"
        elif kind is BuiltinFunctionType and isinstance(value.__self__, random.Random):
            name = f"random.{value.__name__}"
        elif issubclass(kind, _CODE):
            name += f"{value.__qualname__}{value.__code__.co_firstlineno if kind is FunctionType else ''}"
        elif kind is np.memmap:
            name += f"{value.filename}{value.shape}"
        elif issubclass(kind, _GENERATORS) and not self._with_draws:
            # Only a seed that someone has given counts. One from the system has 128 bits.
            seed = getattr(getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None)
            name += str(seed) if type(seed) is int and seed < 2**64 else ""
        else:
            try:
                reduce = copyreg.dispatch_table.get(kind)
                if not isinstance(parts := reduce(value) if reduce else value.__reduce_ex__(5), str):
                    return parts
            except Exception:
                name += kind.__name__
        return str, (name,)
