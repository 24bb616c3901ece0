"""The main function of a world's process: build the task, then answer requests until the pipe closes."""

import os
import sys
import traceback
from contextlib import suppress
from typing import Any

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.server.requests import RequestHandler
from deeprl_tasks.server.responses import Refusal, parsed_request, serialised_response
from deeprl_tasks.server.served import ServedTask
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, unwrapped

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

_CODES: list[tuple[Any, int]] = [
    (UnknownTask, codes.NOT_FOUND),
    (ValueError | TypeError, codes.INVALID_ARGUMENT),
    (NotImplementedError | MissingDependency, codes.UNIMPLEMENTED),
]


def main() -> None:
    """The first argument is this process's end of the pipe to the server."""
    connection = Connection(int(sys.argv[1]))
    del sys.argv[1:]
    # A process that the env starts must not keep the pipe open, or the server would miss this one's death.
    if sys.platform == "win32":
        os.set_handle_inheritable(connection.fileno(), False)
    else:
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    with suppress(EOFError, ConnectionError):
        _serve(connection)
    # The server waits for this exit, and an env's leftover threads must not hold it up.
    sys.stdout.flush()
    os._exit(0)


def _serve(connection: Connection) -> None:
    arguments = values.decode(connection.recv_bytes())
    try:
        served = ServedTask(**arguments)
    except Exception as error:
        connection.send_bytes(_refusal(error).response())
        return
    with served.task:
        requests = RequestHandler(served)
        connection.send_bytes(serialised_response(create_world={}))
        while True:
            connection.send_bytes(_answer(connection.recv_bytes(), requests, served))


def _answer(message: bytes, requests: RequestHandler, served: ServedTask) -> bytes:
    try:
        request = parsed_request(message)
        match request.WhichOneof("payload"):
            case "extension":
                return served.answer(unwrapped(request.extension))
            case "step":
                return requests.step(request.step)
            case "reset":
                return requests.reset(request.reset.settings)
            case "reset_world":
                return requests.reset_world(request.reset_world.settings)
            case "join_world":
                return requests.join(request.join_world.settings)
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
