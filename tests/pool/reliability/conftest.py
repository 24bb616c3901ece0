import os

import pytest

from tests.pool.reliability.faulty import Traps, Walk

#: Forks start fastest, so they stand for both kinds of process where the kind makes no difference.
WORKERS = {
    "inline": {"processes": 0},
    "fork": {"processes": 2, "start_method": "fork" if hasattr(os, "fork") else "spawn"},
    "spawn": {"processes": 2, "start_method": "spawn"},
}


def on_workers(*kinds):
    """A decorator that runs a test of ``walks`` on these kinds of worker."""
    return pytest.mark.parametrize("workers", kinds)


@pytest.fixture
def workers():
    return "fork"


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path / "traps")


@pytest.fixture
def walks(open_pool, workers, traps):
    """Opens a seeded pool of four ``Walk`` tasks: 0 and 1 in one process, 2 and 3 in another."""

    def open_walks(env=Walk, length=100, **settings):
        settings = {"seed": 0, "close_timeout": 3, **WORKERS[workers], **settings}
        return open_pool(lambda rank: env(rank, traps, length), 4, **settings)

    return open_walks
