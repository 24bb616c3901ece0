"""A world's process: it builds the task, and then answers requests until the pipe closes."""

import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from deeprl_tasks.errors import MissingDependency, UnknownTask
from deeprl_tasks.server.layout import TensorLayout
from deeprl_tasks.server.offers import check_options, seed_and_options
from deeprl_tasks.server.responses import Refusal, parsed_request, serialised_response
from deeprl_tasks.server.served import ServedTask
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, pb, unwrapped, wrapped

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

_JOIN_SETTINGS = {"observe_info": [False, True], "observe_goal": [False, True]}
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
        description = wrapped(served.describe())
    except Exception as error:
        return connection.send_bytes(_refusal(error).response())
    with served.task:
        host = _Host(served)
        connection.send_bytes(serialised_response(extension=description))
        while True:
            connection.send_bytes(host.answer(connection.recv_bytes()))


class _Host:
    """A reset only stores its settings. The next step starts the episode, as after a join or an end."""

    _layout: TensorLayout

    def __init__(self, served: ServedTask) -> None:
        self._served = served
        self._seed: int | None = None
        self._options: dict[str, Any] = {}
        self._interrupted = False

    def answer(self, message: bytes) -> bytes:
        served = self._served
        try:
            request = parsed_request(message)
            match request.WhichOneof("payload"):
                case "extension":
                    return serialised_response(extension=wrapped(served.answer(unwrapped(request.extension))))
                case "step":
                    return self._step(request.step)
                case "join_world":
                    self._join(request.join_world.settings)
                    return serialised_response(join_world={"specs": self._layout.specs})
                case "reset":
                    self._remember(request.reset.settings)
                    served.running = self._interrupted = False
                    return serialised_response(reset={"specs": self._layout.specs})
                case "reset_world":  # by another connection than the agent's, whose next step must say so
                    self._remember(request.reset_world.settings)
                    self._interrupted = served.running
                    return serialised_response(reset_world={})
            raise ValueError("The message holds more than one request.")
        except Exception as error:
            return _refusal(error).response()

    def _join(self, settings: Mapping[str, Any]) -> None:
        served, (seed, given) = self._served, seed_and_options(settings)
        check_options(given, _JOIN_SETTINGS, "join setting")
        extras = [key.removeprefix("observe_") for key in _JOIN_SETTINGS if given.get(key)]
        self._layout = TensorLayout(served.observation_space, served.action_space, extras)
        served.running = self._interrupted = False
        self._seed = self._seed if seed is None else seed

    def _remember(self, settings: Mapping[str, Any]) -> None:
        seed, options = seed_and_options(settings)
        self._served.check_reset(seed, options)
        # A client's library may send a bare reset of its own after the one that has the settings.
        self._seed = self._seed if seed is None else seed
        self._options = options or self._options

    def _step(self, request: Any) -> bytes:
        served, layout = self._served, self._layout
        wanted = layout.checked_uids(request.requested_observations)
        reward, status = 0.0, pb.RUNNING
        if not served.running:
            seed, options, self._seed, self._options = self._seed, self._options, None, {}
            self._interrupted = False
            _, info = served.reset(seed, options or None)
        elif self._interrupted:
            served.running, status, info = False, pb.INTERRUPTED, {TRUNCATED: True}
        else:
            _, reward, done, info = served.step(layout.action(request.actions))
            if done:
                status = pb.INTERRUPTED if info.get(TRUNCATED) else pb.TERMINATED
        discount = 0.0 if status == pb.TERMINATED else 1.0
        found = {"observation": served.state, "reward": reward, "discount": discount, "info": info}
        if "goal" in layout.extras:
            found["goal"] = served.goal()
        return layout.step_response(status, wanted, found)


def _refusal(error: Exception) -> Refusal:
    """The client gets the message. The traceback, with its paths, is for the operator."""
    if isinstance(error, Refusal):
        return error
    for kinds, code in _CODES:
        if isinstance(error, kinds):
            return Refusal(code, str(error))
    traceback.print_exception(error)
    return Refusal(codes.INTERNAL, f"The env raised {type(error).__name__}: {error}")
