"""Hooks and fixtures that tests in several folders share."""

import gc
import inspect
import os
import signal
import sys

import pytest

from deeprl_tasks.common import notices
from tests.needs import (  # noqa: F401
    pytest_addoption,
    pytest_runtest_makereport,
    pytest_runtest_setup,
    pytest_terminal_summary,
)
from tests.pool.ray_fixtures import ray_cluster, ray_only_in_isolation, ray_sessions, two_nodes  # noqa: F401
from tests.sweeps import pytest_collection_modifyitems  # noqa: F401


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Comparing two envs makes thousands of tuples a step, which are no garbage.
    gc.set_threshold(50_000)
    # Idle threads of numpy and torch otherwise spin, in each of the thousands of processes that tests start.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True, scope="module")
def as_if_run_alone(request):
    """Keeps the rest of the suite from slowing down the tests of a file.

    Each collection of garbage would go through the millions of objects in the imported libraries. And each
    forked worker would watch the globals of every other test file, at several times the cost of its start.
    """
    gc.collect()
    gc.freeze()
    used = {request.module, *map(inspect.getmodule, vars(request.module).values())}
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("tests.") and ".test_" in name and module not in used:
                patch.delitem(sys.modules, name)
        yield


@pytest.fixture(autouse=True)
def no_notice_given_yet():
    """A process gives each notice once, so what a test hears would depend on the tests before it."""
    notices._given.clear()
