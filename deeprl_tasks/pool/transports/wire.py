"""Requests and replies as bytes. Those of a usual step need no pickling."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import QUIET, Reply, Request, Step

# A request is its pickle, which starts with `_PICKLE`. A step with an array of actions is instead: zeros,
# the offset of the actions' bytes, a pickle of its tasks and the actions' dtype and shape, and those bytes.
_STEP_HEADER = struct.Struct("<xxxxI")
_PICKLE = 0x80
_QUIET = b"\0"


def encode_request(request: Request[Any]) -> bytes:
    if type(request) is Step and isinstance(actions := request.actions, np.ndarray):
        return encode_step(request.tasks if type(request.tasks) is range else tuple(request.tasks), actions)
    return pickling.dump_code(request)


def encode_step(tasks: range | tuple[int, ...], actions: NDArray[Any]) -> bytes:
    return _step_header(tasks, actions.dtype, actions.shape) + actions.tobytes()


def decode_request(message: bytes | bytearray) -> Request[Any]:
    """A step's actions may be read-only."""
    if message[0] == _PICKLE:
        request: Request[Any] = pickling.load(message)
        return request
    (start,) = _STEP_HEADER.unpack_from(message)
    tasks, dtype, shape = _step_form(bytes(message[:start]))
    return Step(tasks, np.ndarray(shape, dtype, message, start))


def encode_reply(reply: Reply[Any]) -> bytes:
    return _QUIET if reply is QUIET else pickling.dump_data(reply)


def is_quiet(message: object) -> bool:
    return message == _QUIET


def decode_reply(message: bytes | bytearray) -> Reply[Any]:
    return QUIET if is_quiet(message) else pickling.load(message)


@lru_cache(maxsize=256)
def _step_header(tasks: range | tuple[int, ...], dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    form = pickling.dump_data((tasks, dtype.str, shape))
    form += bytes(-len(form) % 8)  # keeps the actions aligned
    return _STEP_HEADER.pack(_STEP_HEADER.size + len(form)) + form


@lru_cache(maxsize=64)
def _step_form(header: bytes) -> tuple[range | tuple[int, ...], np.dtype[Any], tuple[int, ...]]:
    tasks, dtype, shape = pickling.load(header[_STEP_HEADER.size :])
    return tasks, np.dtype(dtype), shape
