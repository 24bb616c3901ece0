"""A dm_env_rpc stream on which every request has a deadline and every failure a readable error."""

import json
import math
import os
import queue
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.rpc.addresses import host_of, is_loopback
from deeprl_tasks.tasks.rpc.protocol import CALLERS_FAULTS, METHOD, SERVICE, codes, pb
from deeprl_tasks.tasks.rpc.watchdog import Watchdog

grpc: Any = require("grpc", "remote")

#: How long a server that should be running already may refuse connections, in seconds.
CONNECT_WAIT = 5.0
#: The most that any one request may add to a close, in seconds.
CLOSE_TIMEOUT = 5.0
#: What a request may raise.
FAILURES = (OSError, RuntimeError, ValueError)

_RETRY_PAUSE = 0.05


class Connection:
    """One stream to a server, opened by the first request, and the world that it has created there.

    A refusal raises ``ValueError`` if the request was at fault, else ``RuntimeError``, and the stream
    goes on. ``TimeoutError``, ``ConnectionError`` and ``PermissionError`` end it.
    """

    def __init__(
        self, address: str, timeout: float | None, credentials: Any = None, token: str | None = None
    ) -> None:
        self.address = address
        #: The bytes that the server takes in one request. It would end the stream at a larger one.
        self.message_limit = math.inf
        #: The name of the world, until it is destroyed.
        self.world: str | None = None
        self._timeout = timeout or math.inf
        self._credentials = credentials
        self._metadata = () if token is None else (("authorization", f"Bearer {token}"),)
        self._options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", int(not is_loopback(host_of(address)))),
            # A shared subchannel would carry its back-off over to the next attempt.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_channelz", 0),
        ]
        self._pid = os.getpid()
        self._channel: Any = None
        self._ended: str | None = None

    @property
    def usable(self) -> bool:
        return self._ended is None and self._pid == os.getpid()

    def send(self, kind: str, timeout: float | None = None, /, **fields: Any) -> Any:
        """Send the request called ``kind``, such as "join_world", and return the server's response.

        ``timeout`` replaces the connection's own for this request.
        """
        request = pb.EnvironmentRequest(**{kind: fields}).SerializeToString()
        if len(request) > self.message_limit:
            raise ValueError(
                f"The server takes requests of up to {self.message_limit} bytes, but this one has "
                f"{len(request)}. Its operator can raise --max-message-mib."
            )
        if not self.usable:
            reason = self._ended or "it does not survive a fork. Build the task in the process that uses it"
            raise ConnectionError(f"The connection to {self.address} is closed: {reason}.")
        if self._channel is None:
            self._open()
        timeout = timeout or self._timeout
        self._watchdog.arm(timeout)
        try:
            self._requests.put(request)
            answer: bytes = next(self._responses)
        except (grpc.RpcError, StopIteration) as error:
            failure = self._stream_failure(error, kind, timeout)
            self._end(f"an earlier request failed. {failure}".rstrip("."))
            raise failure from None
        except BaseException:
            # The answer is still on its way, and would be taken for that of the next request.
            self._end("a request was interrupted. Build the task again")
            raise
        self._watchdog.disarm()
        response = pb.EnvironmentResponse.FromString(answer)
        found = response.WhichOneof("payload")
        if found == kind:
            return getattr(response, kind)
        if found == "error":
            raise self._refusal(response.error)
        self._end("the server broke the protocol")
        raise ConnectionError(f"Expected {self.address} to answer {kind}, but it answered {found}.")

    def send_first(self, kind: str, timeout: float | None = None, /, **fields: Any) -> Any:
        """``send``, on fresh streams until one gets through or there is no more hope.

        A channel that looks ready proves nothing: a container's port accepts before its player does.
        """
        started, limit = time.monotonic(), timeout or self._timeout
        waited = 0.0
        while True:
            try:
                return self.send(kind, limit - waited, **fields)
            except TimeoutError:
                raise self._too_late(kind, limit) from None
            except ConnectionError as error:
                time.sleep(_RETRY_PAUSE)
                waited = time.monotonic() - started
                if waited >= limit or self._is_hopeless(waited):
                    raise ConnectionError(f"{error} Gave up after {waited:.1f} s.") from None
                self._ended = None

    def join(self, world: str, settings: Mapping[str, Any], timeout: float) -> Any:
        """Join a world that this connection has created, and return its specs. ``close`` destroys it."""
        self.world = world
        return self.send("join_world", timeout, world_name=world, settings=settings).specs

    def close(self) -> None:
        timeout = min(self._timeout, CLOSE_TIMEOUT)
        try:
            if self.world is not None and self.usable:
                with suppress(*FAILURES):
                    self.send("leave_world", timeout)
                with suppress(*FAILURES):
                    self.send("destroy_world", timeout, world_name=self.world)
                    self.world = None
        finally:
            self._end("the task was closed")

    def _is_hopeless(self, waited: float) -> bool:
        return waited > CONNECT_WAIT

    def _end(self, reason: str) -> None:
        if self.usable and self._channel is not None:
            self._watchdog.stop()
            self._requests.put(None)
            self._channel.close()
            self._channel = None
        self._ended = self._ended or reason

    def _open(self) -> None:
        # Name the scheme, or gRPC would take a host called "unix" for the scheme of Unix sockets.
        target = f"dns:///{self.address}"
        if self._credentials is None:
            self._channel = grpc.insecure_channel(target, self._options)
        else:
            self._channel = grpc.secure_channel(target, self._credentials, self._options)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        process = self._channel.stream_stream(f"/{SERVICE}/{METHOD}")
        self._responses = process(iter(self._requests.get, None), metadata=self._metadata)
        self._watchdog = Watchdog(self._timeout, self._responses.cancel)

    def _stream_failure(self, error: Any, kind: str, timeout: float) -> Exception:
        if self._watchdog.expired:
            return self._too_late(kind, timeout)
        if isinstance(error, StopIteration):
            return ConnectionError(f"{self.address} ended the stream without answering the {kind} request.")
        code, details = error.code(), _readable(error.details() or "").rstrip(".")
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return PermissionError(f"{self.address} refused the connection: {details}.")
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return RuntimeError(f"{self.address} is at one of its limits: {details}.")
        return ConnectionError(f"No answer from {self.address} ({code.name}: {details}).")

    def _too_late(self, kind: str, timeout: float) -> TimeoutError:
        return TimeoutError(f"{self.address} did not answer the {kind} request within {timeout:.1f} s.")

    def _refusal(self, status: Any) -> Exception:
        kind = ValueError if status.code in CALLERS_FAULTS else RuntimeError
        code = codes.Code.Name(status.code) if status.code in codes.Code.values() else status.code
        return kind(f"{self.address} answered {code}: {_readable(status.message)}")


def _readable(message: str) -> str:
    """``message``, with any JSON object inside it replaced by that object's own message."""
    start = message.find('{"')
    if start < 0:
        start = message.find("{")
    with suppress(ValueError, RecursionError):
        found, end = json.JSONDecoder().raw_decode(message, max(start, 0))
        if isinstance(found, dict) and found:
            return f"{message[:start]}{'; '.join(_statements(found))}{message[end:]}"
    return message


def _statements(fields: dict[str, Any]) -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _statements(value)
        else:
            yield str(value) if key.lower() in ("message", "error") else f"{key}: {value}"
