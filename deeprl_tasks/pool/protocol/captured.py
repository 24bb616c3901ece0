"""Gives each task its own copy of what its function captures, and keeps large arrays in memory only once.

A function is pickled once and loaded anew for each task. Its large arrays stay out of the pickle. They lie in
one file in memory, which each task maps copy-on-write, so only the pages that a task changes become its own.
"""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import pickling

LARGE_BYTES = 1 << 16

# cloudpickle's table of the classes that came by value. It loads each of these only once in a process.
_LOADED_CLASSES: Any = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", {})


class Packed(NamedTuple):
    """A pickled value, and the offset and size of each large array that it left out."""

    pickled: bytes
    spans: tuple[tuple[int, int], ...] = ()


class Packer:
    """Pickles values for ``unpack``. With ``same_machine``, a memmap travels as its file's name."""

    def __init__(self, same_machine: bool) -> None:
        self.same_machine = same_machine
        #: The large arrays of all values so far, by their offset in the file.
        self.arrays: dict[int, pickle.PickleBuffer] = {}
        self._size = 0
        self._spans: dict[tuple[int, int], tuple[int, int]] = {}
        self._copies: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}

    def pack(self, value: Any, leave_out_arrays: bool = True) -> Packed:
        stream, spans = io.BytesIO(), []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if not leave_out_arrays or buffer.raw().nbytes < LARGE_BYTES:
                return True
            spans.append(self._span_of(buffer))
            return False

        _Pickler(stream, self, stays_in_pickle).dump(value)
        return Packed(stream.getvalue(), tuple(spans))

    def contiguous(self, array: NDArray[Any]) -> NDArray[Any]:
        """One copy of ``array``, however many functions capture it."""
        if id(array) not in self._copies:
            self._copies[id(array)] = array, np.ascontiguousarray(array)
        return self._copies[id(array)][1]

    def _span_of(self, buffer: pickle.PickleBuffer) -> tuple[int, int]:
        size = buffer.raw().nbytes
        place = np.frombuffer(buffer.raw(), np.uint8).ctypes.data, size
        if place not in self._spans:
            self._spans[place], self.arrays[self._size] = (self._size, size), buffer
            self._size += size + -size % mmap.ALLOCATIONGRANULARITY
        return self._spans[place]


class _Pickler(pickling.CodePickler):
    """Brings memmaps, and the large arrays that numpy would copy into the pickle, into another form."""

    def __init__(self, stream: io.BytesIO, packer: Packer, buffer_callback: Any) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL, buffer_callback)
        self._packer = packer

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            if self._packer.same_machine and (place := _place_in_file(value)):
                return _open_memmap, place
            if value.nbytes >= LARGE_BYTES and not value.dtype.hasobject:
                if type(value) is np.memmap:
                    return np.asarray, (np.asarray(value),)
                if not value.flags.forc:
                    return np.asarray, (self._packer.contiguous(value),)
                if value.dtype.kind in "mM":
                    return np.ndarray.view, (value.view(np.int64), value.dtype)
        elif (torch := sys.modules.get("torch")) and type(value) is getattr(torch, "Tensor", None):
            with suppress(TypeError, RuntimeError):  # it is on a GPU, has a gradient, or has no numpy dtype
                if (array := value.numpy()).nbytes >= LARGE_BYTES and not value.is_shared():
                    return torch.from_numpy, (array,)
        return super().reducer_override(value)


def write_arrays(descriptor: int, arrays: Mapping[int, Any]) -> None:
    """Write ``Packer.arrays`` to a file."""
    with open(descriptor, "wb", closefd=False) as file:
        for offset, buffer in arrays.items():
            file.seek(offset)
            file.write(pickle.PickleBuffer(buffer).raw())


def unpack(packed: Packed, array_file: int = -1) -> Any:
    """A new copy of the value. ``array_file`` is the descriptor that ``write_arrays`` wrote to."""
    if not packed.spans:
        return pickle.loads(packed.pickled)
    start, stop = min(packed.spans)[0], max(offset + size for offset, size in packed.spans)
    _allow_one_more_file()
    memory = memoryview(mmap.mmap(array_file, stop - start, access=mmap.ACCESS_COPY, offset=start))
    return pickle.loads(packed.pickled, buffers=[memory[at - start :][:size] for at, size in packed.spans])


def script_env_classes() -> dict[str, type]:
    """The env classes that came by value, as those of the user's script do, by cloudpickle's id."""
    return {
        key: kind for key, kind in _LOADED_CLASSES.items() if hasattr(kind, "reset") and hasattr(kind, "step")
    }


def forget_classes(keys: Iterable[str]) -> None:
    """Have the next load make these classes anew, each with its own attributes and globals."""
    for key in keys:
        _LOADED_CLASSES.pop(key, None)


def use_classes(classes: Mapping[str, type]) -> None:
    """Have the next load refer to these copies of the classes."""
    _LOADED_CLASSES.update(classes)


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


def _allow_one_more_file() -> None:
    """Each mapping holds a descriptor, and a thousand tasks would use up the usual limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft not in (hard, resource.RLIM_INFINITY):
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft + 1, hard))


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
        _allow_one_more_file()
    whole = _map_file(*region) if region[1] == "c" else _map_file_once(*region)
    array = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        array.__array_finalize__(whole)  # gives it the file's name and mode
    return array


def _map_file(path: str, mode: Any, offset: int, size: int) -> NDArray[np.uint8]:
    return np.memmap(path, np.uint8, mode, offset, (size,))


_map_file_once = lru_cache(maxsize=None)(_map_file)
