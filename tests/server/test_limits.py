"""What the operator offers and limits, and who gets in."""

import subprocess

import grpc
import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from grpc_health.v1 import health_pb2, health_pb2_grpc

from deeprl_tasks import RemoteTask
from deeprl_tasks.errors import UnknownTask
from tests.pool.reliability.watching import wait_until
from tests.server.servers import ECHO, FAULTY, HANDMADE, NOISE, connected, serving


@pytest.fixture(scope="module")
def server():
    offers = (
        "--allow",
        "length=1..9,20",
        "--allow-reset",
        "mode=easy,hard",
        "--allow-reset",
        "wind=0.0..1.0",
    )
    limits = ("--max-envs", 2, "--max-message-mib", 0.01, "--max-video-mib", 0.001)
    with serving(ECHO, NOISE, HANDMADE, "CartPole-v1", *offers, *limits) as server:
        yield server


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole", "tests.server.envs:Faulty", ""])
def test_only_offered_names_are_built(server, name):
    with pytest.raises(UnknownTask, match=r"This server has .*CartPole-v1"):
        RemoteTask(server.address, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 10}, "length must be an integer from 1 to 9 or 20, but is 10"),
        ({"length": 2.0}, "an integer"),
        ({"length": True}, "an integer"),
        ({"length": None}, "an integer"),
        ({"length": [1, 2]}, "one value"),
        ({"max_episode_steps": 5}, "no option 'max_episode_steps' here. It offers length"),
    ],
)
def test_only_offered_options_pass(server, options, message):
    with pytest.raises(ValueError, match=message):
        RemoteTask(server.address, ECHO, **options)


def test_offered_options_arrive(server):
    with RemoteTask(server.address, ECHO, length=1) as task:
        task.reset(options={"mode": "hard", "wind": np.float32(0.5)})
        assert task.reset_info == {"options": {"mode": "hard", "wind": 0.5}}
        for options in ({"mode": "other"}, {"wind": float("nan")}, {"map": "a.txt"}):
            with pytest.raises(ValueError, match=next(iter(options))):
                task.reset(options=options)
        assert task.step(task.sample_action())[2]


def test_fixed_options_are_not_offered_and_family_options_can_be_withheld():
    with serving("CartPole-v1", "max_steps=7") as server, RemoteTask(server.address, "CartPole-v1") as task:
        assert task.max_steps == 7
        assert RemoteTask.served(server.address)["CartPole-v1"]["options"] == {}
    with serving("CartPole-v1", "--no-family-options") as server:
        assert RemoteTask.served(server.address) == {"CartPole-v1": {"options": {}, "reset_options": {}}}


def test_the_number_of_envs_is_limited_and_a_place_is_free_after_a_close_or_a_failed_build(server):
    with RemoteTask(server.address, ECHO):
        with pytest.raises(ValueError, match="length"):
            RemoteTask(server.address, HANDMADE, length=1)
        with RemoteTask(server.address, ECHO), pytest.raises(RuntimeError, match="limit of 2 envs"):
            RemoteTask(server.address, ECHO)
        RemoteTask(server.address, ECHO).close()


def test_the_size_of_requests_is_limited(server):
    with RemoteTask(server.address, HANDMADE) as task:
        task.reset()
        with pytest.raises(ValueError, match="up to 10486 bytes"):
            task.step(np.zeros(2000))
        assert task.step(1)[0] == [1]
    with connected(server.address) as client, pytest.raises(grpc.RpcError) as caught:
        client.send(pb.JoinWorldRequest(world_name="x" * 20_000))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_videos_that_nobody_fetches_are_limited(server):
    with RemoteTask(server.address, NOISE) as task:
        task._client.call("record")
        task.reset()
        with pytest.raises(RuntimeError, match=r"limit of .* MiB"):
            for _ in range(4):
                if task.step(0)[2]:
                    task.reset()
        task.reset()
        assert task.step(0)[0] == 1


def test_the_number_of_clients_is_limited_and_a_health_check_needs_no_place_and_no_token():
    serving_now = health_pb2.HealthCheckResponse(status="SERVING")
    with (
        serving(ECHO, "--max-clients", 1, DEEPRL_TASKS_TOKEN="open-sesame") as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        watches = [health.Watch(health_pb2.HealthCheckRequest()) for _ in range(10)]
        assert [next(watch) for watch in watches] == [serving_now] * 10
        with RemoteTask(server.address, ECHO, token="open-sesame"):
            with pytest.raises(RuntimeError, match="one of its limits"):
                RemoteTask(server.address, ECHO, token="open-sesame")
            for service in ("", "dm_env_rpc.v1.Environment"):
                assert health.Check(health_pb2.HealthCheckRequest(service=service), 30) == serving_now
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                health.Check(health_pb2.HealthCheckRequest(service="other"), 30)
        wait_until(lambda: has_a_place(server.address, "open-sesame"))


def has_a_place(address, token):
    try:
        return bool(RemoteTask.served(address, token=token))
    except RuntimeError:
        return False


def test_a_name_is_needed_only_if_there_are_several_tasks(server):
    with pytest.raises(UnknownTask, match=f"This server has {ECHO}"):
        RemoteTask(server.address)
    with (
        serving("tests.tasks.test_registry:named_lake", "name=8x8") as lone,
        connected(lone.address) as client,
    ):
        assert client.send(pb.CreateWorldRequest()).world_name
        with RemoteTask(lone.address) as task:
            assert task.observation_space.n == 64


def test_a_reward_with_several_parts_is_explained():
    with serving("tests.pool.agents.envs:TwoGoals") as server, RemoteTask(server.address) as task:
        task.reset()
        with pytest.raises(ValueError, match="rewards with 2 parts"):
            task.step(0)


@pytest.mark.needs("openssl")
def test_tls_and_a_token(tmp_path, monkeypatch):
    monkeypatch.setattr("deeprl_tasks.tasks.rpc.connection.CONNECT_WAIT", 0)
    for name in ("own", "other"):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        files = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(f"{request} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    own = tmp_path / "own.pem"
    tls = ("--tls-cert", own, "--tls-key", tmp_path / "own.key")
    with serving(FAULTY, *tls, DEEPRL_TASKS_TOKEN="open-sesame") as server:
        with RemoteTask(server.address, FAULTY, tls=own, token="open-sesame\n") as task:
            task.reset()
            assert task.reset_info == {"token": None}
        for token in (None, "open"):
            with pytest.raises(PermissionError, match="token is missing or wrong"):
                RemoteTask(server.address, FAULTY, tls=own, token=token)
        for trusted in (False, tmp_path / "other.pem"):
            with pytest.raises(ConnectionError):
                RemoteTask(server.address, FAULTY, tls=trusted, token="open-sesame")
        with pytest.raises(ValueError, match="PEM certificate"):
            RemoteTask(server.address, FAULTY, tls=tmp_path / "own.key")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_file_may_be_saved_by_any_editor(tmp_path, encoding):
    (tmp_path / "token").write_text("open-sesame\r\n", encoding)
    with serving(ECHO, "--token-file", tmp_path / "token") as server:
        assert list(RemoteTask.served(server.address, token="open-sesame")) == [ECHO]
        with pytest.raises(PermissionError):
            RemoteTask.served(server.address)
