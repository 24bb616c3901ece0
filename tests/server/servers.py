"""``deeprl-tasks serve`` as a real process, and the dm_env_rpc package's own client."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import grpc
from dm_env_rpc.v1 import connection, tensor_utils
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

ROOT = Path(__file__).parents[2]
ECHO, FAULTY, NOISE, HANDMADE = (
    f"tests.server.envs:{name}" for name in ("Echo", "Faulty", "Noise", "Handmade")
)


@contextmanager
def serving(*arguments, **variables):
    """The server's process, with its ``address`` and its temporary ``folder``."""
    command = [sys.executable, "-m", "deeprl_tasks", "serve", *map(str, arguments), "--port", "0", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TMPDIR": folder, "SDL_VIDEODRIVER": "dummy", **variables}
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                announcement = "".join(iter(lambda: server.stdout.readline() or "}\n", "}\n")) + "}"
                server.address, server.folder = json.loads(announcement)["address"], Path(folder)
                yield server
            finally:
                server.terminate()


@contextmanager
def connected(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield connection.Connection(channel)


def settings(**values):
    return {key: tensor_utils.pack_tensor(value) for key, value in values.items()}


def create(client, name, **values):
    return client.send(pb.CreateWorldRequest(settings=settings(name=name, **values))).world_name


def join(client, world, **values):
    return client.send(pb.JoinWorldRequest(world_name=world, settings=settings(**values))).specs
