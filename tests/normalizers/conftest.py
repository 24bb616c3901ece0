import pytest

from deeprl_tasks import ParallelizedTask


@pytest.fixture
def pool():
    pools = []

    def start(task_fn="CartPole-v1", count=3, processes=0, seed=0, **settings):
        pools.append(ParallelizedTask(task_fn, count, processes=processes, seed=seed, **settings))
        return pools[-1]

    yield start
    for each in pools:
        each.close()
