"""One client's stream: what it has joined, and where its requests go."""

import time
from contextlib import suppress
from typing import Any

from deeprl_tasks.server.responses import Refusal, parsed_request, serialised_response
from deeprl_tasks.server.world import EXTENSION, STEP, World
from deeprl_tasks.server.worlds import Worlds
from deeprl_tasks.tasks.rpc.protocol import codes, pb, unwrapped, wrapped

_CHECK_SECONDS = 0.005
# Longer calls are not decoded here, since that would hold up the other clients.
_LONGEST_LIST_CALL = 64


class Session:
    """Answers one client. Requests for the world that it has joined are passed on to that world."""

    def __init__(self, worlds: Worlds) -> None:
        self._worlds = worlds
        self._joined: World | None = None
        self._ended = False

    def answer(self, message: bytes) -> bytes:
        try:
            if self._joined is not None and message[:1] in (STEP, EXTENSION):
                return self._joined.ask(message)
            return self._dispatch(parsed_request(message), message)
        except Refusal as error:
            return error.response()

    def end(self) -> None:
        self._ended = True
        self._worlds.release(self, "creator", "agent")

    def _dispatch(self, request: Any, message: bytes) -> bytes:
        match kind := request.WhichOneof("payload"):
            case "create_world":
                world = self._worlds.create(request.create_world.settings, self)
                return serialised_response(create_world={"world_name": world.name})
            case "join_world":
                return self._join(request.join_world.world_name, message)
            case "reset_world":
                self._reset_world(request.reset_world, message)
            case "leave_world":
                self._leave()
            case "destroy_world":
                self._worlds.destroy(request.destroy_world.world_name)
            case None:
                raise Refusal(codes.INVALID_ARGUMENT, "The request is empty, or of an unknown kind.")
            case _ if self._joined is not None:
                return self._joined.ask(message)
            case "extension" if _asks_for_list(request.extension):
                return serialised_response(extension=wrapped(self._worlds.offers))
            case _:
                raise Refusal(codes.FAILED_PRECONDITION, f"Join a world before this {kind} request.")
        return serialised_response(**{kind: {}})

    def _join(self, name: str, message: bytes) -> bytes:
        if self._joined is not None:
            raise Refusal(codes.FAILED_PRECONDITION, "This connection is in a world. Leave that one first.")
        self._joined = self._worlds.join(name, self)
        try:
            return serialised_response(join_world=self._joined.ask_or_raise(message).join_world)
        except Refusal:
            self._leave()
            raise

    def _leave(self) -> None:
        self._joined = None
        self._worlds.release(self, "agent")

    def _reset_world(self, request: Any, message: bytes) -> None:
        world = self._worlds.find(request.world_name)
        if world is self._joined:  # the agent itself need not be told that its episode was interrupted
            message = pb.EnvironmentRequest(reset={"settings": request.settings}).SerializeToString()
        with world.busy:
            world.ask_or_raise(message)
            steps = world.steps
        # The protocol has any other connection wait until the agent has stepped, and so has been told.
        while world.holders.get("agent", self) is not self and world.steps == steps and not self._ended:
            time.sleep(_CHECK_SECONDS)


def _asks_for_list(extension: Any) -> bool:
    with suppress(ValueError):
        return len(extension.value) <= _LONGEST_LIST_CALL and bool(unwrapped(extension) == {"call": "list"})
    return False
