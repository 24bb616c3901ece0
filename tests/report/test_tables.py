import math

import pytest

from deeprl_tasks.report.runs import load_runs
from deeprl_tasks.report.tables import paper_table, summary_table
from tests.report.logs import write_log, write_run

PATTERN = "{algo}/{game}/{seed}"


def only_row(table):
    [row] = table.to_dict("records")
    return row


def test_summary_has_a_row_per_folder_and_game(tmp_path):
    write_run(tmp_path / "a", [1, 2, 6], env_id="Pong")
    write_run(tmp_path / "a", [], env_id="Qbert")
    pong, qbert = summary_table(load_runs(tmp_path), window=2).to_dict("records")
    assert list(pong.values()) == [str(tmp_path / "a"), "Pong", 3, 30, 3.0, 3.0, 4.0, 6.0, 10.0, ""]
    assert (qbert["game"], qbert["episodes"]) == ("Qbert", 0)


# Student's t from a printed table.
@pytest.mark.parametrize(("seeds", "t"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_mean_and_interval_at_a_step(tmp_path, seeds, t):
    for seed in range(seeds):
        write_run(tmp_path / "ppo" / "pong" / str(seed), [-50, seed - 1, seed + 1, 99])
    row = only_row(paper_table(load_runs(tmp_path, pattern=PATTERN), 35, window=2))
    std = math.sqrt(seeds * (seeds + 1) / 12)
    assert row == {
        "algo": "ppo",
        "game": "pong",
        "step": 35,
        "mean": pytest.approx((seeds - 1) / 2),
        "ci95": pytest.approx(t * std / math.sqrt(seeds), rel=1e-4),
        "std": pytest.approx(std),
        "seeds": seeds,
        "unfinished": [],
    }


def test_unfinished_runs_are_flagged(tmp_path):
    write_run(tmp_path / "0", [1] * 97)
    write_run(tmp_path / "1", [3] * 80, status="finished", steps=1000)
    write_run(tmp_path / "2", [5] * 100, status="interrupted")
    write_run(tmp_path / "3", [100] * 50)
    write_run(tmp_path / "4", [], status="failed")
    row = only_row(paper_table(load_runs(tmp_path), 1000))
    assert (row["mean"], row["seeds"]) == (3.0, 3)
    assert row["unfinished"] == [
        f"{tmp_path / '2'} (interrupted, counted)",
        f"{tmp_path / '3'} (left out: ends at step 500)",
        f"{tmp_path / '4'} (failed, left out: ends at step 0)",
    ]


def test_a_crashed_run_does_not_set_the_default_step(tmp_path):
    for seed, episodes in enumerate([100, 99, 10]):
        write_run(tmp_path / f"seed{seed}", [1] * episodes)
    row = only_row(paper_table(load_runs(tmp_path)))
    assert (row["step"], row["seeds"], len(row["unfinished"])) == (990, 2, 1)


def test_a_logged_column(tmp_path):
    rows = [(0, 1, 1, True, "a", ""), (0, 1, 2, "", "b", ""), (0, 4, 3, False, "c", "")]
    write_log(tmp_path / "monitor.csv", rows, "r,l,t,won,level,blank")
    runs = load_runs(tmp_path)
    assert only_row(paper_table(runs, column="won"))["mean"] == 0.5
    assert only_row(paper_table(runs, column="l"))["mean"] == 2
    blank = only_row(paper_table(runs, column="blank"))
    assert (blank["seeds"], len(blank["unfinished"])) == (0, 1)
    with pytest.raises(ValueError, match="only r, l, won, level"):
        paper_table(runs, column="lost")
    with pytest.raises(ValueError, match="Expected numbers"):
        paper_table(runs, column="level")


def test_a_return_of_nan_shows(tmp_path):
    assert math.isnan(only_row(paper_table(load_runs(write_run(tmp_path, [1, "nan"]))))["mean"])


@pytest.mark.parametrize(
    ("pattern", "folder", "labels"),
    [
        ("{algo}-{game}-{seed}", "ppo-CartPole-v1-3", {"algo": "ppo", "game": "CartPole-v1", "seed": "3"}),
        ("{algo}-{seed}", "ppo-clip-3", {"algo": "ppo-clip", "seed": "3", "game": "Game"}),
        ("./{algo}/*/{seed}/", "a (b)/today/seed-3", {"algo": "a (b)", "seed": "seed-3", "game": "Game"}),
        (None, "ppo_seed12", {"name": "ppo", "seed": "12", "game": "Game"}),
        (None, "ppo/seed=1/eval", {"name": "ppo/eval", "seed": "1", "game": "Game"}),
        (None, "Pong-v5", {"name": "Pong-v5", "seed": "", "game": "Game"}),
    ],
)
def test_labels(tmp_path, monkeypatch, pattern, folder, labels):
    write_run(tmp_path / folder, [1])
    monkeypatch.chdir(tmp_path)
    assert [run.labels for run in load_runs(".", pattern=pattern)] == [labels]


def test_a_pattern_may_begin_above_the_folders_given(tmp_path):
    for algo in ("a2c", "dqn", "ppo"):
        write_run(tmp_path / algo / "pong" / "0", [1])
    runs = load_runs(tmp_path / "ppo", tmp_path / "a2c", pattern=PATTERN)
    assert [run.labels["algo"] for run in runs] == ["a2c", "ppo"]


def test_folders_that_do_not_match_are_reported(tmp_path, caplog):
    write_run(tmp_path / "ppo" / "pong" / "0", [1])
    write_run(tmp_path / "ppo" / "pong" / "0" / "eval", [1])
    assert len(load_runs(tmp_path, pattern=PATTERN)) == 1
    assert "eval" in caplog.text
    with pytest.raises(ValueError, match="matches"):
        load_runs(tmp_path, pattern="lr{rate}")


def test_two_experiments_are_not_pooled_by_accident(tmp_path):
    for experiment in "ab":
        write_run(tmp_path / experiment / "ppo" / "pong" / "0", [1])
    with pytest.raises(ValueError, match="both have the labels"):
        load_runs(tmp_path / "a", tmp_path / "b", pattern=PATTERN)


def test_a_run_counts_once_however_it_is_reached(tmp_path):
    run = write_run(tmp_path / "run", [1])
    (tmp_path / "latest").symlink_to(run)
    (run / "loop").symlink_to(tmp_path)
    assert [found.folder for found in load_runs(tmp_path, run)] == [run]


@pytest.mark.parametrize("pattern", ["runs", "{a}/{a}", "{a", "{}/{b}"])
def test_bad_patterns(tmp_path, pattern):
    with pytest.raises(ValueError, match="field"):
        load_runs(tmp_path, pattern=pattern)


def test_a_field_may_not_have_a_columns_name(tmp_path):
    write_run(tmp_path / "a", [1])
    with pytest.raises(ValueError, match="field"):
        paper_table(load_runs(tmp_path, pattern="{mean}"))


def test_a_folder_is_not_a_list_of_runs(tmp_path):
    with pytest.raises(TypeError, match="load_runs"):
        paper_table(str(tmp_path))


def test_each_run_at_its_own_end(tmp_path):
    write_run(tmp_path / "0", [0, 0, 4])
    write_run(tmp_path / "1", [0] * 9 + [8])
    row = only_row(paper_table(load_runs(tmp_path), "end", window=1))
    assert [row[key] for key in ("step", "last_step", "mean", "seeds", "unfinished")] == [30, 100, 6, 2, []]
    with pytest.raises(TypeError, match="'end'"):
        paper_table(load_runs(tmp_path), "last")


def test_the_parts_of_a_return(tmp_path):
    write_log(tmp_path / "0" / "monitor.csv", [(0, 1, 1, 3, -3), (1, 1, 2, 1, "")], "r,l,t,r/agent_0,r/1")
    write_log(
        tmp_path / "1" / "monitor.csv", [(0, 1, 1, 1, -1), ("nan", 1, 2, "nan", 0)], "r,l,t,r/agent_0,r/1"
    )
    sound, faulty = load_runs(tmp_path)
    assert [only_row(paper_table([sound], column=name))["mean"] for name in ("r/agent_0", "r/1")] == [2, -3]
    row = only_row(paper_table([faulty], column="r/agent_0"))
    assert math.isnan(row["mean"]) and row["seeds"] == 1
