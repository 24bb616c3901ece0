"""Infos and other values of no fixed size, as bytes in shared memory.

Pickle takes microseconds for each numpy number or enum, and infos are full of them. So the C extension packs
plain data in a format of its own, and only a value with anything else in it is pickled. A packed value is a
tag of one byte, and then:

    N T F   nothing: None, True and False
    d q     a float64; an int64
    n       a dtype, and a numpy number
    a       a dtype, a count of axes, a count for each, and the array's bytes
    s e     a count of bytes, and text in UTF-8; or the pickle of an enum's member
    { [ (   a count of entries, and the packed keys and items of a dict, a list or a tuple

A count is a uint16. An empty dict is no bytes. A dtype is three bytes: its number, its kind and its size. The
last two decide if the number means another size on the reader's system, as that of a C long can.
"""

import io
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import compiled, pickling

#: A row's shape and the dtype of each array of a `PackedColumn`. Memory that is not written costs nothing.
COLUMN_PLAN = (((), np.int32), ((8192 + 64,), np.uint8), ((), object))

_LONG = -1
_PICKLE = 0x80
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_DTYPES = {int(np.dtype(code).num): np.dtype(code) for code in np.typecodes["All"]}
_extension = compiled.extension()
_dump_cached = lru_cache(1024, typed=True)(pickling.dump_data)
_load_cached = lru_cache(1024)(pickling.load)


def dump_member(value: Any) -> bytes | None:
    return _dump_cached(value) if isinstance(value, Enum) else None


def pack(value: Any) -> bytes:
    return (_extension and _extension.pack(dump_member, value)) or pickling.dump_data(value)


def pack_info(info: Mapping[Any, Any] | None) -> bytes:
    """``pack`` with an error that names the key at fault."""
    if not info:
        return b""
    try:
        return pack(info if type(info) is dict else dict(info))
    except Exception:
        for key, value in info.items():
            try:
                pack(value)
            except Exception as error:
                raise TypeError(
                    f"info[{key!r}] cannot be pickled ({error}). Leave it out, or convert it to plain data."
                ) from error
        raise


def unpack_in_python(data: bytes) -> Any:
    """A caller without the extension still has to read what its workers on other machines have packed."""
    if not data:
        return {}
    return pickling.load(data) if data[0] == _PICKLE else _read(io.BytesIO(data).read)


unpack: Callable[[bytes], Any] = (
    partial(_extension.unpack, _load_cached, pickling.load) if _extension else unpack_in_python
)


def _read(read: Callable[[int], bytes]) -> Any:
    def count() -> int:
        return int.from_bytes(read(2), "little")

    tag = read(1)
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in b"dq":
        return struct.unpack(tag, read(8))[0]
    if tag in b"na":
        number, kind, size = read(3)
        dtype = _DTYPES[number] if _DTYPES[number].itemsize == size else np.dtype(f"{kind:c}{size}")
        shape = [count() for _ in range(count())] if tag == b"a" else []
        array = np.frombuffer(read(size * math.prod(shape)), dtype).reshape(shape).copy()
        return array if tag == b"a" else array[()]
    if tag in b"se":
        return read(count()).decode() if tag == b"s" else _load_cached(read(count()))
    if tag == b"{":
        return {_read(read): _read(read) for _ in range(count())}
    items = [_read(read) for _ in range(count())]
    return items if tag == b"[" else tuple(items)


class PackedColumn:
    """One packed value for each task, in the arrays that ``COLUMN_PLAN`` describes.

    A value that is too long for its row stays in the worker's own memory, and a reply takes it to the caller.
    """

    def __init__(self, sizes: NDArray[np.int32], cells: NDArray[np.uint8], long_values: NDArray[Any]) -> None:
        _load_cached.cache_clear()  # since the last pool, an enum's module may have been reloaded
        self.sizes, self.cells, self._long_values = sizes, cells, long_values
        #: ``take(rows)`` gives the values of these rows, or of all if None. It gives None if all are empty.
        self.take: Callable[[Any], list[bytes] | None] = partial(
            _extension.take_packed if _extension else _take, sizes, cells, long_values
        )

    def put(self, row: int, data: bytes) -> bool:
        """Returns False if the caller cannot see the value."""
        if len(data) > self.cells.shape[1]:
            self.sizes[row], self._long_values[row] = _LONG, data
            return False
        if data:
            self.cells[row].data[: len(data)] = data
        self.sizes[row] = len(data)
        return True

    def get(self, row: int) -> bytes:
        return _value(self.sizes, self.cells, self._long_values, row)

    def unshared(self, rows: Sequence[int], shares_memory: bool) -> dict[int, bytes]:
        """The values of these rows that the caller cannot see."""
        return {row: self.get(row) for row in rows if not shares_memory or self.sizes.item(row) == _LONG}


def _value(sizes: NDArray[np.int32], cells: NDArray[np.uint8], long_values: NDArray[Any], row: int) -> bytes:
    size = sizes.item(row)
    return long_values[row] if size == _LONG else cells[row, :size].tobytes()


def _take(sizes: NDArray[np.int32], cells: Any, long_values: Any, rows: Any) -> list[bytes] | None:
    if not np.count_nonzero(sizes if rows is None else sizes.take(rows)):
        return None
    return [_value(sizes, cells, long_values, row) for row in (range(len(sizes)) if rows is None else rows)]
