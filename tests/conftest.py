"""Fixtures that tests in several folders share."""

from tests.pool.ray_fixtures import ray_cluster, ray_only_in_isolation  # noqa: F401
