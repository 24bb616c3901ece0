"""A stand-in for a Unity player. It takes Unity's flags, and shares no code with the library.

By default it plays the reference game, with all its quirks. With --proper it keeps to the protocol.
It needs no numpy, so that it fits in a small container image.
"""

import argparse
import itertools
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc

INVALID_ARGUMENT, NOT_FOUND, FAILED_PRECONDITION = 3, 5, 9


class Refused(Exception):
    pass


def tensor(kind, values, shape=()):
    return pb.Tensor(shape=shape, **{kind: {"array": values}})


def first(settings, key, default):
    return (
        getattr(settings[key], settings[key].WhichOneof("payload")).array[0] if key in settings else default
    )


def only(settings, *known):
    for key in settings:
        if key not in known:
            said = json.dumps({"error": {"message": f"Unrecognized setting '{key}'", "line": 12}})
            raise Refused(INVALID_ARGUMENT, f"Request failed: {said}")


def spec(name, dtype, shape=(), kind=None, low=None, high=None):
    bounds = {"min": {kind: {"array": low}}, "max": {kind: {"array": high}}} if kind else {}
    return pb.TensorSpec(name=name, dtype=dtype, shape=shape, **bounds)


class ReferenceGame:
    """The pixel in row r from the top and column c is (r, c, frame, 255)."""

    def __init__(self, settings):
        only(settings, "seed")
        if "seed" in settings:
            seed = settings["seed"]
            if not seed.HasField("int32s") or list(seed.shape) != [81, 1, 2]:
                raise Refused(INVALID_ARGUMENT, "seed must be an int32 tile map")
        self.specs = pb.ActionObservationSpecs(
            actions={1: spec("paddle", pb.INT8, [1]), 2: spec("jump", pb.INT8, [1])},
            observations={
                1: spec("RGBA_INTERLEAVED", pb.UINT8, [4, 84, 84]),
                2: spec("reward", pb.FLOAT, [1]),
                3: spec("done", pb.BOOL, [1]),
            },
        )

    def join(self, settings):
        only(settings, "agent_pos_space", "object_pos_space", "max_steps")
        self.length = first(settings, "max_steps", 5)
        self.frame = None

    def reset(self, settings):
        only(settings)
        self.frame = None

    def step(self, actions):
        reward = 0
        if not actions or self.frame in (None, self.length):
            self.frame = 0
        else:
            if any(not t.HasField("int8s") or list(t.shape) != [1] for t in actions.values()):
                raise Refused(INVALID_ARGUMENT, "actions must be int8 of shape (1,)")
            self.frame += 1
            reward = actions[1].int8s.array[0] + 10 * actions[2].int8s.array[0]
        rows = (bytes((r, c, self.frame % 256, 255)) for r in reversed(range(84)) for c in range(84))
        return pb.RUNNING, {
            1: tensor("uint8s", b"".join(rows), [4, 84, 84]),
            2: tensor("floats", [reward], [1]),
            3: tensor("bools", [self.frame == self.length], [1]),
        }


class ProperGame:
    """Each frame pays 1 at a discount of a half. "stop" terminates, and frame 6 is interrupted."""

    def __init__(self, settings):
        only(settings, "side", "actions", "last_discount")
        self.last_discount = first(settings, "last_discount", None)
        self.side = first(settings, "side", 6)
        actions = {
            1: spec("move", pb.FLOAT, [2], "floats", [-1], [1]),
            2: spec("stop", pb.INT32, [], "int32s", [0], [1]),
            3: spec("gear", pb.INT32),
        }
        wanted = first(settings, "actions", "move stop").split()
        self.specs = pb.ActionObservationSpecs(
            actions={uid: action for uid, action in actions.items() if action.name in wanted},
            observations={
                1: spec("RGB_INTERLEAVED", pb.UINT8, [self.side, 8, 3]),
                2: spec("planes", pb.UINT8, [3, 2, 5]),
                3: spec("position", pb.FLOAT, [2]),
                4: spec("level", pb.INT64, [], "int64s", [1], [99]),
                5: spec("label", pb.STRING),
                6: spec("hits", pb.DOUBLE, [-1, 2]),
                7: spec("fog", pb.FLOAT, [2, 2]),
                8: spec("blob", pb.PROTO),
                9: spec("reward", pb.DOUBLE),
                10: spec("discount", pb.DOUBLE),
            },
        )
        self.level = 1

    def join(self, settings):
        only(settings)
        self.frame = None

    def reset(self, settings):
        only(settings, "level")
        self.level = first(settings, "level", self.level)
        self.frame = None

    def step(self, actions):
        state, move = pb.RUNNING, [0, 0]
        if self.frame is None:
            self.frame = 0
        else:
            move = list(actions[1].floats.array) if 1 in actions else move
            if len(move) != 2 or max(map(abs, move)) > 1:
                raise Refused(INVALID_ARGUMENT, "move must be two floats from -1 to 1")
            self.frame += 1
            if 2 in actions and actions[2].int32s.array[0]:
                state = pb.TERMINATED
            elif self.frame == 6:
                state = pb.INTERRUPTED
        discount = 0.0 if state == pb.TERMINATED else 0.5
        if state != pb.RUNNING and self.last_discount is not None:
            discount = self.last_discount
        rows = b"".join(bytes([r % 256]) * 24 for r in range(self.side))
        observations = {
            1: tensor("uint8s", rows, [self.side, 8, 3]),
            2: tensor("uint8s", bytes(range(30)), [3, 2, 5]),
            3: tensor("floats", move, [2]),
            4: tensor("int64s", [self.level]),
            5: tensor("strings", [f"frame {self.frame}"]),
            6: tensor("doubles", [1.0] * 2 * self.frame, [self.frame, 2]),
            7: tensor("floats", [0.25], [2, 2]),
            9: tensor("doubles", [1.0]),
            10: tensor("doubles", [discount]),
        }
        if state != pb.RUNNING:
            self.frame = None
        return state, observations


