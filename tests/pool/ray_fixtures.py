"""Ray for the tests. It probes outside addresses when it starts, so it starts only where there are none."""

import os
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.pool.reliability.watching import wait_until

#: Ray's CPUs are only a count, so this need not fit the machine.
CPUS = 4
# Ray lowers its workers' priority, so that they would starve beside other tests.
_USUAL_PRIORITY = {"worker_niceness": 0}
# Ray's own settings take 20 s to call a killed node dead.
_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
}


def require_isolation():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.fail("Ray probes outside addresses. Run these tests through tests/isolated.sh.", pytrace=False)


@pytest.fixture(autouse=True)
def ray_only_in_isolation(request):
    if request.node.get_closest_marker("ray"):
        require_isolation()


def wait_for_an_idle_cluster():
    """Ray frees the last test's actors in the background, and a pool takes only the room that it finds."""
    import ray

    def is_idle():
        free, total = ray.available_resources(), ray.cluster_resources()
        return all(free.get(name) == total.get(name) for name in ("CPU", "GPU", "arm"))

    wait_until(is_idle)


class TwoNodes:
    """A head and a second node, with a CPU each."""

    def __init__(self, cleanup):
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        cleanup.callback(self._cluster.shutdown)
        self._cluster.add_node(include_dashboard=False, _system_config=_USUAL_PRIORITY | _QUICK_HEALTH_CHECKS)
        self._cluster.connect()
        self.second = None

    def add_second(self):
        if self.second is None:
            self.second = self._cluster.add_node()
            self._cluster.wait_for_nodes()

    def kill_second(self):
        """All its processes at once, as when a machine loses power."""
        node, self.second = self.second, None
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


class Sessions:
    """A process has one connection to Ray. It is kept for as long as the tests want the same kind."""

    def __init__(self):
        self._cleanup = ExitStack()
        self._kind = self._cluster = None

    def connect(self, kind):
        require_isolation()
        if kind is not self._kind:
            self.close()
            self._cluster, self._kind = kind(self._cleanup), kind
        return self._cluster

    def close(self):
        if self._kind is not None:
            import ray

            ray.shutdown()
        self._kind = None
        self._cleanup.close()


def _one_node(cleanup):
    import ray

    ray.init(
        "local",
        num_cpus=CPUS,
        num_gpus=1,
        resources={"arm": 2},
        include_dashboard=False,
        _system_config=_USUAL_PRIORITY,
    )


@pytest.fixture(scope="session")
def ray_sessions():
    sessions = Sessions()
    yield sessions
    sessions.close()


@pytest.fixture
def ray_cluster(ray_sessions):
    """The caller's own connection to one node, which lasts from test to test."""
    ray_sessions.connect(_one_node)


@pytest.fixture
def two_nodes(ray_sessions):
    cluster = ray_sessions.connect(TwoNodes)
    cluster.add_second()
    wait_for_an_idle_cluster()
    return cluster
