"""The dm_env_rpc package's own suites, on discrete, continuous, pixel and nested tasks."""

import pytest
from dm_env_rpc.v1 import compliance
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from tests.server.servers import ECHO, connected, create, join, serving, settings

NAMES = ("CartPole-v1", "Pendulum-v1", "Pong", ECHO)


@pytest.fixture(scope="module")
def address():
    with serving(*NAMES) as server:
        yield server.address


@pytest.fixture(scope="module")
def worlds(address):
    """Tests share these, each through its own connection, since a world takes a while to build."""
    with connected(address) as creator:
        yield {name: create(creator, name) for name in NAMES}


class Connected:
    name = "CartPole-v1"
    connection = world_name = None

    @pytest.fixture(autouse=True)
    def connect(self, address, worlds):
        with connected(address) as self.connection:
            self.world_name = worlds[self.name]
            yield
            self.connection.send(pb.LeaveWorldRequest())


class TestCreateDestroyWorld(Connected, compliance.CreateDestroyWorld):
    required_world_settings = settings(name="CartPole-v1")
    invalid_world_settings = settings(unknown=1, max_steps=0, seed="a", log_dir="logs")
    has_multiple_world_support = True


class TestJoinLeaveWorld(Connected, compliance.JoinLeaveWorld):
    invalid_join_settings = settings(unknown=1, observe_info=2, seed=-1)


class TestJoinLeaveNested(TestJoinLeaveWorld):
    name = ECHO


class TestReset(Connected, compliance.Reset):
    def join_world(self):
        return join(self.connection, self.world_name)


class TestResetWorld(Connected, compliance.ResetWorld):
    pass


class TestStep(Connected, compliance.Step):
    specs = None

    def setUp(self):
        super().setUp()
        self.specs = join(self.connection, self.world_name, observe_info=True, observe_goal=True)


class TestStepContinuous(TestStep):
    name = "Pendulum-v1"


class TestStepPixels(TestStep):
    name = "Pong"


class TestStepNested(TestStep):
    name = ECHO
