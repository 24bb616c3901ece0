"""Fixtures that tests in several folders share."""

from tests.pool.ray_fixtures import ray_cluster, ray_only_in_isolation, ray_sessions, two_nodes  # noqa: F401
