"""What could make a run's numbers mislead: other games or runs in its folder, frames, cut-off episodes."""

import json
from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env

from deeprl_tasks import ParallelizedTask, PixelAtari, load_runs, paper_table
from tests.cli.commands import invoke
from tests.report.logs import write_log, write_run


def run(*arguments):
    assert invoke("run", *arguments, "--processes", 0).exit_code == 0


def test_two_games_in_one_folder_have_their_own_steps(tmp_path):
    run("CartPole-v1", "Acrobot-v1", "--steps", "6k", "--seed", 0, "--log-dir", tmp_path)
    for step in (6000, None):
        table = paper_table(load_runs(tmp_path), step)
        assert table[["step", "seeds", "unfinished"]].to_numpy().tolist() == [[6000, 1, []]] * 2


def test_a_later_game_starts_its_own_clock(tmp_path):
    write_log(tmp_path / "a.monitor.csv", [(1, 1, 50)], env_id="A", t_start=1000)
    write_log(tmp_path / "b.monitor.csv", [(1, 1, 7)], env_id="B", t_start=1060)
    assert [run.results.times.tolist() for run in load_runs(tmp_path)] == [[50], [7]]


def test_a_game_that_was_played_to_its_end_is_finished_although_a_later_one_is_not(tmp_path):
    games = [{"game": "A", "steps": 30}, {"game": "B", "steps": 10}]
    write_run(tmp_path, [1] * 3, env_id="A")
    write_run(tmp_path, [1], env_id="B", status="failed", settings={"steps": 30}, games=games)
    assert [(run.status, run.steps) for run in load_runs(tmp_path)] == [("finished", 30), ("failed", 10)]


@pytest.mark.parametrize("record", [[], {"status": 3}, {"status": "x", "games": [1], "settings": 2}])
def test_another_programs_record_does_no_harm(tmp_path, record):
    (write_run(tmp_path, [1]) / "run-7.json").write_text(json.dumps(record))
    assert [run.steps for run in load_runs(tmp_path)] == [10]


def test_of_a_command_that_ran_twice_the_latest_counts(tmp_path, caplog):
    for steps in (3000, 2000):
        run("CartPole-v1", "--steps", steps, "--seed", 0, "--log-dir", tmp_path)
    caplog.clear()
    [joined], [latest] = (load_runs(tmp_path, reruns=which) for which in ("join", "latest"))
    assert (joined.steps, latest.steps, caplog.text) == (5000, 2000, "")
    [default] = load_runs(tmp_path)
    assert default.results.returns.tolist() == latest.results.returns.tolist()
    assert 1800 < default.results.steps[-1] <= 2000
    assert "2 separate runs" in caplog.text


def test_recorded_runs_are_apart_even_at_the_same_time(tmp_path):
    for number in range(2):
        write_log(tmp_path / f"{number}.monitor.csv", [(number, 10, 5)], t_start=1000 + number)
        (tmp_path / f"run-{number}.json").write_text(json.dumps({"status": "finished", "steps": 10}))
    write_log(tmp_path / "killed.monitor.csv", [], t_start=1002)
    assert [run.results.returns.tolist() for run in load_runs(tmp_path)] == [[1]]


def test_runs_without_records_are_joined_with_a_warning(tmp_path, caplog):
    for name, t_start, total in [("a0", 1000, 1), ("a1", 1001, 1), ("b0", 1100, 2), ("b1", 1101, 2)]:
        write_log(tmp_path / f"{name}.monitor.csv", [(total, 10, 5)], t_start=t_start)
    [latest] = load_runs(tmp_path, reruns="latest")
    assert (latest.results.returns.tolist(), latest.results.times.tolist()) == ([2, 2], [5, 6])
    assert not caplog.text
    assert load_runs(tmp_path)[0].results.returns.tolist() == [1, 1, 2, 2]
    assert "2 separate runs" in caplog.text


def test_a_resumed_run_is_one_run(tmp_path, caplog):
    write_log(tmp_path / "a.monitor.csv", [(1, 10, 1), (9, 10, 2)], t_start=1000)
    resumes = {"file": "a.monitor.csv", "rows": 1, "t": 1.5}
    write_log(tmp_path / "b.monitor.csv", [(2, 10, 1)], t_start=5000, resumes=resumes)
    write_log(tmp_path / "empty.monitor.csv", [], t_start=4000)
    for reruns in (None, "latest"):
        assert load_runs(tmp_path, reruns=reruns)[0].results.returns.tolist() == [1, 2]
    assert not caplog.text


@pytest.mark.parametrize(("steps", "warns"), [(110, False), (112, True)])
def test_many_steps_in_unfinished_episodes(tmp_path, caplog, steps, warns):
    load_runs(write_run(tmp_path, [1] * 10, status="finished", steps=steps))
    assert ("--episodes" in caplog.text) == warns


def test_whole_episodes_are_to_be_scored_together(tmp_path, caplog):
    run("CartPole-v1", "--episodes", 120, "--seed", 0, "--log-dir", tmp_path)
    runs = load_runs(tmp_path)
    assert paper_table(runs, "end", window=120)["mean"][0] == runs[0].results.mean_return
    assert not caplog.text
    paper_table(runs)
    assert "--step end --window 120" in caplog.text


def test_stable_baselines3s_frames_become_steps(tmp_path, caplog):
    game, actions = "BreakoutNoFrameskip-v4", np.random.default_rng(0).integers(4, size=(600, 1))
    theirs = make_atari_env(
        f"ale_py:{game}", 1, seed=0, monitor_dir=str(tmp_path / "sb3"), wrapper_kwargs={"noop_max": 0}
    )
    task_fn = partial(PixelAtari, game, noop_max=0)
    for env in (theirs, ParallelizedTask(task_fn, 1, tmp_path / "ours", seed=0, processes=0)):
        env.reset()
        for action in actions:
            env.step(action)
        env.close()
    ours, converted = load_runs(tmp_path, frames_per_step=4)
    assert converted.results.returns.tolist() == ours.results.returns.tolist()
    assert converted.results.lengths.tolist() == ours.results.lengths.tolist()
    assert not caplog.text
    unchanged, in_frames = load_runs(tmp_path)
    assert unchanged.steps == ours.steps < in_frames.steps / 3
    assert "--frames-per-step" in caplog.text and str(ours.folder) not in caplog.text


@pytest.mark.parametrize(
    ("name", "header", "length"),
    [
        ("a.monitor.csv", {"env_id": "ALE/Pong-v5"}, 3),
        ("a.monitor.csv", {"env_id": "MsPacman-v4"}, 3),
        ("0.monitor.csv", {"env_id": "PongNoFrameskip-v4", "format": 1}, 3),
        ("a.monitor.csv", {"env_id": "PongNoFrameskip-v4", "format": 1}, 9),
        ("0.monitor.csv", {"env_id": "HalfCheetah-v4"}, 9),
    ],
)
def test_which_logs_count_frames(tmp_path, name, header, length):
    write_log(tmp_path / name, [(0, 9, 1)], **header)
    assert load_runs(tmp_path, frames_per_step=4)[0].steps == length
