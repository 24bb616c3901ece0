"""A tree of plain data as bytes, with every type kept. Decoding builds only these types, and runs no code.

The bytes are the length of a JSON text (8 bytes, little-endian), that text, and the contents of all arrays
and byte strings. In the text, None, bools, numbers and strings stand for themselves. Anything else is a
list that starts with its kind.
"""

import json
import struct
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from deeprl_tasks.tasks.state.layers import generator_state, restored_generator

_LENGTH = struct.Struct("<Q")
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "GraphInstance": lambda parts: GraphInstance(*parts),
}
_KINDS = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset", GraphInstance: "GraphInstance"}


class NotPlainData(TypeError):
    pass


def encode(tree: Any) -> bytes:
    contents = bytearray()

    def stored(data: bytes) -> list[int]:
        contents.extend(data)
        return [len(contents) - len(data), len(contents)]

    def node(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _KINDS:
            return [_KINDS[kind], *map(node, value)]
        if kind in (dict, OrderedDict):
            return ["dict", *([node(key), node(part)] for key, part in value.items())]
        if kind in (bytes, bytearray):
            return [kind.__name__, *stored(value)]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            name = "array" if kind is np.ndarray else "scalar"
            return [name, value.dtype.str, list(value.shape), *stored(np.asarray(value).tobytes())]
        if kind is deque:
            return ["deque", value.maxlen, *map(node, value)]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if kind in (np.random.Generator, np.random.RandomState):
            return ["generator", node(generator_state(value))]
        raise NotPlainData(f"it holds a {kind.__qualname__}, {repr(value)[:60]}")

    text = json.dumps(node(tree), separators=(",", ":")).encode()
    return _LENGTH.pack(len(text)) + text + contents


def decode(data: bytes) -> Any:
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    contents = memoryview(data)[start:]

    def value(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(value, parts))
        if kind == "dict":
            return {value(key): value(part) for key, part in parts}
        if kind in ("bytes", "bytearray"):
            return (bytes if kind == "bytes" else bytearray)(contents[parts[0] : parts[1]])
        if kind in ("array", "scalar"):
            dtype, shape, first, last = parts
            array = np.frombuffer(contents[first:last], dtype).reshape(shape).copy()  # refuses objects
            return array if kind == "array" else array[()]
        if kind == "deque":
            return deque(map(value, parts[1:]), parts[0])
        if kind == "path":
            return Path(parts[0])
        if kind == "generator":
            return restored_generator(None, value(parts[0]))
        raise ValueError(f"unknown kind of value {kind!r}")

    return value(json.loads(data[_LENGTH.size : start]))
