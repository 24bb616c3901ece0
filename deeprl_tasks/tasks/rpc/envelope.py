"""How a call and its answer travel: as a ``BytesValue`` in the protocol's ``extension`` field.

That type is well known, so clients need no .proto file beyond the protocol's own. The payload is the
tail of such a message, and the header depends on nothing but its size. So a step builds no protobuf object.
"""

from functools import lru_cache
from typing import Any

from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.rpc.protocol import DecodeError

_BytesValue: Any = require("google.protobuf.wrappers_pb2", "remote").BytesValue

_TYPE = "google.protobuf.BytesValue"
_TYPE_URL = f"type.googleapis.com/{_TYPE}".encode()
_EXTENSION_FIELD = 15  # in requests and in responses
_LENGTH_DELIMITED = 2


def wrapped(payload: bytes) -> bytes:
    """A serialised request or response with ``payload`` as its extension."""
    return _header(len(payload)) + payload


def peeled(message: bytes) -> bytes | None:
    """The payload, if ``message`` is laid out as ``wrapped`` does it. Any other has to be parsed."""
    header = _header_within(len(message))
    return message[len(header) :] if header and message.startswith(header) else None


def unwrapped(extension: Any) -> bytes:
    """The payload of a parsed extension."""
    if not extension.type_url.endswith(_TYPE):
        raise ValueError(f"Expected a {_TYPE} as the extension, but found {extension.type_url!r:.200}.")
    try:
        payload: bytes = _BytesValue.FromString(extension.value).value
    except DecodeError:
        raise ValueError(f"The extension is not the {_TYPE} that it claims to be.") from None
    return payload


@lru_cache(maxsize=1024)
def _header(size: int) -> bytes:
    value = _field(1, size)
    packed = _field(1, len(_TYPE_URL)) + _TYPE_URL + _field(2, len(value) + size) + value
    return _field(_EXTENSION_FIELD, len(packed) + size) + packed


@lru_cache(maxsize=1024)
def _header_within(total: int) -> bytes | None:
    lengths = range(len(_header(0)), min(len(_header(total)), total) + 1)
    return next((header for n in lengths if len(header := _header(total - n)) == n), None)


def _field(number: int, size: int) -> bytes:
    """A field's tag, and its size as a varint."""
    start = [number << 3 | _LENGTH_DELIMITED]
    while size >= 0x80:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*start, size])
