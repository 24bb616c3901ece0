"""BeoGym, against a stand-in: the real one's panoramas are not public."""

import random
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

from deeprl_tasks import BeoGym, MultiTask, ParallelizedTask
from tests.tasks import stand_ins
from tests.tasks.contract import TRUNCATED, monitor_files

FORWARD, TURN = 0, 2


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.syspath_prepend(stand_ins.FOLDER)


def in_city(city):
    return partial(BeoGym, city, stand_ins.FOLDER)


@pytest.mark.parametrize(("action", "truncated"), [(FORWARD, False), (TURN, True)])
def test_only_the_time_limit_is_a_truncation(action, truncated):
    task = in_city("CMU")()
    task.reset()
    done = False
    while not done:
        _, _, done, info = task.step(action)
    assert info[TRUNCATED] is truncated


def test_the_callers_global_generators_are_left_alone():
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        between()
        return random.random(), np.random.rand()

    task = in_city("CMU")()
    assert draws(lambda: (task.reset(seed=5), task.step(TURN))) == draws(lambda: None)


def test_render_is_the_agents_view():
    task = in_city("CMU")()
    with pytest.raises(ResetNeeded):
        task.render()
    assert np.array_equal(task.reset()["obs"], task.render())


def test_a_pool_has_one_city_per_task(tmp_path):
    with ParallelizedTask([in_city("CMU"), in_city("Wall_Street")], 2, tmp_path, processes=0) as pool:
        assert pool.get_attr("city") == ["CMU", "Wall_Street"]
        pool.reset()
        for _ in range(20):
            _, _, _, infos = pool.step([TURN, TURN])
    assert (
        [info["game"] for info in infos]
        == list(monitor_files(tmp_path))
        == ["BeoGym-CMU", "BeoGym-Wall_Street"]
    )


def test_cities_are_the_agents_of_a_multi_task():
    with MultiTask({"a": in_city("CMU"), "b": in_city("Allegheny")}) as multi:
        assert multi.observation_space.contains(multi.reset(seed=0))
        while multi.agents:
            multi.step({"a": FORWARD, "b": TURN})
    assert list(multi.episode_results().by_game()) == ["BeoGym-Allegheny", "BeoGym-CMU"]


def test_an_unknown_city_is_refused():
    with pytest.raises(ValueError, match=r"Wall_Street.*Paris"):
        in_city("Paris")()


def test_a_missing_data_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder.*absent"):
        BeoGym("CMU", tmp_path / "absent")


def test_without_beogym_the_error_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "beogym.beogym", None)
    with pytest.raises(ImportError, match="graph-tool"):
        in_city("CMU")()
