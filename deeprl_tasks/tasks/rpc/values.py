"""Python and numpy values as MessagePack, with their types. Decoding builds data and runs nothing.

What MessagePack lacks travels as a map with one key, such as ``{"$array": [dtype, shape, bytes]}``.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from deeprl_tasks.common.extras import require

_msgpack: Any = require("msgpack", "remote")

_SUBCLASSED: tuple[Any, ...] = (float, list, bytes)
_ARRAY_KINDS = "biufcSU"
_DTYPE = re.compile(rf"[<>|][{_ARRAY_KINDS}]\d{{1,8}}")


def encode(value: Any) -> bytes:
    options = {"strict_types": True, "unicode_errors": "backslashreplace"}
    return bytes(_msgpack.packb(value, default=_tagged, **options))


def decode(payload: bytes) -> Any:
    try:
        return _msgpack.unpackb(payload, object_hook=_untagged, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Expected a MessagePack value, but decoding it gave {error!r:.200}.") from None


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in _ARRAY_KINDS:
            return {"$array": [value.dtype.str, list(value.shape), value.tobytes()]}
        return value.tolist() if value.ndim else repr(value)
    if isinstance(value, np.number | np.bool_) and value.dtype.kind in _ARRAY_KINDS:
        return {"$scalar": [value.dtype.str, value.tobytes()]}
    if isinstance(value, tuple):
        return {"$graph" if isinstance(value, GraphInstance) else "$tuple": list(value)}
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else {"$int": hex(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return {"$set": list(value)}
    if isinstance(value, str):
        return str.__str__(value)
    for kind in _SUBCLASSED:
        if isinstance(value, kind):
            return kind(value)
    return _tagged(np.asarray(value)) if hasattr(value, "__array__") else repr(value)


@lru_cache(maxsize=64)
def _dtype(name: str) -> "np.dtype[Any]":
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a dtype such as '<f4'")
    return np.dtype(name)


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(data, _dtype(dtype)).reshape(shape).copy()


def _scalar(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, _dtype(dtype)).reshape(())[()]


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "$array": lambda parts: _array(*parts),
    "$scalar": lambda parts: _scalar(*parts),
    "$tuple": tuple,
    "$set": set,
    "$graph": lambda parts: GraphInstance(*parts),
    "$int": lambda digits: int(digits, 16),
}


def _untagged(mapping: dict[Any, Any]) -> Any:
    if len(mapping) == 1:
        ((key, content),) = mapping.items()
        if key in _BUILDERS:
            return _BUILDERS[key](content)
    return mapping
