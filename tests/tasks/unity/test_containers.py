"""The real Docker SDK against a stand-in engine. test_podman.py has a real one."""

import os
import signal
import subprocess
import tempfile
import threading

import pytest

from deeprl_tasks import ParallelizedTask, Unity
from deeprl_tasks.tasks.families.unity import players
from tests.pool.reliability.watching import wait_until
from tests.tasks.unity.engine import Engine


@pytest.fixture
def engine(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, Engine(f"{folder}/socket") as engine:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        for variable in ("DOCKER_CONFIG", "HOME"):  # away from the developer's own logins
            monkeypatch.setenv(variable, folder)
        threading.Thread(target=engine.serve_forever, args=(0.02,)).start()
        yield engine
        engine.shutdown()
        left = [container.remove() for container in engine.containers.values()]
        assert not left


def test_an_absent_image_is_pulled_once_and_published_on_loopback(engine, build):
    engine.registry["games/paddle:1"] = build("--drop-streams", "2").path
    for _ in range(2):
        with Unity(image="games/paddle:1", timescale=4) as task:
            (container,) = engine.containers.values()
            assert task.name == "paddle" and task.reset().shape == (84, 84, 4)
    assert engine.pulls == ["games/paddle:1"]
    assert container.config["Cmd"] == ["-noaudio", "--TimeScale", "4"]
    bindings = container.config["HostConfig"]["PortBindings"]
    assert bindings == {"30051/tcp": [{"HostIp": "127.0.0.1", "HostPort": ""}]}


def test_a_failed_pull_is_reported(engine):
    with pytest.raises(RuntimeError, match="Cannot pull nothing:1: manifest"):
        Unity(image="nothing:1")


def test_a_container_that_exits_is_reported_and_removed(engine, build):
    engine.images["game:1"] = build("--exit-with", "7").path
    with pytest.raises(ConnectionError, match=r"(?s)127\.0\.0\.1:\d+.*code 7.*Failed to open a display"):
        Unity(image="game:1")


def test_a_missing_engine_is_reported(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"{os.environ['DOCKER_HOST']}.absent")
    with pytest.raises(ConnectionError, match="DOCKER_HOST"):
        Unity(image="game:1")


def test_a_killed_worker_leaves_no_container(engine, build):
    engine.images["game:1"] = build().path
    with ParallelizedTask(lambda: Unity(image="game:1"), 1) as tasks:
        assert len(engine.containers) == 1
        os.kill(tasks.pids[0], signal.SIGKILL)
    wait_until(lambda: not engine.containers)


@pytest.mark.parametrize(
    "config",
    [
        {"Cmd": ["/bin/sh", "-c", "cd / && echo -x 2>&1;"]},
        {"Entrypoint": ["/bin/sh", "-c", "echo ${UNSET} -x"], "Cmd": ["ignored"]},
        {"Entrypoint": ["/bin/sh", "-c"], "Cmd": ["echo -x"]},
        {"Entrypoint": ["env"], "Cmd": ["/bin/sh", "-c", "echo -x"]},
        {"Entrypoint": ["echo"], "Cmd": ["-x"]},
    ],
)
def test_the_time_scale_reaches_the_player_in_every_form_of_command(config):
    start = {"entrypoint": config.get("Entrypoint", []), **players._start_command(config, "4")}
    assert subprocess.check_output(start["entrypoint"] + start["command"]) == b"-x --TimeScale 4\n"


def test_a_script_whose_last_command_may_not_be_the_player_gets_a_notice(caplog):
    command = ["/bin/sh", "-c", "game | tee log"]
    assert players._start_command({"Cmd": command}, "4") == {"command": command}
    assert "timescale" in caplog.text
