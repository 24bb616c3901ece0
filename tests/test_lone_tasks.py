"""Tasks outside a pool, where they are evaluated, or normalised and made by name."""

import numpy as np
import pytest

from deeprl_tasks import Actor, MultiTask, ParallelizedTask, evaluate, load_results, make
from deeprl_tasks.normalizers import RunningStatsNormalizer, normalize
from tests import faulty

AGENTS = "tests.pool.agents.envs"


class FirstLegal(Actor):
    """Notes what it sees, and takes each agent's first legal action."""

    def __init__(self, default):
        self.default, self.log = default, []

    def act(self, seen, memory):
        self.log.append(repr(seen))
        if seen.action_mask is not None:
            return seen.action_mask.argmax(axis=-1), None
        return np.full(seen.acting.shape, self.default), None


def two_walks():
    return MultiTask({"short": lambda: faulty.Walk(2), "long": faulty.Walk})


def normalized_walk():
    return normalize(make("tests.faulty:Walk"), states=RunningStatsNormalizer())


@pytest.mark.parametrize("name", [f"{AGENTS}:Relay", f"{AGENTS}:connect_four", f"{__name__}:two_walks"])
def test_a_lone_task_with_several_agents_is_evaluated_as_in_a_pool(name):
    alone, pooled = FirstLegal(1), FirstLegal(1)
    with make(name) as task, ParallelizedTask(name, 1, processes=0) as tasks:
        found, expected = evaluate(task, alone, 3, seed=5), evaluate(tasks, pooled, 3, seed=[5])
        assert len(task.episode_results()) == 0
    assert alone.log == pooled.log
    frames = [results.to_frame().drop(columns="t") for results in (found, expected)]
    assert frames[0].round(9).equals(frames[1].round(9))


def test_a_normalised_task_that_is_made_by_name_logs_its_episodes(tmp_path):
    with make(f"{__name__}:normalized_walk", tmp_path) as task:
        task.reset()
        for _ in range(12):
            task.step(1)
    assert load_results(tmp_path).returns.tolist() == [12]


def test_a_normalised_task_that_is_made_by_name_is_saved_with_its_statistics(tmp_path):
    def build(log_dir):
        return make(f"{__name__}:normalized_walk", log_dir)

    with ParallelizedTask(build, 1, tmp_path, processes=0, seed=0) as tasks:
        tasks.reset()
        for _ in range(15):
            tasks.step([1])
        saved, expected = tasks.state_dict(), tasks.step([1])[0]
        tasks.load_state_dict(saved)
        assert np.array_equal(tasks.step([1])[0], expected)
    assert load_results(tmp_path).returns.tolist() == [12]