class Service(dm_env_rpc_pb2_grpc.EnvironmentServicer):
    def __init__(self, flags):
        self.flags = flags
        self.worlds, self.occupied = {}, set()
        self.names, self.streams = itertools.count(), itertools.count()

    def Process(self, requests, context):
        if next(self.streams) < self.flags.drop_streams:
            context.abort(grpc.StatusCode.UNAVAILABLE, "still loading")
        joined = []
        context.add_callback(lambda: self.occupied.difference_update(joined))
        for request in requests:
            kind = request.WhichOneof("payload")
            try:
                answer = self.answer(kind, getattr(request, kind), joined)
                note(self.flags, kind)
                yield pb.EnvironmentResponse(**{kind: answer})
            except Refused as refusal:
                yield pb.EnvironmentResponse(error={"code": refusal.args[0], "message": refusal.args[1]})

    def answer(self, kind, request, joined):
        if kind == self.flags.hang_on:
            threading.Event().wait()
        if kind == "create_world":
            name = f"world{next(self.names)}"
            self.worlds[name] = (ProperGame if self.flags.proper else ReferenceGame)(request.settings)
            return {"world_name": name}
        if kind == "leave_world":
            self.occupied.difference_update(joined)
            joined.clear()
            return {}
        name = request.world_name if kind in ("join_world", "destroy_world") else "".join(joined)
        if name not in self.worlds:
            raise Refused(NOT_FOUND, f"no world '{name}'")
        game = self.worlds[name]
        if kind == "destroy_world":
            if name in self.occupied:
                raise Refused(FAILED_PRECONDITION, "an agent is joined")
            del self.worlds[name]
            return {}
        if kind == "step":
            state, observations = game.step(request.actions)
            if game.frame == self.flags.crash_at:
                print("NullReferenceException in Update", flush=True)
                signal.raise_signal(signal.SIGSEGV)  # in this thread, so that no answer gets out first
            return {
                "state": state,
                "observations": {u: observations[u] for u in request.requested_observations},
            }
        if kind == "join_world":
            game.join(request.settings)
            joined.append(name)
            self.occupied.add(name)
        else:
            game.reset(request.settings)
            if self.flags.terse:
                return {}
        return {"specs": game.specs}


def note(flags, event, **details):
    if flags.journal:
        with open(flags.journal, "a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


def main():
    parser = argparse.ArgumentParser()
    for switch in ("-force-gfx-direct", "-noaudio", "--proper", "--deaf", "--stubborn", "--terse"):
        parser.add_argument(switch, action="store_true")
    for number in ("--Port", "--exit-with", "--chatter", "--drop-streams"):
        parser.add_argument(number, type=int, default=0)
    parser.add_argument("--TimeScale", type=float, required=True)
    parser.add_argument("--crash-at", type=int, default=-1)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--hang-on")
    parser.add_argument("--journal")
    flags = parser.parse_args()
    if flags.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("shader warning\n" * flags.chatter, f"Time scale {flags.TimeScale}", flush=True)
    note(flags, "start", argv=sys.argv[1:])
    if flags.exit_with:
        print("Failed to open a display", file=sys.stderr)
        sys.exit(flags.exit_with)
    if not flags.deaf:
        server = grpc.server(ThreadPoolExecutor(16))
        dm_env_rpc_pb2_grpc.add_EnvironmentServicer_to_server(Service(flags), server)
        port = server.add_insecure_port(f"{flags.host}:{flags.Port}")
        server.start()
        note(flags, "listening", port=port)
    while True:
        time.sleep(1)


if __name__ == "__main__":
    main()
