"""Infos that hold only numbers. They travel as a row of shared memory, and the id of their keys and types."""

import hashlib
import struct
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The most numbers that such an info can have. Each takes 8 bytes.
WIDTH = 32
#: The id of an info that is empty, or travels by pipe.
NO_FORM = 0

_CODES: dict[type, str] = {
    **dict.fromkeys((float, np.float64, np.float32), "d"),
    **dict.fromkeys((int, np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8), "q"),
    **dict.fromkeys((bool, np.bool_), "?"),
}


class Vector(NamedTuple):
    """Stands for the type of a one-dimensional float64 array, such as a Humanoid's tendon lengths."""

    length: int

    def __call__(self, data: bytes) -> NDArray[np.float64]:
        return np.frombuffer(data).copy()


def types_of(info: Mapping[str, Any]) -> tuple[Any, ...]:
    types = tuple(map(type, info.values()))
    if np.ndarray not in types:
        return types
    return tuple(
        [
            Vector(len(value)) if kind is np.ndarray and value.ndim == 1 and value.dtype == "d" else kind
            for kind, value in zip(types, info.values(), strict=True)
        ]
    )


class InfoForm(NamedTuple):
    """The keys of an info, and the types of its numbers. The compiled loop reads the first four fields."""

    #: Derived from the keys and types, so that all workers agree on it.
    id: int
    keys: tuple[str, ...]
    types: tuple[Any, ...]
    #: The `struct` code of each number, or "s" for a `Vector`.
    codes: str
    #: The `struct` format of a row.
    format: str
    #: Where in a row each value starts, and where the last one ends.
    edges: tuple[int, ...]

    @classmethod
    def of(cls, keys: tuple[Any, ...], types: tuple[Any, ...]) -> "InfoForm | None":
        """None if such an info does not fit the columns."""
        codes = "".join("s" if isinstance(kind, Vector) else _CODES.get(kind, "-") for kind in types)
        widths = [kind.length if isinstance(kind, Vector) else 1 for kind in types]
        if not 0 < sum(widths) <= WIDTH or "-" in codes or not all(type(key) is str for key in keys):
            return None
        fields = [f"{8 * width}s" if code == "s" else code for code, width in zip(codes, widths, strict=True)]
        digest = hashlib.blake2b(ascii((keys, types)).encode(), digest_size=7).digest()
        row = "=" + "".join(fields).replace("?", "?7x")
        return cls(int.from_bytes(digest) + 1, keys, types, codes, row, (0, *accumulate(widths)))

    def write(self, row: NDArray[np.int64], info: Mapping[str, Any]) -> None:
        """Raises ``struct.error`` for an int beyond 64 bits."""
        values: Any = info.values()
        if "s" in self.codes:
            values = [value.tobytes() if type(value) is np.ndarray else value for value in values]
        struct.pack_into(self.format, row.data, 0, *values)

    def read(self, row: NDArray[np.int64]) -> dict[str, Any]:
        numbers = struct.unpack_from(self.format, row.data)
        return {key: kind(number) for key, kind, number in zip(self.keys, self.types, numbers, strict=True)}

    def column(self, rows: NDArray[np.int64], key: str) -> NDArray[Any]:
        """A view of one key's numbers: float64, int64 or bool. For a `Vector`, each task has a row."""
        position = self.keys.index(key)
        cells, code = rows[:, self.edges[position] : self.edges[position + 1]], self.codes[position]
        return cells.view(np.float64) if code == "s" else cells.view(code)[:, 0]

    def array(self, rows: NDArray[np.int64], key: str) -> NDArray[Any]:
        """A copy of one key's numbers, in their own type."""
        kind = self.types[self.keys.index(key)]
        return self.column(rows, key).astype(np.float64 if isinstance(kind, Vector) else kind)
