import math

import numpy as np
import pytest

from deeprl_tasks import aggregate_table, load_runs, plot_aggregates
from deeprl_tasks.report.scores.bootstrap import AGGREGATES, Sample
from tests.report.logs import write_run

# What rliable 1.2.0 gives for `scores(runs, games)`: the IQM, median, mean and optimality gap, then the low
# and the high ends of their intervals. The ends come from 50,000 resamples of its own, so they vary a little.
RLIABLE = {
    (5, 7): (
        [0.8578947368421053, 1.105, 0.9975714285714287, 0.36357142857142866],
        [0.5692, 0.626, 0.7464, 0.2499],
        [1.2342, 1.377, 1.2636, 0.478],
    ),
    (3, 2): (
        [0.54125, 0.6958333333333333, 0.6958333333333333, 0.6216666666666666],
        [-0.0388, 0.0258, 0.0258, 0.2692],
        [1.6038, 1.4167, 1.4167, 0.9742],
    ),
    (10, 16): (
        [1.3400625000000002, 1.4314999999999998, 1.431, 0.17865625000000007],
        [1.1981, 1.225, 1.3101, 0.1399],
        [1.5002, 1.6345, 1.5523, 0.2181],
    ),
}


def scores(runs, games):
    run, game = np.ogrid[:runs, :games]
    return ((7 * run + 3) * (5 * game + 2) % 23) ** 2 / 200 + game / 10 - 0.2


def runs_with(folder, **algorithms):
    """Runs with the given scores, as a list of seeds' scores for each game."""
    for algo, games in algorithms.items():
        for game, seeds in enumerate(games):
            for seed, score in enumerate(seeds):
                write_run(folder / algo / f"game{game}" / str(seed), [score], env_id=f"game{game}")
    return load_runs(folder, pattern="{algo}/{game}/{seed}")


@pytest.mark.parametrize("shape", RLIABLE)
def test_aggregates_and_intervals_are_rliables(tmp_path, shape):
    [row] = aggregate_table(runs_with(tmp_path, ppo=scores(*shape).T)).to_dict("records")
    values, *ends = RLIABLE[shape]
    assert [row[name] for name in AGGREGATES] == pytest.approx(values, abs=1e-12)
    np.testing.assert_allclose(
        np.transpose([row[f"{name}_interval"] for name in AGGREGATES]), ends, atol=0.007
    )
    assert (row["algo"], row["games"], row["runs"]) == ("ppo", shape[1], math.prod(shape))


def test_profiles_are_rliables():
    share, *ends = np.array(Sample(scores(5, 7).T).profile(np.array([0, 0.5, 1, 2]), seed=0)) * 35
    np.testing.assert_allclose(share, [31, 21, 15, 6])
    np.testing.assert_allclose(ends, [[28, 16, 10, 2], [34, 26, 20, 10]], atol=1.01)


def test_an_interval_depends_on_the_seed_and_not_on_order_or_other_algorithms(tmp_path):
    runs = runs_with(tmp_path, a2c=scores(4, 5).T, ppo=np.sqrt(scores(5, 5).T + 1))
    interval = aggregate_table(runs).mean_interval[1]
    assert aggregate_table(runs[:19:-1]).mean_interval.tolist() == [interval]
    assert aggregate_table(runs, seed=1).mean_interval[1] != interval


def test_a_game_with_more_seeds_weighs_no_more(tmp_path):
    [row] = aggregate_table(runs_with(tmp_path, ppo=[[0] * 6, [1] * 2])).to_dict("records")
    for name in AGGREGATES:
        assert [row[name], *row[f"{name}_interval"]] == pytest.approx([0.5] * 3)


def test_algorithms_are_compared_on_the_games_that_all_have(tmp_path, caplog):
    table = aggregate_table(runs_with(tmp_path, a2c=[[1, 1]], ppo=[[2, 2], [90, 90]]))
    assert table[["mean", "games"]].to_numpy().tolist() == [[1, 1], [2, 1]]
    assert "leave out game1" in caplog.text
    with pytest.raises(ValueError, match="No game has a score from every algorithm"):
        aggregate_table(runs_with(tmp_path, dqn=[[], [], [1]]))


def test_without_a_pattern_the_games_folder_is_no_part_of_the_algorithm(tmp_path):
    runs_with(tmp_path, ppo=[[1, 1], [3, 3]])
    assert aggregate_table(load_runs(tmp_path))[["mean", "games"]].to_numpy().tolist() == [[2, 2]]


def test_one_seed_gives_no_interval(tmp_path, caplog):
    [row] = aggregate_table(runs_with(tmp_path, lone=[[1], [2]])).to_dict("records")
    assert row["iqm"] == 1.5 and np.isnan(row["iqm_interval"]).all()
    assert "only one seed" in caplog.text


def test_a_score_of_nan_is_not_trimmed_away(tmp_path):
    with pytest.raises(ValueError, match="ppo on game0 has NaN"):
        aggregate_table(runs_with(tmp_path, ppo=[[1, 2, 3, "nan"]]))


def test_the_picture_shows_the_table_and_the_profiles(tmp_path):
    runs = runs_with(tmp_path, a2c=[[0, 1], [2, 3]], ppo=[[1, 1], [2, 4]])
    panels = {panel.get_title(): panel for panel in plot_aggregates(runs).axes}
    table = aggregate_table(runs)
    for name, title in AGGREGATES.items():
        bars = [bar.get_bbox().intervalx for bar in panels[title].patches]
        np.testing.assert_allclose(bars, table[f"{name}_interval"].tolist())
    a2c = panels["Performance profiles"].lines[0].get_xydata()
    assert a2c[1:-1].tolist() == [[0, 0.75], [1, 0.5], [2, 0.25], [3, 0], [4, 0]]
