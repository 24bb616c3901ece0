import pytest

from deeprl_tasks.testing import runners


@pytest.fixture
def without_workers(monkeypatch):
    """Has the lone task played in this process, which is much faster. Skip the search for leaks with it."""
    monkeypatch.setattr(runners, "in_a_worker", runners.in_this_process)
