"""What a client that has only dm_env_rpc and MessagePack gets."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_adaptor
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1.error import DmEnvRpcError
from google.protobuf import any_pb2, wrappers_pb2

from deeprl_tasks import Unity, load_results, make
from tests.server.servers import ECHO, NOISE, connected, create, join, serving, settings


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with serving("CartPole-v1", ECHO, NOISE, "--log-dir", logs) as server:
        server.logs = logs
        yield server


@pytest.fixture
def client(server):
    with connected(server.address) as client:
        yield client


def send_bytes(client, payload):
    extension, answer = any_pb2.Any(), wrappers_pb2.BytesValue()
    extension.Pack(wrappers_pb2.BytesValue(value=payload))
    assert client.send(extension).Unpack(answer)
    return msgpack.unpackb(answer.value)


def call(client, name, **arguments):
    return send_bytes(client, msgpack.packb({"call": name, **arguments}))


@pytest.mark.parametrize("max_steps", [4, 500])
def test_the_packages_adaptor_plays_the_local_episodes(client, max_steps):
    specs = join(client, create(client, "CartPole-v1", seed=3, max_steps=max_steps))
    env, local = dm_env_adaptor.DmEnvAdaptor(client, specs), make("CartPole-v1", max_steps=max_steps)
    local.seed(3)
    for start in (env.reset, lambda: env.step({"action": 0})):
        np.testing.assert_array_equal(start().observation["observation"], local.reset())
        done = False
        while not done:
            step, (state, reward, done, info) = env.step({"action": 1}), local.step(1)
            np.testing.assert_array_equal(step.observation["observation"], state)
            assert (step.reward, step.last()) == (reward, done)
        assert step.discount == info["TimeLimit.truncated"] == (max_steps == 4)


def test_unity_is_a_client_too(server):
    world = {"name": "CartPole-v1", "max_steps": 2}
    with Unity(address=server.address, create_world_settings=world, seed_setting="seed") as task:
        local = make("CartPole-v1")
        assert (task.observation_space, task.action_space) == (local.observation_space, local.action_space)
        np.testing.assert_array_equal(task.reset(seed=5), local.reset(seed=5))
        task.step(0)
        assert task.step(0)[3]["TimeLimit.truncated"] is True


def test_nested_tensors_infos_and_goals(client):
    specs = join(client, create(client, ECHO), seed=1, observe_info=True, observe_goal=True)
    env, local = dm_env_adaptor.DmEnvAdaptor(client, specs), make(ECHO)
    env.reset()
    local.reset(seed=1)
    seen = env.step({"action": {"pair": {"0": -1, "1": [1, 4]}, "word": "cab"}}).observation
    assert seen["observation"]["pair"]["1"].tolist() == [1, 4] and seen["observation"]["word"] == "cab"
    assert seen["observation"]["half"].tolist() == [[0, 0], [0, 0]]
    assert json.loads(seen["info"]) == {"steps": 1, "mask": [True, False], "pair": [1, None]}
    assert json.loads(seen["goal"]) == local.env.unwrapped.goal.tolist()


def test_the_extension_covers_what_the_protocol_lacks(client, server):
    offers = call(client, "list")
    assert list(offers) == ["CartPole-v1", ECHO, NOISE]
    assert offers["CartPole-v1"]["options"] == {"max_steps": [{"min": 1, "max": 1_000_000}, None]}
    join(client, create(client, NOISE))
    assert call(client, "list") == offers
    assert call(client, "describe")["action_space"] == {
        "type": "Discrete",
        "n": 1,
        "start": 0,
        "dtype": "int64",
    }
    assert call(client, "sample_action") == {"$scalar": ["<i8", bytes(8)]}
    for recording in (False, True):
        if recording:
            call(client, "record", episodes="all")
        assert call(client, "reset") == [0, {}]
        assert [call(client, "step", action=0)[:3] for _ in range(3)][-1] == [3, 1.0, True]
    assert call(client, "render")["$array"][:2] == ["|u1", [32, 32, 3]]
    results = call(client, "results")
    assert (results["returns"], results["lengths"], results["average_return"]) == ([3, 3], [3, 3], 3)
    (video,) = call(client, "videos")
    data = call(client, "read_video", episode=video["episode"])
    assert len(data) == video["bytes"] and data[4:8] == b"ftyp"
    assert call(client, "read_video", episode=0, offset=len(data)) == b""
    call(client, "delete_video", episode=0)
    assert call(client, "videos") == []
    assert load_results(server.logs).by_game()["Noise"].returns.tolist()[-2:] == [3, 3]


def test_results_need_neither_a_recording_nor_a_log_dir():
    with serving("CartPole-v1") as server, connected(server.address) as client:
        env = dm_env_adaptor.DmEnvAdaptor(client, join(client, create(client, "CartPole-v1", max_steps=2)))
        for _ in range(8):
            env.step({"action": 0})
        env.reset()
        for _ in range(2):
            env.step({"action": 0})
        assert call(client, "results")["returns"] == [2, 2, 2]


def test_bad_calls_are_refused_and_the_world_goes_on(client):
    with pytest.raises(DmEnvRpcError, match="Join a world"):
        call(client, "render")
    join(client, create(client, "CartPole-v1"))
    with pytest.raises(DmEnvRpcError, match="reset"):
        call(client, "step", action=0)
    call(client, "reset")
    for bad, message in [
        ({"call": "close"}, "one of list, describe"),
        ([1], "Expected a map"),
        ({"call": "step"}, "action"),
        ({"call": "step", "action": 2}, "Discrete"),
        ({"call": "step", "action": "0"}, "Discrete"),
        ({"call": "step", "action": {"$array": ["|O", [1], bytes(8)]}}, "dtype"),
        ({"call": "step", "action": {"$array": ["<f4", [10**12], b""]}}, "reshape"),
        ({"call": "reset", "seed": -1}, "seed"),
        ({"call": "reset", "options": {"file": "notes.txt"}}, "no reset option"),
        ({"call": "record", "folder": "videos"}, "folder"),
        ({"call": "read_video", "episode": "../notes.txt"}, "has no video"),
    ]:
        with pytest.raises(DmEnvRpcError, match=message):
            send_bytes(client, msgpack.packb(bad))
    with pytest.raises(DmEnvRpcError, match="MessagePack"):
        send_bytes(client, b"\xc1")
    with pytest.raises(DmEnvRpcError, match="BytesValue"):
        client.send(any_pb2.Any(type_url="type.googleapis.com/other.Extension"))
    assert call(client, "step", action=0)[1] == 1


def test_a_huge_shape_is_refused_before_it_is_broadcast(client):
    huge = pb.Tensor(int64s={"array": [1]}, shape=[2**30, 2**30])
    with pytest.raises(DmEnvRpcError, match="one value"):
        client.send(pb.CreateWorldRequest(settings={**settings(name="CartPole-v1"), "max_steps": huge}))
    join(client, create(client, "CartPole-v1"))
    client.send(pb.StepRequest())
    with pytest.raises(DmEnvRpcError, match="shape"):
        client.send(pb.StepRequest(actions={1: huge}))


def test_a_message_that_is_no_request_is_refused(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        answers = channel.stream_stream("/dm_env_rpc.v1.Environment/Process")(iter([b"\xff\xff", b""]))
        assert [pb.EnvironmentResponse.FromString(answer).error.code for answer in answers] == [3, 3]


def test_a_world_has_one_agent_and_outlives_its_creator(client, server):
    with connected(server.address) as creator:
        world = create(creator, "CartPole-v1")
        join(client, world)
        for request in (pb.JoinWorldRequest, pb.DestroyWorldRequest):
            with pytest.raises(DmEnvRpcError, match="agent is in this world"):
                creator.send(request(world_name=world))
        client.send(pb.StepRequest())
    client.send(pb.ResetWorldRequest(world_name=world))
    assert client.send(pb.StepRequest()).state == pb.RUNNING


@pytest.mark.parametrize("request_kind", [pb.StepRequest, pb.LeaveWorldRequest])
def test_reset_world_waits_until_the_agent_has_stepped_or_left(client, server, request_kind):
    with ThreadPoolExecutor(1) as thread, connected(server.address) as creator:
        world = create(creator, "CartPole-v1")
        creator.send(pb.ResetWorldRequest(world_name=world))  # nobody has joined yet
        join(client, world)
        client.send(pb.StepRequest())
        reset = thread.submit(creator.send, pb.ResetWorldRequest(world_name=world))
        with pytest.raises(TimeoutError):
            reset.result(0.5)
        if request_kind is pb.StepRequest:
            # On a busy machine, the first steps may come before the reset.
            while client.send(pb.StepRequest()).state != pb.INTERRUPTED:
                assert not reset.done()
            assert reset.result(60) is not None and client.send(pb.StepRequest()).state == pb.RUNNING
        else:
            client.send(request_kind())
            assert reset.result(60) is not None
