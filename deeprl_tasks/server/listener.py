"""The gRPC server: where it listens, whom it lets in, and how it stops."""

import hmac
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from deeprl_tasks.common.extras import require
from deeprl_tasks.server.offers import OptionRules
from deeprl_tasks.server.session import Session
from deeprl_tasks.server.world import Limits
from deeprl_tasks.server.worlds import Worlds
from deeprl_tasks.tasks.rpc.protocol import METHOD, SERVICE

grpc: Any = require("grpc", "remote")
health: Any = require("grpc_health.v1.health", "remote")
health_messages: Any = require("grpc_health.v1.health_pb2", "remote")
health_services: Any = require("grpc_health.v1.health_pb2_grpc", "remote")

# Threads beyond those of the clients, so that one client too many is refused at once.
_SPARE_THREADS = 4


class Server:
    """The gRPC server. It binds its port at once, and answers from ``start`` on.

    ``tls`` is a PEM key and certificate chain.
    """

    def __init__(
        self, host: str, port: int, limits: Limits, tls: tuple[bytes, bytes] | None, token: str | None
    ) -> None:
        self._limits = limits
        self._authorization = None if token is None else f"Bearer {token}".encode()
        self._places = threading.Semaphore(limits.clients)
        handler = {METHOD: grpc.stream_stream_rpc_method_handler(self._process)}
        self._grpc = grpc.server(
            ThreadPoolExecutor(limits.clients + _SPARE_THREADS),
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handler)],
            options=_options(limits),
        )
        _add_health_service(self._grpc)
        if ":" in host and not host.startswith("["):
            host = f"[{host}]"
        try:
            if tls is None:
                port = self._grpc.add_insecure_port(f"{host}:{port}")
            else:
                port = self._grpc.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([tls]))
        except RuntimeError:
            raise OSError(
                f"Cannot listen on {host}:{port}. Choose a port that is free, on an address of this machine."
            ) from None
        self.address = f"{host}:{port}"
        self._worlds = Worlds(limits)

    def start(self, names: Sequence[str], rules: OptionRules, log_dir: str | None) -> None:
        """Raises a ``Refusal`` if one of the tasks cannot be built."""
        self._worlds.offer(names, rules, log_dir)
        self._grpc.start()

    def close(self) -> None:
        # Streams last as long as their clients do, so there is nothing to wait for.
        stopped = self._grpc.stop(0)
        self._worlds.close()
        stopped.wait()

    def _process(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        if not self._is_authorized(context):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong")
        # gRPC's own limit would also turn away health checks, and a full server is still healthy.
        if not self._places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"It takes {self._limits.clients} clients")
        session = Session(self._worlds)
        # Clean up in a new thread: this one may be waiting for a hung env, and gRPC's must not block.
        context.add_callback(lambda: threading.Thread(target=session.end).start())
        try:
            yield from map(session.answer, requests)
        finally:
            self._places.release()
            session.end()

    def _is_authorized(self, context: Any) -> bool:
        given = dict(context.invocation_metadata()).get("authorization", "")
        return self._authorization is None or hmac.compare_digest(given.encode(), self._authorization)


def _add_health_service(server: Any) -> None:
    """For load balancers: ``server`` says SERVING, of itself and of its service, as long as it runs."""
    # These calls need no token, so they get threads of their own and cannot hold up a client.
    threads = ThreadPoolExecutor(4)
    servicer = health.HealthServicer(experimental_thread_pool=threads)
    servicer.Check = partial(servicer.Check)  # a bound method takes no attribute
    servicer.Check.experimental_thread_pool = threads
    servicer.set(SERVICE, health_messages.HealthCheckResponse.SERVING)
    health_services.add_HealthServicer_to_server(servicer, server)


def _options(limits: Limits) -> list[tuple[str, int]]:
    half = max(round(limits.keepalive * 500), 1)  # milliseconds until a ping, and then for its answer
    return [
        ("grpc.so_reuseport", 0),  # or a second server would silently take half the clients
        ("grpc.enable_channelz", 0),
        ("grpc.http2.bdp_probe", 0),  # requests are small, so measuring the bandwidth only costs pings
        ("grpc.max_receive_message_length", limits.message_bytes),
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),
    ]
