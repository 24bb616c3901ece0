"""BeoGym, against a stand-in: the real one's panoramas are not public."""

import random
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

from deeprl_tasks import BeoGym, MultiTask, ParallelizedTask, SnapshotError
from tests.tasks import stand_ins
from tests.tasks.contract import TRUNCATED, monitor_files

FORWARD, TURN = 0, 2


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.syspath_prepend(stand_ins.FOLDER)


def in_city(city, max_steps=20):
    return partial(BeoGym, city, stand_ins.FOLDER, max_steps=max_steps)


def episode(task, action):
    """The length and the last info of an episode that repeats one action."""
    task.reset()
    length, done = 0, False
    while not done:
        _, _, done, info = task.step(action)
        length += 1
    return length, info


@pytest.mark.parametrize(("max_steps", "truncated"), [(5, True), (6, False), (7, False)])
def test_a_reached_goal_is_no_truncation_even_on_the_last_step(max_steps, truncated):
    length, info = episode(in_city("CMU", max_steps)(), FORWARD)
    assert (length, info[TRUNCATED]) == (min(max_steps, 6), truncated)


def test_max_steps_is_the_limit_however_it_is_set(tmp_path):
    task = BeoGym("CMU", stand_ins.FOLDER, tmp_path)
    assert task.max_steps == episode(task, TURN)[0] == 700
    task.max_steps = 701
    assert episode(task, TURN)[1]["episode"]["l"] == 701
    with pytest.raises(ValueError, match="max_steps"):
        task.max_steps = 0
    with ParallelizedTask(in_city("CMU"), 1, processes=0) as pool:
        pool.set_attr("max_steps", 3)
        pool.reset()
        assert [pool.step([TURN])[2][0] for _ in range(3)] == [False, False, True]


def test_a_seed_gives_a_used_task_the_frames_of_a_new_one():
    def frames(task):
        return [task.reset(seed=3)["obs"], *(task.step(TURN)[0]["obs"] for _ in range(9))]

    task = in_city("CMU")()
    np.testing.assert_array_equal(frames(task), frames(task))


def test_a_snapshot_of_a_later_episode_goes_on_with_the_same_frames():
    with ParallelizedTask(in_city("CMU", 30), 1, processes=0, seed=0) as pool:
        pool.reset()
        for _ in range(613):
            pool.step([TURN])
        with ParallelizedTask(in_city("CMU", 30), 1, processes=0) as other:
            other.load_state_dict(pool.state_dict())
            for _ in range(40):
                np.testing.assert_array_equal(other.step([TURN])[0]["obs"], pool.step([TURN])[0]["obs"])
        longer = ParallelizedTask(in_city("CMU", 31), 1, processes=0)
        with longer, pytest.raises(SnapshotError, match="step limit is 31"):
            longer.load_state_dict(pool.state_dict())


def test_the_callers_global_generators_and_output_are_left_alone(capsys):
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        between()
        return random.random(), np.random.rand()

    assert draws(lambda: episode(in_city("CMU")(), TURN)) == draws(lambda: None)
    assert capsys.readouterr().out == ""


def test_render_is_the_agents_view_in_rgb():
    task = in_city("CMU")()
    with pytest.raises(ResetNeeded):
        task.render()
    assert np.array_equal(task.reset()["obs"][..., ::-1], task.render())
    assert task.render()[0, 0].tolist() == [10, 120, 250]  # a blue sky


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


def test_any_other_missing_file_brings_the_list_of_what_beogym_reads(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"task\.json, pano_gps\.csv"):
        BeoGym("CMU", tmp_path)


def test_without_beogym_the_error_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "beogym.beogym", None)
    with pytest.raises(ImportError, match="graph-tool"):
        in_city("CMU")()
