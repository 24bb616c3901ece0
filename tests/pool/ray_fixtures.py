"""Ray for the tests. It probes outside addresses when it starts, so it may start only where there are none."""

import os
import socket

import pytest

#: Ray's CPUs are only a count, so this need not fit the machine.
CPUS = 4


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.fail("Ray probes outside addresses. Run these tests through tests/isolated.sh.", pytrace=False)


@pytest.fixture(autouse=True)
def ray_only_in_isolation(request):
    if request.node.get_closest_marker("ray"):
        require_isolation()


@pytest.fixture(scope="session")
def ray_cluster():
    """The caller's own connection, to one node. Tests that need another run in an interpreter of their own."""
    require_isolation()
    import ray

    ray.init("local", num_cpus=CPUS, num_gpus=1, resources={"arm": 2}, include_dashboard=False)
    yield
    ray.shutdown()
