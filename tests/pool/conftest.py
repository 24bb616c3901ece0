"""One list of transports drives the pool's tests."""

import os
from contextlib import ExitStack

import pytest

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.transports import channel

#: What each transport adds to the arguments of ``ParallelizedTask``.
TRANSPORTS = {
    "inline": {"processes": 0},
    "one-pipe": {"processes": 1},
    "pipes": {"processes": 2},
    "fork": {"processes": 3, "start_method": "fork"},
    "ray": {"processes": 2, "backend": "ray"},
    # Without the C extension: as on macOS, and as on Windows, which only tests that ask for it get.
    "python": {"processes": 2, "start_method": "fork"},
    "sockets": {"processes": 2},
}


def _params(names):
    names = [name for name in names if hasattr(os, "fork") or "start_method" not in TRANSPORTS[name]]
    return [pytest.param(name, marks=[pytest.mark.ray] if name == "ray" else []) for name in names]


def on_transports(*names):
    """A decorator that runs a test of ``make_pool`` on these transports only."""
    return pytest.mark.parametrize("transport", _params(names))


@pytest.fixture(params=_params(name for name in TRANSPORTS if name != "sockets"))
def transport(request):
    return request.param


@pytest.fixture
def open_pool():
    """``ParallelizedTask``, closed when the test ends."""
    with ExitStack() as pools:
        yield lambda *args, **kwargs: pools.enter_context(ParallelizedTask(*args, **kwargs))


@pytest.fixture
def make_pool(transport, request, monkeypatch):
    """``open_pool`` on each transport in turn."""
    if transport == "ray":
        request.getfixturevalue("ray_cluster")
    if transport in ("python", "sockets"):
        monkeypatch.setenv(compiled.VARIABLE, "0")
        monkeypatch.setattr(channel, "USE_SOCKETS", transport == "sockets")
    # Requested last, so that the pools close before what they stand on goes away.
    open_pool = request.getfixturevalue("open_pool")
    return lambda *args, **kwargs: open_pool(*args, **(TRANSPORTS[transport] | kwargs))
