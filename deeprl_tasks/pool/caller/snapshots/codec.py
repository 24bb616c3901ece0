"""A tree of plain data as bytes, with every type kept. Decoding builds only these types, and runs no code.

The bytes are the length of a JSON text (8 bytes, little-endian), that text, and the contents of all arrays
and byte strings. In the text, None, bools, numbers and strings stand for themselves. Anything else is a
list that starts with its kind.
"""

import json
import struct
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.own_generators import BIT_GENERATORS
from deeprl_tasks.tasks.state import generators

_LENGTH = struct.Struct("<Q")
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "GraphInstance": lambda parts: GraphInstance(*parts),
}
_KINDS = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset", GraphInstance: "GraphInstance"}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_PATHS: dict[str, type] = {
    "path": type(Path()),
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
_PATH_KINDS = {kind: name for name, kind in _PATHS.items()}
_DTYPE_KINDS = "biufcSU"
# About what a small Python object takes in memory, with the pointer to it.
_BYTES_PER_VALUE = 64


class NotPlainData(TypeError):
    """A tree holds a value of a type that cannot be stored."""


def encode(tree: Any) -> bytes:
    """The bytes of ``tree``. Warns of any value that will come back with another type."""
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
            return [kind.__name__, *([node(key), node(part)] for key, part in value.items())]
        if kind in (bytes, bytearray):
            return [kind.__name__, *stored(value)]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _DTYPE_KINDS:
            name, array = "array" if kind is np.ndarray else "scalar", np.asarray(value)
            code = _code_of(array.dtype)
            if name == "scalar":
                _warn_if_changed(kind, np.dtype(code).type)
            return [name, code, list(array.shape), *stored(array.tobytes())]
        if kind is deque:
            return ["deque", value.maxlen, *map(node, value)]
        if isinstance(value, PurePath):
            name = _PATH_KINDS.get(kind, "path")
            _warn_if_changed(kind, _PATHS[name])
            return [name, str(value)]
        if kind in generators.KINDS:
            return ["generator", node(_generator_state(value))]
        raise NotPlainData(f"it holds a {kind.__qualname__}, {repr(value)[:60]}")

    try:
        text = json.dumps(node(tree), separators=(",", ":")).encode()
    except RecursionError:
        raise NotPlainData("it holds a list or dict that contains itself, or is nested too deeply") from None
    return _LENGTH.pack(len(text)) + text + contents


def decode(data: bytes) -> Any:
    """The tree that ``encode`` was given. Other bytes may raise any ``Exception``."""
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    contents = memoryview(data)[start:]
    unread = len(contents)

    def stored(first: int, last: int) -> memoryview:
        # Or a small file could fill the memory, by referring to the same bytes again and again.
        nonlocal unread
        if not 0 <= last - first <= unread or not 0 <= first <= last <= len(contents):
            raise ValueError("it refers to more bytes than it holds")
        unread -= last - first
        return contents[first:last]

    def value(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind in _MAPPINGS:
            # Most keys and many values stand for themselves, and a call for each would be most of the work.
            return _MAPPINGS[kind](
                [
                    (key if type(key) is str else value(key), value(part) if type(part) is list else part)
                    for key, part in parts
                ]
            )
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(value, parts))
        if kind in ("bytes", "bytearray"):
            return (bytes if kind == "bytes" else bytearray)(stored(*parts))
        if kind in ("array", "scalar"):
            dtype, shape, first, last = parts
            array = np.frombuffer(stored(first, last), dtype).reshape(shape).copy()  # refuses objects
            return array if kind == "array" else array[()]
        if kind == "deque":
            return deque(map(value, parts[1:]), parts[0])
        if kind in _PATHS:
            return _PATHS[kind](parts[0])
        if kind == "generator":
            return generators.restored(None, value(parts[0]))
        raise ValueError(f"unknown kind of value {kind!r:.60}")

    return value(json.loads(data[_LENGTH.size : start]))


def object_bytes(data: bytes) -> int:
    """About how much memory the Python objects take that ``decode`` would build, without building them."""
    end = min(_LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little"), len(data))
    return _BYTES_PER_VALUE * sum(data.count(mark, _LENGTH.size, end) for mark in (b",", b"[", b"{"))


def _code_of(dtype: np.dtype[Any]) -> str:
    # longlong and int64 may be two types with one `str`. Only its own letter brings longlong back.
    return f"{dtype.str[0]}{dtype.char}" if dtype.char in "qQ" else dtype.str


def _generator_state(generator: Any) -> Any:
    state = generators.state_of(generator)
    if isinstance(generator, np.random.Generator) and state["bit_generator"] not in BIT_GENERATORS:
        notice(
            f"The snapshot holds a generator on {state['bit_generator']}, and will not load because of it. "
            f"Use one of {', '.join(BIT_GENERATORS)}, or save its `bit_generator.state` instead."
        )
    elif isinstance(generator, np.random.Generator):
        _warn_if_changed(type(generator.bit_generator), BIT_GENERATORS[state["bit_generator"]])
    return state


def _warn_if_changed(saved: type, loaded: type) -> None:
    if saved is not loaded:
        notice(
            f"A {saved.__qualname__} in the snapshot will load as a {loaded.__qualname__}. "
            "If that matters, convert it back in set_state."
        )
