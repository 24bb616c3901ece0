"""Requests and replies as bytes. Those of a usual step need no pickling."""

import dataclasses
import operator
import struct
from typing import Any

import numpy as np

from deeprl_tasks.pool import pickling
from deeprl_tasks.pool.protocol import NONE_DONE, SOME_DONE, Command, Reply, Request

# A pickle starts with this byte. A step of all tasks starts with STEP, the actions' dtype and their shape.
_PICKLE = 0x80
_STEP = int(Command.STEP)
_STEP_HEADER = struct.Struct("<BcBxI")
_reply_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Reply)))


def encode_request(request: Request) -> bytes:
    if request[0] != _STEP:
        return pickling.dump_data(request)
    _, tasks, actions = request
    if type(actions) is list:
        return pickling.dump_code(request)
    if tasks is None and actions.ndim <= 2:
        header = _STEP_HEADER.pack(_STEP, actions.dtype.char.encode(), actions.ndim, len(actions))
        return header + actions.tobytes()  # type: ignore[no-any-return]
    return pickling.dump_data((_STEP, tasks, (actions.tobytes(), actions.dtype.char, actions.shape)))


def decode_request(message: bytes) -> Request:
    if message[0] == _PICKLE:
        request: Any = pickling.load(message)
        if request[0] != _STEP or type(request[2]) is list:
            return request  # type: ignore[no-any-return]
        data, dtype, shape = request[2]
        return _STEP, request[1], np.frombuffer(bytearray(data), dtype).reshape(shape)
    _, dtype, dimensions, count = _STEP_HEADER.unpack_from(message)
    actions = np.frombuffer(bytearray(message), dtype, -1, _STEP_HEADER.size)
    return _STEP, None, actions if dimensions == 1 else actions.reshape(count, -1)


def encode_reply(reply: Reply) -> bytes:
    if reply is NONE_DONE:
        return b"\0"
    if reply is SOME_DONE:
        return b"\1"
    extras = reply.reset_infos or reply.cells or reply.stray_episodes or reply.failures or reply.notices
    if extras or reply.value is not None:
        return pickling.dump_data(_reply_fields(reply))
    return (b"\1" if reply.any_done else b"\0") + reply.infos


def decode_reply(message: bytes) -> Reply:
    if message == b"\0":
        return NONE_DONE
    if message == b"\1":
        return SOME_DONE
    if message[0] == _PICKLE:
        return Reply(*pickling.load(message))
    return Reply(message[0] == 1, message[1:])
