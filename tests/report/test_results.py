import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor

from deeprl_tasks import load_results
from deeprl_tasks.monitor.results import Results
from tests.report.logs import write_log


def test_results_from_lists():
    results = Results([1, 2, 6], [10, 20, 30], games=["b", "a", "b"], columns={"lives": [3, 2, 1]})
    assert (len(results), results.mean_return, results.steps.tolist()) == (3, 3.0, [10, 30, 60])
    games = results.by_game()
    assert list(games) == ["a", "b"]
    assert games["b"].returns.tolist() == [1.0, 6.0]
    assert games["b"].columns["lives"].tolist() == [3, 1]
    assert results[-1].lengths.tolist() == [30]
    assert list(results.to_frame()) == ["r", "l", "t", "game", "lives"]


def test_results_without_episodes():
    results = Results([], [], [], [])
    assert math.isnan(results.mean_return)
    assert results.by_game() == {}
    assert len(results[[]]) == 0


def test_results_of_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="lengths"):
        Results([1.0, 2.0], [1])


def test_format_1_stays_readable():
    results = load_results(Path(__file__).parent / "format1")
    assert results.returns.tolist() == [1.5, -2.0, 3.25]
    assert results.lengths.tolist() == [10, 20, 30]
    assert results.times.tolist() == [1.0, 2.0, 3.0]
    assert set(results.games) == {"Maze-v0"}
    assert results.columns["level"].tolist() == ["=cave", "hill, top", "sea"]
    np.testing.assert_equal(results.columns["solved"], [1.0, 0.0, np.nan])


def test_files_merge_by_absolute_time(tmp_path):
    write_log(tmp_path / "a.monitor.csv", [(1, 1, 1.0), (3, 1, 8.0)], t_start=100, env_id="A")
    write_log(tmp_path / "b.monitor.csv", [(2, 1, 1.0, 7)], "r,l,t,x", t_start=105, env_id="B")
    results = load_results(str(tmp_path))
    assert results.returns.tolist() == [1, 2, 3]
    assert results.times.tolist() == [1, 6, 8]
    assert results.games.tolist() == ["A", "B", "A"]
    np.testing.assert_equal(results.columns["x"], [np.nan, 7, np.nan])


def test_sb3s_own_file(tmp_path):
    with Monitor(gymnasium.make("CartPole-v1"), str(tmp_path), reset_keywords=("seed",)) as env:
        for seed in range(3):
            env.reset(seed=seed)
            while not any(env.step(0)[2:4]):
                pass
    results = load_results(tmp_path)
    assert results.returns.tolist() == env.get_episode_rewards()
    assert results.columns["seed"].tolist() == [0, 1, 2]
    assert set(results.games) == {"CartPole-v1"}


def test_a_folder_without_logs_points_to_those_below(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_results(tmp_path / "nowhere")
    write_log(tmp_path / "seed0" / "monitor.csv", [])
    with pytest.raises(FileNotFoundError, match="seed0"):
        load_results(tmp_path)


def resumed(folder, name, parent, rows, t, t_start, episodes):
    link = {"file": f"{parent}.monitor.csv", "rows": rows, "t": t}
    write_log(folder / f"{name}.monitor.csv", episodes, t_start=t_start, resumes=link)


@pytest.fixture
def interrupted(tmp_path):
    write_log(tmp_path / "a.monitor.csv", [(1, 1, 1), (2, 1, 2), (-1, 1, 3)], t_start=100)
    resumed(tmp_path, "b", "a", 2, 2.5, 5000, [(3, 1, 1), (-2, 1, 2)])
    return tmp_path


def test_a_chain_of_resumes_reads_as_one_run(interrupted):
    resumed(interrupted, "c", "b", 1, 1.5, 9000, [])
    resumed(interrupted, "d", "c", 0, 0.0, 9500, [(4, 1, 1)])
    results = load_results(interrupted)
    assert results.returns.tolist() == [1, 2, 3, 4]
    assert results.times.tolist() == [1, 2, 3.5, 5]


def test_the_newest_branch_is_the_run(interrupted):
    resumed(interrupted, "c", "b", 1, 1.5, 6000, [(-3, 1, 1)])
    resumed(interrupted, "again", "a", 1, 1.0, 7000, [(5, 1, 1)])
    assert load_results(interrupted).returns.tolist() == [1, 5]


def test_other_files_are_untouched_by_a_resume(interrupted):
    write_log(interrupted / "other.monitor.csv", [(7, 1, 3)], t_start=100)
    assert load_results(interrupted).returns.tolist() == [1, 2, 7, 3, -2]


def test_a_resume_on_a_machine_with_a_slow_clock(interrupted):
    resumed(interrupted, "c", "b", 1, 1.5, 50, [(4, 1, 1)])
    assert load_results(interrupted).returns.tolist() == [1, 2, 3, 4]


def test_the_resumed_file_may_be_absent(interrupted):
    (interrupted / "a.monitor.csv").unlink()
    assert load_results(interrupted).returns.tolist() == [3, -2]
    resumed(interrupted, "again", "a", 2, 2.5, 7000, [(5, 1, 1)])
    assert load_results(interrupted).returns.tolist() == [5]


def test_lost_rows_are_reported(interrupted, caplog):
    write_log(interrupted / "a.monitor.csv", [(1, 1, 1)], t_start=100)
    assert load_results(interrupted).returns.tolist() == [1, 3, -2]
    assert "a.monitor.csv" in caplog.text


def test_a_circle_of_resumes_is_an_error(interrupted):
    resumed(interrupted, "a", "b", 1, 1.0, 100, [])
    with pytest.raises(ValueError, match="resume itself"):
        load_results(interrupted)
