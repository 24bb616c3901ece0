"""Gives each task its own copy of what its function captures, and keeps large arrays in memory only once.

A function is pickled once and loaded anew for each task. Its large arrays stay out of the pickle. They lie in
one file in memory, which each task maps copy-on-write, so only the pages that a task changes become its own.
"""

import mmap
import os
import pickle
import sys
import threading
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.libraries import IMPORTED
from deeprl_tasks.pool.protocol.pickling import ArrayPickler, ArrayStore, Packed

LARGE_BYTES = 1 << 16

# cloudpickle's table of the classes that came by value. It loads each of these only once in a process.
_LOADED_CLASSES: Any = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {})


class CapturesPickler(ArrayPickler):
    """Also leaves large tensors in the store. With ``same_machine``, a memmap travels as its file's name."""

    def __init__(self, store: ArrayStore, same_machine: bool) -> None:
        super().__init__(store)
        self._same_machine = same_machine
        #: The modules, classes and functions that loading the pickle will import.
        self.imported: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            if self._same_machine and (place := _place_in_file(value)):
                return _open_memmap, place
        elif (torch := sys.modules.get("torch")) and type(value) is getattr(torch, "Tensor", None):
            with suppress(TypeError, RuntimeError):  # it is on a GPU, has a gradient, or has no numpy dtype
                if (array := value.numpy()).nbytes >= LARGE_BYTES and not value.is_shared():
                    return torch.from_numpy, (array,)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and issubclass(type(value), IMPORTED):
            self.imported.append(value)
        return reduced


def write_arrays(descriptor: int, arrays: Mapping[int, Any]) -> None:
    """Write ``ArrayStore.arrays`` to a file."""
    with open(descriptor, "wb", closefd=False) as file:
        for offset, buffer in arrays.items():
            file.seek(offset)
            file.write(pickle.PickleBuffer(buffer).raw())


def unpack(packed: Packed, array_file: int = -1) -> Any:
    """A new copy of the value. ``array_file`` is the descriptor that ``write_arrays`` wrote to."""
    if not packed.spans:
        return pickle.loads(packed.pickled)
    start, stop = min(packed.spans)[0], max(offset + size for offset, size in packed.spans)
    allow_more_files(1)
    memory = memoryview(mmap.mmap(array_file, stop - start, access=mmap.ACCESS_COPY, offset=start))
    return pickle.loads(packed.pickled, buffers=packed.arrays_in(memory, start))


def script_env_classes() -> dict[str, type]:
    """The env classes that came by value, as those of the user's script do, by cloudpickle's id."""
    return {
        key: kind for key, kind in _LOADED_CLASSES.items() if hasattr(kind, "reset") and hasattr(kind, "step")
    }


def shared_script_classes() -> list[type]:
    """The other classes that came by value. All tasks of a process have the same."""
    return [kind for key, kind in list(_LOADED_CLASSES.items()) if key not in script_env_classes()]


def forget_classes(keys: Iterable[str]) -> None:
    """Have the next load make these classes anew, each with its own attributes and globals."""
    for key in keys:
        _LOADED_CLASSES.pop(key, None)


def use_classes(classes: Mapping[str, type]) -> None:
    """Have the next load refer to these copies of the classes."""
    _LOADED_CLASSES.update(classes)


class _ByThread(threading.local, UserDict[str, type]):
    """Each thread starts with a copy of what this was given."""


def keep_classes_by_thread() -> None:
    """From now on, what one thread loads, forgets or uses is nothing to the others."""
    global _LOADED_CLASSES
    _LOADED_CLASSES = _ByThread(dict(_LOADED_CLASSES))
    vars(cloudpickle.cloudpickle)["_DYNAMIC_CLASS_TRACKER_BY_ID"] = _LOADED_CLASSES


@contextmanager
def loaded_here(load: Callable[[], Any]) -> Iterator[Any]:
    """Gives ``load()`` in the process that pickled it. Afterwards the script's classes are as they were.

    cloudpickle loads a class into the one that is there, whose methods then see only copies of their globals.
    """
    before = [(kind, dict(vars(kind))) for kind in list(_LOADED_CLASSES.values())]
    value = load()
    replaced = [
        (kind, name, own)
        for kind, attributes in before
        for name, own in attributes.items()
        if vars(kind).get(name) is not own
    ]
    try:
        yield value
    finally:
        for kind, name, own in replaced:
            setattr(kind, name, own)


def allow_more_files(count: int) -> None:
    """Each mapping and event loop holds descriptors, and a thousand tasks would use up the usual limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft not in (hard, resource.RLIM_INFINITY):
            with suppress(OSError, ValueError):
                wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _place_in_file(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """The arguments of ``_open_memmap``, if ``array`` is a view of a file that can be opened again."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and array.size and whole.filename):
        return None
    path, mode = os.fspath(whole.filename), "r+" if whole.mode == "w+" else whole.mode
    if not os.path.isfile(path):
        return None
    region = path, mode, whole.offset, whole.nbytes
    # In the mode "c", changes never reach the file.
    if mode == "c" and not np.array_equal(_map_file(*region), whole.ravel("K").view(np.uint8)):
        return None
    offset = array.ctypes.data - whole.ctypes.data
    return region, type(array), array.shape, array.dtype, offset, array.strides


def _open_memmap(
    region: tuple[str, str, int, int], kind: Any, shape: Any, dtype: Any, offset: int, strides: Any
) -> Any:
    if region[1] == "c":
        allow_more_files(1)
    whole = _map_file(*region) if region[1] == "c" else _map_file_once(*region)
    array = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        array.__array_finalize__(whole)  # gives it the file's name and mode
    return array


def _map_file(path: str, mode: Any, offset: int, size: int) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, mode, offset, (size,))


_map_file_once = lru_cache(maxsize=None)(_map_file)
