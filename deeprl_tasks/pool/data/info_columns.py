"""Infos that hold only numbers. They travel as a row of shared memory, and the id of their keys and types."""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The most keys that such an info can have. Each number takes 8 bytes.
WIDTH = 32
#: The id of an info that is empty, or travels by pipe.
NO_FORM = 0

_CODES: dict[type, str] = {
    **dict.fromkeys((float, np.float64, np.float32), "d"),
    **dict.fromkeys((int, np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8), "q"),
    **dict.fromkeys((bool, np.bool_), "?"),
}


class InfoForm(NamedTuple):
    """The keys of an info, and the types of its numbers. The compiled loop reads the first four fields."""

    #: Derived from the keys and types, so that all workers agree on it.
    id: int
    keys: tuple[str, ...]
    types: tuple[type, ...]
    #: The `struct` code of each number.
    codes: str
    #: The `struct` format of a row.
    format: str

    @classmethod
    def of(cls, keys: tuple[Any, ...], types: tuple[type, ...]) -> "InfoForm | None":
        """None if such an info does not fit the columns."""
        if len(keys) > WIDTH or not all(type(key) is str for key in keys) or not _CODES.keys() >= set(types):
            return None
        codes = "".join(_CODES[kind] for kind in types)
        digest = hashlib.blake2b(ascii((keys, types)).encode(), digest_size=7).digest()
        return cls(int.from_bytes(digest) + 1, keys, types, codes, "=" + codes.replace("?", "?7x"))

    def write(self, row: NDArray[np.int64], info: Mapping[str, Any]) -> None:
        """Raises ``struct.error`` for an int beyond 64 bits."""
        struct.pack_into(self.format, row.data, 0, *info.values())

    def read(self, row: NDArray[np.int64]) -> dict[str, Any]:
        numbers = struct.unpack_from(self.format, row.data)
        return {key: kind(number) for key, kind, number in zip(self.keys, self.types, numbers, strict=True)}

    def column(self, rows: NDArray[np.int64], key: str) -> NDArray[Any]:
        """A view of one key's numbers: float64, int64 or bool."""
        position = self.keys.index(key)
        return rows[:, position : position + 1].view(self.codes[position])[:, 0]
