"""Measures a remote step next to a bare gRPC round trip, on loopback.

    python benchmarks/remote_latency.py [NAME] [--rounds N]

The bare round trip fetches as many bytes as a state has, on a stream to another Python process,
and parses nothing. Contenders take turns in short windows, since a machine's speed drifts.
"""

import argparse
import multiprocessing
import queue
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
from dm_env_rpc.v1 import connection, tensor_utils
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from deeprl_tasks import RemoteTask, make

WINDOW_SECONDS = 0.1
NO_PROXY = [("grpc.enable_http_proxy", 0)]
BARE = "bare gRPC round trip"


def serve_bare(parent, answer_size):
    answer = bytes(answer_size)
    handler = grpc.stream_stream_rpc_method_handler(lambda requests, _: (answer for _ in requests))
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("bare", {"trip": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    parent.poll(None)


def bare_round_trip(stack, answer_size):
    """Like the other contenders, a function that takes one step and returns its seconds."""
    context = multiprocessing.get_context("spawn")
    child, parent = context.Pipe()
    context.Process(target=serve_bare, args=(parent, answer_size), daemon=True).start()
    stack.enter_context(child)
    channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{child.recv()}", NO_PROXY))
    requests = queue.SimpleQueue()
    responses = channel.stream_stream("/bare/trip")(iter(requests.get, None))

    def step():
        start = time.perf_counter()
        requests.put(b"step")
        next(responses)
        return time.perf_counter() - start

    return step


def task_step(task):
    task.reset(seed=0)

    def step():
        action = task.sample_action()
        start = time.perf_counter()
        done = task.step(action)[2]
        seconds = time.perf_counter() - start
        if done:
            task.reset()
        return seconds

    return step


def protocol_step(stack, address, name, action):
    """The protocol's own Step, sent by the dm_env_rpc package, with the tensors unpacked."""
    client = connection.Connection(stack.enter_context(grpc.insecure_channel(address, NO_PROXY)))
    world = client.send(pb.CreateWorldRequest(settings={"name": tensor_utils.pack_tensor(name)})).world_name
    specs = client.send(pb.JoinWorldRequest(world_name=world)).specs
    uids = list(specs.observations)

    def step():
        start = time.perf_counter()
        request = pb.StepRequest(actions={1: tensor_utils.pack_tensor(action)}, requested_observations=uids)
        response = client.send(request)
        for tensor in response.observations.values():
            tensor_utils.unpack_tensor(tensor)
        seconds = time.perf_counter() - start
        if response.state != pb.RUNNING:
            client.send(pb.StepRequest())
        return seconds

    return step


def window(step):
    """The median seconds of a step."""
    end, seconds = time.perf_counter() + WINDOW_SECONDS, [step()]
    while time.perf_counter() < end:
        seconds.append(step())
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="CartPole-v1")
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        command = [sys.executable, "-m", "deeprl_tasks", "serve", arguments.name, "--port", "0"]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        address = (server.stdout.readline() or sys.exit(server.wait())).split()[-1]
        local = stack.enter_context(make(arguments.name))
        contenders = {
            BARE: bare_round_trip(stack, np.asarray(local.reset()).nbytes),
            "RemoteTask.step": task_step(stack.enter_context(RemoteTask(address, arguments.name))),
            "dm_env_rpc's Step": protocol_step(stack, address, arguments.name, local.sample_action()),
            "local step": task_step(local),
        }
        rounds = [{name: window(step) for name, step in contenders.items()} for _ in range(arguments.rounds)]

    print(f"{arguments.name:24}{'median':>10}   x bare (quartiles over {len(rounds)} rounds)")
    for name in contenders:
        low, middle, high = np.percentile([turn[name] / turn[BARE] for turn in rounds], [25, 50, 75])
        microseconds = 1e6 * statistics.median(turn[name] for turn in rounds)
        print(f"{name:24}{microseconds:7.0f} us   {middle:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
