"""A connection to ``deeprl-tasks serve``: one world, and the extension's calls."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.rpc.addresses import checked_token, host_of, is_loopback
from deeprl_tasks.tasks.rpc.connection import Connection, grpc
from deeprl_tasks.tasks.rpc.protocol import pb, tensors, unwrapped, wrapped


class Client(Connection):
    """The requests of one ``RemoteTask``: it creates a world on the server, and calls the task in it."""

    def __init__(
        self, address: str, tls: bool | str | os.PathLike[str], token: str | None, timeout: float | None
    ) -> None:
        if token is not None and not tls and not is_loopback(host_of(address)):
            raise ValueError(
                f"Without TLS, anybody on the way to {address} could read the token. Pass tls=True, or "
                "tls= with the path of the server's certificate."
            )
        super().__init__(address, timeout, _credentials(tls), None if token is None else checked_token(token))

    def offers(self) -> dict[str, Any]:
        """The tasks that the server offers. As the first request, this waits briefly for the server."""
        try:
            return dict(unwrapped(self.send_first("extension", **wrapped({"call": "list"}))))
        except (RuntimeError, ValueError) as error:
            if not self.usable:
                raise
            raise RuntimeError(f"{error} If that is not `deeprl-tasks serve`, use Unity(address=).") from None

    def enter(self, name: str | None, options: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """Create a world and join it. Returns its description."""
        settings = {key: _setting(key, value) for key, value in {**options, "name": name}.items()}
        offers = self.offers()
        try:
            world = self.send("create_world", timeout, settings=settings).world_name
        except ValueError as error:
            is_offered = name in offers or (name is None and len(offers) == 1)
            raise (error if is_offered else UnknownTask(error)) from None
        self.join(world, {}, timeout)
        description: dict[str, Any] = self.call("describe")
        self.message_limit = description["max_message_bytes"]
        return description

    def call(self, name: str, /, **arguments: Any) -> Any:
        return unwrapped(self.send("extension", **wrapped({"call": name, **arguments})))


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
