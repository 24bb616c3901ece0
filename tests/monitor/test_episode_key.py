"""An env that uses ``info["episode"]`` for something of its own."""

import numpy as np
import pytest

from deeprl_tasks import GymTask, ParallelizedTask, evaluate, load_results
from deeprl_tasks.adapters import to_gymnasium
from deeprl_tasks.monitor.recorder import reported_episode
from tests.adapters.envs import Counter, Lives

NO_RECORDS = [
    7,
    None,
    "pilot",
    {"r": 1.0},
    {"r": "right", "l": "left"},
    {"r": [1, 2], "l": 3},
    {"r": 1, "l": 0.5},
]


def numbered(env_class, value, *arguments):
    class Numbered(env_class):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, {**info, "episode": value}

    return Numbered(*arguments)


@pytest.mark.parametrize("value", NO_RECORDS, ids=str)
def test_it_moves_aside_for_the_record(tmp_path, value):
    task = GymTask(numbered(Counter, value, 1), tmp_path)
    task.reset()
    with ParallelizedTask(lambda: numbered(Counter, value, 1), 1, tmp_path, processes=0) as tasks:
        tasks.reset()
        infos = [task.step(0)[3], tasks.step([0])[3][0]]
    assert [(reported_episode(info), info["env_episode"]) for info in infos] == [((3, 1), value)] * 2
    assert load_results(tmp_path).returns.tolist() == [3, 3]


def test_a_record_of_the_envs_own_stays():
    record = {"r": np.float32(2.5), "l": np.array([9]), "level": 4}
    with ParallelizedTask(lambda: numbered(Counter, record, 1), 1, processes=0) as tasks:
        tasks.reset()
        assert tasks.step([0])[3][0]["episode"] == record
        assert tasks.episode_results().lengths.tolist() == [9]


def test_it_does_not_turn_a_lost_life_into_an_episode():
    with ParallelizedTask(lambda: numbered(Lives, 7), 1, processes=0) as tasks:
        assert evaluate(tasks, lambda states: [0], 2).lengths.tolist() == [6, 6]


def test_gymnasiums_adapters_give_it_back(tmp_path):
    env = to_gymnasium(GymTask(numbered(Counter, 7, 1), tmp_path))
    envs = to_gymnasium(ParallelizedTask(lambda: numbered(Counter, 7, 1), 1, processes=0))
    env.reset()
    envs.reset()
    assert env.step(0)[4]["episode"] == envs.step([0])[4]["episode"][0] == 7
