"""How values cross between a pool and its workers."""

import io
import pickle
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

# Numpy pickles a scalar with its whole dtype, which is several times slower. Infos are full of them.
_SCALARS: dict[type, Any] = {
    **dict.fromkeys((np.float64, np.float32), lambda number: (type(number), (float(number),))),
    **dict.fromkeys((np.int64, np.int32), lambda number: (type(number), (int(number),))),
}
_CODES: dict[type, str] = {
    **dict.fromkeys((float, np.float64, np.float32), "d"),
    **dict.fromkeys((int, np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8), "q"),
    **dict.fromkeys((bool, np.bool_), "?"),
}
_NUMBER_TYPES = list(_CODES)


class _Pickler(pickle.Pickler):
    dispatch_table = _SCALARS


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle may blank, so that tracebacks show the user's lines."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not CodeType:
            return super().reducer_override(value)
        build, parts = self.dispatch_table[CodeType](value)
        blanked = [type(part) is str and part == "<dynamic-code>" for part in parts]
        return build, tuple(
            value.co_filename if blank else part for part, blank in zip(parts, blanked, strict=True)
        )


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


def dump_info(info: Mapping[Any, Any]) -> bytes:
    """An info as bytes. One that holds only numbers, as most do, is its pickled form and a packed record."""
    values = info.values()
    if packing := _packing(tuple(info), tuple(map(type, values))):
        try:
            return packing[0] + packing[1](*values)
        except struct.error:  # an int beyond 64 bits
            pass
    try:
        return dump_data(dict(info))
    except Exception:
        for key, value in info.items():
            try:
                dump_data(value)
            except Exception as error:
                raise TypeError(
                    f"info[{key!r}] cannot be pickled ({error}). Leave it out, or convert it to plain data."
                ) from error
        raise


def load_info(data: bytes) -> dict[Any, Any]:
    info = pickle.loads(data)  # stops where the pickle ends
    if isinstance(info, dict):
        return info
    keys, kinds, codes = info
    values = struct.unpack(codes, data[-struct.calcsize(codes) :])
    return {key: _NUMBER_TYPES[kind](value) for key, kind, value in zip(keys, kinds, values, strict=True)}


@lru_cache(maxsize=256)
def _packing(keys: tuple[Any, ...], types: tuple[type, ...]) -> tuple[bytes, Callable[..., bytes]] | None:
    if not keys or not all(type(key) is str for key in keys) or not all(kind in _CODES for kind in types):
        return None
    codes = "<" + "".join(_CODES[kind] for kind in types)
    return pickle.dumps((keys, bytes(map(_NUMBER_TYPES.index, types)), codes)), struct.Struct(codes).pack


load = pickle.loads
