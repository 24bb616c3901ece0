"""How values cross between a pool and its workers."""

import io
import pickle
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.switches import SHARED
from deeprl_tasks.pool.protocol import handles

# Numpy pickles a scalar with its whole dtype, which is several times slower. Infos are full of them.
_SCALARS: dict[type, Any] = {
    **dict.fromkeys((np.float64, np.float32), lambda number: (type(number), (float(number),))),
    **dict.fromkeys((np.int64, np.int32), lambda number: (type(number), (int(number),))),
}


class _Pickler(pickle.Pickler):
    dispatch_table = _SCALARS


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle may blank, so that tracebacks show the user's lines."""

    def reducer_override(self, value: Any) -> Any:
        if reducer := handles.reducer_for(value):
            return reducer(value)
        # `from random import choice` binds the global generator, and means that of whoever calls it.
        if value is SHARED[0] or value is SHARED[1]:
            return _shared_generator, (value is SHARED[1],)
        if type(value) is not CodeType:
            try:
                return super().reducer_override(value)
            except NameError:
                # Since Python 3.14 an annotation may name what is not defined, and cloudpickle evaluates it.
                if type(value) is not FunctionType:
                    raise
                return super().reducer_override(_without_annotations(value))
        build, parts = self.dispatch_table[CodeType](value)
        blanked = [type(part) is str and part == "<dynamic-code>" for part in parts]
        return build, tuple(
            value.co_filename if blank else part for part, blank in zip(parts, blanked, strict=True)
        )


class Packed(NamedTuple):
    """A pickled value, and the offset and size of each array that it left in an ``ArrayStore``."""

    pickled: bytes
    spans: tuple[tuple[int, int], ...] = ()

    def arrays_in(self, memory: Any, start: int = 0) -> list[Any]:
        """The ``buffers`` to load it with. ``memory`` has the store's contents from the offset ``start``."""
        return [memory[at - start : at - start + size] for at, size in self.spans]


class ArrayStore:
    """Gives each array of at least ``smallest`` bytes one aligned place, however many pickles refer to it."""

    def __init__(self, smallest: float, alignment: int = 1) -> None:
        self.smallest, self._alignment = smallest, alignment
        #: Views of the arrays, by their offset.
        self.arrays: dict[int, pickle.PickleBuffer] = {}
        self.size = 0
        self._offsets: dict[tuple[int, int], int] = {}
        self._copies: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}

    def contiguous(self, array: NDArray[Any]) -> NDArray[Any]:
        if id(array) not in self._copies:
            self._copies[id(array)] = array, np.ascontiguousarray(array)
        return self._copies[id(array)][1]

    def stays_in_pickle(self, spans: list[tuple[int, int]], buffer: pickle.PickleBuffer) -> bool:
        """True for a small array. Any other gets a place, which is added to ``spans``."""
        if (size := buffer.raw().nbytes) < self.smallest:
            return True
        place = np.frombuffer(buffer.raw(), np.uint8).ctypes.data, size
        if place not in self._offsets:
            self._offsets[place], self.arrays[self.size] = self.size, buffer
            self.size += max(1, size) + -max(1, size) % self._alignment
        spans.append((self._offsets[place], size))
        return False


class ArrayPickler(CodePickler):
    """Pickles one value, and leaves its arrays in ``store``, even those that numpy would copy."""

    def __init__(self, store: ArrayStore) -> None:
        self._stream, self._store, self._spans = io.BytesIO(), store, list[tuple[int, int]]()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL, partial(store.stays_in_pickle, self._spans))

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return Packed(self._stream.getvalue(), tuple(self._spans))

    def reducer_override(self, value: Any) -> Any:
        is_array = type(value) in (np.ndarray, np.memmap)
        if is_array and value.nbytes >= self._store.smallest and not value.dtype.hasobject:
            if not value.flags.forc:
                return np.asarray, (self._store.contiguous(value),)
            if type(value) is np.memmap:
                return np.asarray, (np.asarray(value),)
            if value.dtype.kind in "mM":
                return np.ndarray.view, (value.view(np.int64), value.dtype)
        return super().reducer_override(value)


def _shared_generator(which: int) -> Any:
    return SHARED[which]


def _without_annotations(function: Any) -> Any:
    bare = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__name__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(bare, name, getattr(function, name))
    return bare


def dump_data(value: Any) -> bytes:
    """Pickle a task's output, fast."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return dump_code(value)
    return stream.getvalue()


def dump_code(value: Any) -> bytes:
    """Pickle something that may hold lambdas, or classes from a script that the other side never ran."""
    stream = io.BytesIO()
    CodePickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def dump_argument(what: str, value: Any) -> bytes:
    """``dump_code`` for what a caller passed."""
    try:
        return dump_code(value)
    except Exception as error:
        raise TypeError(
            f"Cannot send {what} to the workers ({error}). Pass something that can be pickled."
        ) from error


def load_options(pickled: bytes) -> Any:
    """Reset options travel pickled, and as no bytes at all if they are None."""
    return load(pickled) if pickled else None


def dump_options(options: Any) -> bytes:
    return b"" if options is None else dump_argument("the options", options)


load = pickle.loads
