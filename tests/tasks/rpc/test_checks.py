"""``check_task`` on the tasks that speak gRPC."""

from functools import partial

import pytest

from deeprl_tasks import RemoteTask, Unity
from tests.server.servers import serving
from tests.tasks.unity.conftest import Build
from tests.testing.test_checks import statuses


@pytest.mark.slow
def test_no_false_alarm_on_a_remote_task():
    with serving("CartPole-v1") as server:
        assert set(statuses(partial(RemoteTask, server.address, "CartPole-v1"), strict=True).values()) == {
            "passed"
        }


@pytest.mark.slow
def test_no_false_alarm_on_unity(tmp_path):
    build = Build(tmp_path / "build", ["--proper"])
    assert set(statuses(partial(Unity, build.path), strict=True).values()) == {"passed"}
