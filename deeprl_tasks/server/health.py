"""gRPC's standard health service, which load balancers and container platforms ask."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.rpc.protocol import SERVICE

health: Any = require("grpc_health.v1.health", "remote")
messages: Any = require("grpc_health.v1.health_pb2", "remote")
services: Any = require("grpc_health.v1.health_pb2_grpc", "remote")


def add_health_service(server: Any) -> None:
    """Have ``server`` say SERVING, for itself and for the environment service, as long as it runs."""
    # These calls need no token, so they get threads of their own and cannot hold up a client.
    threads = ThreadPoolExecutor(4)
    servicer = health.HealthServicer(experimental_thread_pool=threads)
    servicer.Check = partial(servicer.Check)  # a bound method takes no attribute
    servicer.Check.experimental_thread_pool = threads
    servicer.set(SERVICE, messages.HealthCheckResponse.SERVING)
    services.add_HealthServicer_to_server(servicer, server)
