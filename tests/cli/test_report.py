import csv
import json

import pytest
from click.testing import CliRunner

from deeprl_tasks.cli import main
from tests.monitor.logs import write_run

PATTERN = ("--pattern", "{algo}/{game}/{seed}")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, returns in enumerate([[1] * 100, [3] * 100, [9] * 20]):
        write_run(tmp_path / "runs" / "=ppo[red]" / "pong" / str(seed), returns)


def report(*arguments):
    return CliRunner().invoke(main, ["report", *arguments], catch_exceptions=False)


def test_a_row_per_run_with_nothing_cut_off():
    result = report("runs")
    assert result.exit_code == 0
    row = "runs/=ppo[red]/pong/1 Game 100 1,000 100.00 3.00 3.00 3.00 10.00"
    assert row.split() in [line.split() for line in result.stdout.splitlines()]


def test_a_papers_table(tmp_path):
    result = report("runs", *PATTERN, "--step", "1k", "--csv", "out/table.csv")
    assert "runs/=ppo[red]/pong/2 (left out: ends at step 200)" in result.stdout
    with (tmp_path / "out" / "table.csv").open(newline="") as file:
        [row] = csv.DictReader(file)
    assert [row[key] for key in ("algo", "step", "mean", "seeds")] == ["'=ppo[red]", "1000", "2.0", "2"]
    assert float(row["ci95"]) == pytest.approx(12.706, abs=1e-3)
    assert "pong/2" in row["unfinished"]


def test_json_is_all_that_reaches_stdout(tmp_path):
    result = report("runs", *PATTERN, "--step", "2e3", "--plot", "curves.png", "--x", "time", "--json")
    tables = json.loads(result.stdout)
    assert [run["mean_return"] for run in tables["runs"]] == [1, 3, 9]
    assert [(group["step"], group["mean"], group["seeds"]) for group in tables["groups"]] == [(2000, None, 0)]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("runs", "--step", "soon"),
        ("runs", "--step", "1,5k"),
        ("runs", "--step", "0"),
        ("runs", "--window", "0"),
        ("runs", "--pattern", "{algo"),
        ("runs", "--plot", "curves.doc"),
        ("runs", "--csv", "runs/=ppo[red]/pong/0/Game.monitor.csv"),
    ],
)
def test_wrong_usage(arguments):
    assert report(*arguments).exit_code == 2


def test_failures_name_their_cause(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "monitor.csv").write_text("r,l,t\nx,1,1\n")
    for arguments, cause in [
        (["nowhere"], "nowhere"),
        (["empty"], "no episode files"),
        (["bad"], "line 2"),
        (["runs", "--column", "won"], "no column 'won'"),
    ]:
        result = report(*arguments)
        assert result.exit_code == 1
        assert cause in result.output
