import pytest

from deeprl_tasks import PixelAtari, load_runs, normalize_scores, paper_table
from deeprl_tasks.report.atari import RANDOM_AND_HUMAN
from deeprl_tasks.report.scores.normalizing import read_ranges
from deeprl_tasks.tasks.families.atari.names import parse
from tests.report.logs import write_log, write_run


def normalized(folder, game, total, ranges):
    write_log(folder / "a.monitor.csv", [(total, 1, 1)], env_id=game, format=1)
    [run] = normalize_scores(load_runs(folder), ranges)
    return run.results.mean_return


@pytest.mark.parametrize(
    ("game", "total", "ranges", "expected"),
    [
        ("Pong", 14.6, "atari", 1),
        ("ALE/Pong-v5", -20.7, "atari", 0),
        ("ALE-MsPacman-ram-v5", 6951.6, "atari", 1),
        ("BreakoutNoFrameskip-v4", 59.3, "atari", 2),
        ("up_n_down", 533.4, "atari", 0),
        ("dmc-ball_in_cup-catch", 950, "dmc", 0.95),
        ("dm_control-cheetah-run-v0", 250, "dmc", 0.25),
        ("procgen-starpilot", 64, "procgen-easy", 1),
        ("procgen:procgen-starpilot-v0", 18.25, "procgen-hard", 0.5),
        ("CartPole-v1", 50, {"cartpole": (0, 200)}, 0.25),
        ("CartPole-v1", 50, {"CartPole": (0, 1), "CartPole-v0": (0, 200), "cartpole-V1": (0, 500)}, 0.1),
        ("Cost", 2, {"Cost": (10, 0)}, 0.8),
    ],
)
def test_scores_and_spellings(tmp_path, game, total, ranges, expected):
    assert normalized(tmp_path, game, total, ranges) == pytest.approx(expected)


def test_the_published_games_are_57_that_can_be_played(tmp_path):
    assert len({parse(name).rom for name in RANDOM_AND_HUMAN}) == 57
    PixelAtari("ALE/BankHeist-v5", log_dir=tmp_path).close()
    assert normalize_scores(load_runs(tmp_path), "atari")[0].normalized == "r"


@pytest.mark.parametrize(
    ("game", "ranges", "message"),
    [
        ("Tetris", "atari", "Cannot normalise Tetris"),
        ("CartPole-v1", {"CartPole-v0": (0, 200)}, "Cannot normalise CartPole-v1"),
        ("A", {"A": (1, 1)}, "two different numbers"),
        ("A", {"A": (0, float("nan"))}, "two different numbers"),
        ("A", {"A": 5}, "two different numbers"),
        ("A b", {"a-b": (0, 1), "AB": (0, 2)}, "Several ranges"),
        ("dmc-lqr-lqr_2_1", "dmc", "Cannot normalise dmc-lqr"),
        ("procgen-maze", "procgen", "procgen-easy or procgen-hard"),
    ],
)
def test_what_cannot_be_normalised(tmp_path, game, ranges, message):
    with pytest.raises(ValueError, match=message):
        normalized(tmp_path, game, 1, ranges)


def test_a_record_says_procgens_mode(tmp_path):
    settings = {"options": {"distribution_mode": "easy"}}
    runs = load_runs(write_run(tmp_path, [7.5], env_id="procgen-maze", status="finished", settings=settings))
    assert normalize_scores(runs, "procgen")[0].results.mean_return == 0.5
    with pytest.raises(ValueError, match="records say easy"):
        normalize_scores(runs, "procgen-hard")


def test_one_column_is_normalised_once_and_in_a_copy(tmp_path):
    write_log(tmp_path / "monitor.csv", [(5, 1, 1, 2)], "r,l,t,r/0")
    runs = load_runs(tmp_path)
    scaled = normalize_scores(runs, {"Game": (0, 4)}, column="r/0")
    assert [paper_table(each, column="r/0")["mean"][0] for each in (scaled, runs)] == [0.5, 2]
    with pytest.raises(ValueError, match="already"):
        normalize_scores(scaled, {"Game": (0, 4)})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("game,low,high\nPong,-20.7,14.6\nCafé,0,1234.5", "utf-8"),
        ('Human, Game, Random, Note\r\n14.6, Pong, -20.7, x\r\n\r\n"1,234.5", Café, 0\r\n', "utf-8-sig"),
        ('game,low,high\nPong, -20.7, 14.6\nCafé, 0, "1,234.5"\n', "utf-8"),
        ("My scores;;\n\ntask;min;max\nPong;-20,7;14,6\nCafé;0;1.234,5\n;;\n", "cp1252"),
        ("env\tlow\thigh\rPong\t\N{MINUS SIGN}20.7\t14.6\rCafé\t0\t1 234.5\r", "utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "scores.csv").write_bytes(text.encode(encoding))
    assert read_ranges(tmp_path / "scores.csv") == {"Pong": (-20.7, 14.6), "Café": (0, 1234.5)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column names"),
        ("Pong,0,1\n", "column names"),
        ("game,low,high\n", "no rows"),
        ("game,low,high\nPong,0\n", "line 2"),
        ("game,low,high\nPong,0,1,000\n", "line 2"),
        ("game,low,high\nPong,0,1\nPong,0,2\n", "line 3"),
        ("game;low;high\nPong;0;1.234\n", "decimals or thousands"),
        ("game,random,human,max\nPong,0,1,2\n", "human and max"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"scores\.csv: .*{message}"):
        read_ranges(tmp_path / "scores.csv")
