"""One client's stream: what it has joined, and where its requests go."""

from typing import Any

from deeprl_tasks.server.catalogue import Catalogue
from deeprl_tasks.server.responses import Refusal, parsed_request, serialised_response
from deeprl_tasks.server.world import World
from deeprl_tasks.server.worlds import Worlds
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.protocol import codes, pb, unwrapped, wrapped

# A request's first byte says which kind it is.
_STEP, _EXTENSION = (
    pb.EnvironmentRequest(**{kind: {}}).SerializeToString()[:1] for kind in ("step", "extension")
)
_CHECK_SECONDS = 0.1
# Longer calls are not decoded here, since that would hold up the other clients.
_LONGEST_LIST_CALL = 64


class Session:
    """Answers one client. Requests for the world that it has joined are passed on to that world."""

    def __init__(self, catalogue: Catalogue, worlds: Worlds) -> None:
        self._catalogue, self._worlds = catalogue, worlds
        self._joined: World | None = None
        self._ended = False

    def answer(self, message: bytes) -> bytes:
        try:
            if self._joined is not None and message[:1] == _STEP:
                return self._joined.ask_as_agent(message)
            if self._joined is not None and message[:1] == _EXTENSION:
                return self._joined.ask(message)
            return self._dispatch(parsed_request(message), message)
        except Refusal as error:
            return error.response()

    def end(self) -> None:
        self._ended = True
        self._worlds.forget(self)

    def _dispatch(self, request: Any, message: bytes) -> bytes:
        match kind := request.WhichOneof("payload"):
            case "create_world":
                world = self._catalogue.create(request.create_world.settings, self)
                return serialised_response(create_world={"world_name": world.name})
            case "join_world":
                return self._join(request.join_world.world_name, message)
            case "reset_world":
                return self._reset_world(request.reset_world, message)
            case "leave_world":
                self._leave()
            case "destroy_world":
                self._worlds.destroy(request.destroy_world.world_name)
            case None:
                raise Refusal(codes.INVALID_ARGUMENT, "The request is empty, or of an unknown kind.")
            case _ if self._joined is not None:
                return self._joined.ask(message)
            case "extension" if _asks_for_list(request.extension):
                return serialised_response(extension=wrapped(values.encoder()(self._catalogue.offers)))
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
        world, self._joined = self._joined, None
        if world is not None:
            world.release_waiting()
            self._worlds.leave(world)

    def _reset_world(self, request: Any, message: bytes) -> bytes:
        world = self._worlds.find(request.world_name)
        if world is not self._joined:
            # The protocol has this wait until the agent has stepped, and so has been told.
            told = world.interrupt(message)
            while self._worlds.has_agent(world) and not self._ended and not told.wait(_CHECK_SECONDS):
                pass
        else:
            # The agent itself need not be told that its episode was interrupted.
            reset = pb.EnvironmentRequest(reset={"settings": request.settings})
            world.ask_or_raise(reset.SerializeToString())
        return serialised_response(reset_world={})


def _asks_for_list(extension: Any) -> bool:
    if len(extension.value) > _LONGEST_LIST_CALL:
        return False
    try:
        call = values.decode(unwrapped(extension))
    except ValueError:
        return False
    return isinstance(call, dict) and call.keys() == {"call"} and str(call["call"]) == "list"
