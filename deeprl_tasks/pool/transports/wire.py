"""Requests and replies as bytes. Those of a usual step need no pickling."""

import dataclasses
import operator
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.protocol import NONE_DONE, SOME_DONE, Command, Reply, Request

# A pickle starts with this byte. A step starts with STEP, where its actions' bytes start, and a
# pickle of its tasks and of the actions' dtype and shape.
_PICKLE = 0x80
_STEP = int(Command.STEP)
_STEP_HEADER = struct.Struct("<BxxxI")
_reply_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Reply)))


def encode_request(request: Request) -> bytes:
    if request[0] != _STEP:
        return pickling.dump_data(request)
    _, tasks, actions = request
    if type(actions) is list:
        return pickling.dump_code(request)
    header = _step_header(tasks and tuple(tasks), actions.dtype, actions.shape)
    return header + actions.tobytes()  # type: ignore[no-any-return]


def decode_request(message: bytes | bytearray) -> Request:
    """A step's actions may be read-only."""
    if message[0] == _PICKLE:
        request: Request = pickling.load(message)
        return request
    start = _STEP_HEADER.unpack_from(message)[1]
    tasks, dtype, shape = _step_form(bytes(message[:start]))
    return _STEP, tasks, np.ndarray(shape, dtype, message, start)


@lru_cache(maxsize=64)
def _step_header(tasks: tuple[int, ...] | None, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    form = pickling.dump_data((tasks, dtype.str, shape))
    form += bytes(-len(form) % 8)  # keeps the actions aligned
    return _STEP_HEADER.pack(_STEP, _STEP_HEADER.size + len(form)) + form


@lru_cache(maxsize=64)
def _step_form(header: bytes) -> tuple[tuple[int, ...] | None, np.dtype[Any], tuple[int, ...]]:
    tasks, dtype, shape = pickling.load(header[_STEP_HEADER.size :])
    return tasks, np.dtype(dtype), shape


def encode_reply(reply: Reply) -> bytes:
    if reply is NONE_DONE:
        return b"\0"
    if reply is SOME_DONE:
        return b"\1"
    extras = reply.reset_infos or reply.cells or reply.stray_episodes or reply.failures or reply.notices
    if extras or reply.value is not None:
        return pickling.dump_data(_reply_fields(reply))
    return (b"\1" if reply.any_done else b"\0") + reply.infos


def decode_reply(message: bytes | bytearray) -> Reply:
    if message == b"\0":
        return NONE_DONE
    if message == b"\1":
        return SOME_DONE
    if message[0] == _PICKLE:
        return Reply(*pickling.load(message))
    return Reply(message[0] == 1, bytes(message[1:]))
