"""The main function of a world's process: build the task, then answer requests until the pipe closes."""

import os
import sys
import traceback
from contextlib import suppress
from typing import IO, Any

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.server.calls import Calls
from deeprl_tasks.server.frames import read_frame, write_frame
from deeprl_tasks.server.refusals import Refusal, parsed_request, serialised_response
from deeprl_tasks.server.served import Served
from deeprl_tasks.server.stepping import Stepping
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.envelope import peeled, unwrapped
from deeprl_tasks.tasks.rpc.protocol import codes

_CODES: list[tuple[Any, int]] = [
    (UnknownTask, codes.NOT_FOUND),
    (ValueError | TypeError, codes.INVALID_ARGUMENT),
    (NotImplementedError | MissingDependency, codes.UNIMPLEMENTED),
]


def main(request_pipe: int, response_pipe: int) -> None:
    if hasattr(os, "register_at_fork"):
        # An env's forked child would keep the pipe open, and so hide this process's death.
        os.register_at_fork(after_in_child=lambda: _blind(response_pipe))
    with suppress(EOFError, BrokenPipeError):
        _serve(os.fdopen(request_pipe, "rb"), os.fdopen(response_pipe, "wb", closefd=False))
    # The server waits for this exit, and an env's leftover threads must not hold it up.
    sys.stdout.flush()
    os._exit(0)


def _blind(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor, inheritable=False)


def _serve(requests: IO[bytes], responses: IO[bytes]) -> None:
    brief = values.decode(read_frame(requests))
    try:
        served = Served(**brief)
    except Exception as error:
        write_frame(responses, _refusal(error).response())
        return
    with served.task:
        stepping, calls = Stepping(served), Calls(served)
        write_frame(responses, serialised_response(create_world={}))
        while True:
            write_frame(responses, _answer(read_frame(requests), stepping, calls))


def _answer(message: bytes, stepping: Stepping, calls: Calls) -> bytes:
    try:
        if payload := peeled(message):
            return calls.answer(payload)
        request = parsed_request(message)
        match request.WhichOneof("payload"):
            case "extension":
                return calls.answer(unwrapped(request.extension))
            case "step":
                return stepping.step(request.step)
            case "reset":
                return stepping.reset(request.reset.settings)
            case "reset_world":
                return stepping.reset_world(request.reset_world.settings)
            case "join_world":
                return stepping.join(request.join_world.settings)
        raise Refusal(codes.INVALID_ARGUMENT, "The message holds more than one request.")
    except Exception as error:
        return _refusal(error).response()


def _refusal(error: Exception) -> Refusal:
    """The client gets the message. The traceback, with its paths, is for the operator."""
    if isinstance(error, Refusal):
        return error
    for kinds, code in _CODES:
        if isinstance(error, kinds):
            return Refusal(code, str(error))
    traceback.print_exception(error)
    return Refusal(codes.INTERNAL, f"The env raised {type(error).__name__}: {error}")
