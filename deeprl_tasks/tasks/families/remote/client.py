"""A connection to ``deeprl-tasks serve``: one world, and the extension's calls."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.rpc import values
from deeprl_tasks.tasks.rpc.addresses import checked_token, host_of, is_loopback
from deeprl_tasks.tasks.rpc.connection import CLOSE_TIMEOUT, CONNECT_WAIT, Connection, grpc
from deeprl_tasks.tasks.rpc.protocol import pb, tensors, unwrapped, wrapped


class Client:
    """The requests of one ``RemoteTask``: it creates a world on the server, and calls the task in it."""

    def __init__(
        self, address: str, tls: bool | str | os.PathLike[str], token: str | None, timeout: float | None
    ) -> None:
        if token is not None and not tls and not is_loopback(host_of(address)):
            raise ValueError(
                f"Without TLS, anybody on the way to {address} could read the token. Pass tls=True, or "
                "tls= with the path of the server's certificate."
            )
        token = None if token is None else checked_token(token)
        self._connection = Connection(address, timeout, _credentials(tls), token)
        self._encode = values.encoder()
        self._world: str | None = None

    def offers(self) -> dict[str, Any]:
        """The tasks that the server offers. As the first request, this waits briefly for the server."""
        fields = wrapped(self._encode({"call": "list"}))
        try:
            answer = self._connection.send_first(
                "extension", None, lambda spent: spent > CONNECT_WAIT, **fields
            )
        except (RuntimeError, ValueError) as error:
            if not self._connection.usable:
                raise
            raise RuntimeError(f"{error} If that is not `deeprl-tasks serve`, use Unity(address=).") from None
        offers: dict[str, Any] = values.decode(unwrapped(answer))
        return offers

    def enter(self, name: str | None, options: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """Create a world and join it. Returns its description."""
        settings = {key: _setting(key, value) for key, value in options.items()}
        offers = self.offers()
        if name is None and len(offers) == 1:
            [name] = offers
        settings["name"] = _setting("name", name)
        try:
            self._world = self._connection.send("create_world", timeout, settings=settings).world_name
        except ValueError as error:
            raise (error if name in offers else UnknownTask(error)) from None
        self._connection.send("join_world", world_name=self._world)
        description: dict[str, Any] = self.call("describe")
        self._connection.message_limit = description["max_message_bytes"]
        return description

    def call(self, name: str, /, **arguments: Any) -> Any:
        arguments["call"] = name
        return values.decode(
            unwrapped(self._connection.send("extension", **wrapped(self._encode(arguments))))
        )

    def close(self) -> None:
        """Destroy the world now. The server would do so itself, but only some time later."""
        try:
            if self._world is not None:
                with suppress(OSError, RuntimeError, ValueError):
                    self._connection.send("leave_world", CLOSE_TIMEOUT)
                    self._connection.send("destroy_world", CLOSE_TIMEOUT, world_name=self._world)
        finally:
            self._connection.close()


def _setting(key: str, value: Any) -> Any:
    try:
        return pb.Tensor() if value is None else tensors.pack_tensor(value)
    except (TypeError, ValueError):
        raise TypeError(f"{key} must be a number, a bool, a string or None, but is {value!r:.80}.") from None


def _credentials(tls: bool | str | os.PathLike[str]) -> Any:
    if not tls or tls is True:
        return grpc.ssl_channel_credentials() if tls else None
    path = Path(tls).expanduser()
    certificates = path.read_bytes()
    try:  # gRPC would only say that it cannot connect
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError(f"Expected a PEM certificate in {path}, but found none.") from None
    return grpc.ssl_channel_credentials(certificates)
