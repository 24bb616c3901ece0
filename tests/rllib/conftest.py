"""These tests have an environment of their own, since RLlib pins an older Gymnasium. See the Makefile."""

import os
import socket

import pytest


@pytest.fixture(scope="session")
def ray_cluster():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get(
        "RAY_USAGE_STATS_ENABLED"
    ) != "0":
        pytest.fail("Ray probes outside addresses. Run these tests through tests/isolated.sh.")
    import ray

    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 * 2**20)
    yield
    ray.shutdown()
