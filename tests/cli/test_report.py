import csv
import inspect
import json
import os

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from rich.cells import cell_len

from deeprl_tasks.cli import main
from tests.report.logs import write_log, write_run

PATTERN = ("--pattern", "{algo}/{game}/{seed}")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, returns in enumerate([[1] * 100, [3] * 100, [9] * 20]):
        write_run(tmp_path / "runs" / "=ppo[red]" / "pong" / str(seed), returns)


def report(*arguments):
    # By default, click 8.1 mixes the two streams.
    apart = {"mix_stderr": False} if "mix_stderr" in inspect.signature(CliRunner).parameters else {}
    return CliRunner(**apart).invoke(main, ["report", *arguments], catch_exceptions=False)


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
        ("runs", "--normalize", "Atari57"),
        ("runs", "--latex", "-", "--json"),
        ("runs", "--latex", "table", "--markdown", "table"),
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
        (["~nobody-has-this-name"], "no folder"),
        (["runs", "--normalize", "procgen-easy"], "Cannot normalise Game"),
        (["empty"], "no episode files"),
        (["bad"], "line 2"),
        (["runs", "--column", "won"], "no column 'won'"),
    ]:
        result = report(*arguments)
        assert result.exit_code == 1
        assert cause in result.stderr


def test_strict_fails_on_an_unfinished_run_and_still_writes(tmp_path):
    assert report("runs", "--step", "200", "--strict").exit_code == 0
    result = report("runs", "--strict", "--csv", "table.csv")
    assert result.exit_code == 1 and "pong/2" in result.stderr
    assert (tmp_path / "table.csv").exists()


def test_normalised_aggregates(tmp_path):
    (tmp_path / "scores.csv").write_text("game,low,high\npong,1,5\n")
    options = ("runs", *PATTERN, "--step", "end", "--normalize", "scores.csv", "--aggregate")
    tables = json.loads(report(*options, "--json", "--csv", "table.csv", "--plot", "all.svg").stdout)
    assert [run["mean_return"] for run in tables["runs"]] == [1, 3, 9]
    [group], [row] = tables["groups"], tables["aggregates"]
    assert group["mean"] == pytest.approx(2.5 / 3)
    assert [row[key] for key in ("iqm", "optimality_gap")] == pytest.approx([2.5 / 3, 0.5])
    assert (row["algo"], row["mean_interval"]) == ("=ppo[red]", pytest.approx([0, 2]))
    [saved] = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [float(saved["mean_low"]), float(saved["mean_high"])] == row["mean_interval"]
    assert "Performance profiles" in (tmp_path / "all.svg").read_text()
    assert "| 0.500 [0.000, 1.000] |" in report(*options, "--markdown", "-").stdout
    assert report(*options, "--csv", "scores.csv").exit_code == 2


def test_names_stay_text_in_markdown(tmp_path):
    name = r"*a*_b_|`c`<i>[d](e)&amp;~~f~~\$"
    write_run(tmp_path / "odd" / name / "0", [1])
    text = report("odd", "--pattern", "{algo}/{seed}", "--markdown", "-").stdout
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.children]
    assert cells[8:11] == [[("text", name)], [("text", "Game")], [("text", "10")]]


def test_names_stay_text_in_latex(tmp_path):
    write_run(tmp_path / "odd" / r"[a_b]&\input{c}%--$" / "0", [-1])
    assert report("odd", "--pattern", "{my_algo}/{seed}", "--latex", "out/table.tex").exit_code == 0
    assert (tmp_path / "out" / "table.tex").read_text().splitlines()[1:] == [
        r"\begin{tabular}{llrrrrrr}",
        r"\hline",
        r"my\_algo & game & step & mean & $\pm$95\% & std & seeds & unfinished \\",
        r"\hline",
        r"{[}a\_b]\&\textbackslash{}input\{c\}\%-{}-\$ & Game & 10 & $-$1.00 & - & - & 1 & 0 \\",
        r"\hline",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("width", [80, 120])
def test_output_fits_the_terminal_with_whole_names_and_numbers(tmp_path, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    folder = "wide/ppo-with-a-long-name-学习率/MontezumaRevengeNoFrameskip-v4"
    for seed in range(2):
        write_run(tmp_path / folder / str(seed), [123456 * (seed + 1)] * 20, 10**7, status="interrupted")
    result = report("wide", *PATTERN, "--aggregate")
    assert max(map(cell_len, (result.stdout + result.stderr).splitlines())) <= width
    assert {f"{folder}/1", "200,000,000", "246,912.00", "185,184.00"} <= set(result.stdout.split())


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("charset", ["utf-8", "ascii"])
def test_no_name_gives_a_traceback_or_reaches_the_terminal_raw(tmp_path, charset):
    names = ["line\nbreak", "\x1b[2Jred", os.fsdecode(b"caf\xe9"), "学²", "$\\frac{$", "x" * 250]
    for name in [*names, "a.monitor.csv", "run-1.json"]:
        write_log(tmp_path / "odd" / name / "monitor.csv", [(1, 1, 1)], env_id="\ud800$^\n")
    write_log(tmp_path / "odd" / "monitor.csv", [(1, 1, 1)], env_id="\ud800$^\n")
    files = ["--csv", "t.csv", "--markdown", "t.md", "--latex", "t.tex", "--plot", "p.svg"]
    options = ["--aggregate"] if charset == "ascii" else []
    result = CliRunner(charset).invoke(main, ["report", "odd", *files, *options], catch_exceptions=False)
    assert result.exit_code == 0
    assert r"line\nbreak" in result.stdout and r"\x1b[2Jred" in result.stdout


def test_the_parts_of_a_return_are_named(tmp_path):
    write_log(tmp_path / "duel" / "monitor.csv", [(0, 1, 1, 3, -3)], "r,l,t,r/left,r/right")
    assert "r/left, r/right" in report("duel").stderr
    result = report("duel", "--column", "r/right")
    assert "Return (r/right)" in result.stdout and "-3.00" in result.stdout and not result.stderr


def test_a_window_may_have_any_length():
    assert report("runs", "--window", "9" * 30, "--plot", "curves.svg").exit_code == 0
