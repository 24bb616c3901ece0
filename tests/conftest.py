"""Hooks and fixtures that tests in several folders share."""

import gc
import signal

import pytest

from deeprl_tasks.common import notices
from tests.needs import (  # noqa: F401
    pytest_addoption,
    pytest_runtest_makereport,
    pytest_runtest_setup,
    pytest_terminal_summary,
)
from tests.pool.ray_fixtures import ray_cluster, ray_only_in_isolation, ray_sessions, two_nodes  # noqa: F401


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # The imported libraries hold millions of objects, which each collection of garbage would go through.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_notice_given_yet():
    """A process gives each notice once, so what a test hears would depend on the tests before it."""
    notices._given.clear()
