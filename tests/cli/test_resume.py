"""``run --resume`` logs what an unbroken run does, wherever it was stopped."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from deeprl_tasks import load_results, load_runs
from tests import faulty
from tests.cli import policies
from tests.cli.commands import SCRIPT, invoke, reported
from tests.cli.test_run import EXAMPLES, INLINE, POLICIES, WALK, record_in
from tests.pool.reliability.watching import wait_until

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "run"
TIMES = ("seconds", "steps_per_second", "processes", "videos")


class SavedButGlobal(faulty.Walk):
    """Has a state of its own, but draws its rewards from its process's generator."""

    def reward(self, action):
        return np.random.random()

    def get_state(self):
        return self.t

    def set_state(self, state):
        self.t = state


def episodes_in(folder):
    return {
        game: (results.returns.tolist(), results.lengths.tolist())
        for game, results in load_results(folder).by_game().items()
    }


def assert_same_run(folder, unbroken):
    assert episodes_in(folder) == episodes_in(unbroken) != {}
    totals = [
        [{key: value for key, value in game.items() if key not in TIMES} for game in record_in(each)["games"]]
        for each in (folder, unbroken)
    ]
    assert totals[0] == totals[1]
    assert {run.status for run in load_runs(folder)} == {"finished"}
    scores = [
        [
            (group["step"], group["mean"])
            for group in reported("report", each, "--strict", "--step", "end")["groups"]
        ]
        for each in (folder, unbroken)
    ]
    assert scores[0] == scores[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, with the policies' module as a new process would have it."""

    def run(folder, *arguments, stop_after=None):
        monkeypatch.setattr(policies, "GENERATOR", np.random.default_rng(0))
        monkeypatch.setattr(policies, "calls_left", stop_after)
        return invoke("run", *INLINE, *arguments, "--log-dir", tmp_path / folder)

    return run


@pytest.mark.parametrize(
    ("policy", "budget"),
    [
        ("global_generators", "--steps=301"),
        ("module_generator", "--episodes=10"),
        ("closure", "--steps=300"),
        ("LateGenerator", "--steps=302"),
        ("Counts", "--episodes=11"),
        ("Remembers", "--episodes=10"),
        ("torch_generators", "--steps=300"),
    ],
)
@pytest.mark.sweep(at_most=3)
def test_sigterm_again_and_again(policy, budget, run, tmp_path):
    arguments = ("CartPole-v1", WALK, "-n", 3, budget, "--policy", f"{POLICIES}:{policy}")
    stops = 0
    while (result := run("broken", *arguments, "--resume", stop_after=13)).exit_code:
        assert "Stopped by SIGTERM" in result.stderr and (stops := stops + 1) < 50
    record = record_in(tmp_path / "broken")
    assert stops > 4 and stops - 1 <= len(record["resumed"]) <= stops
    run("unbroken", *arguments, "--seed", record["settings"]["seed"])
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("arguments", "budgets"),
    [
        (f"CartPole-v1 {WALK} --policy {POLICIES}:module_generator --steps", [2, 99, 100, 101, 300]),
        (f"CartPole-v1 --policy {POLICIES}:Remembers --episodes", [1, 3, 4, 5, 12]),
        ("Taxi-v4 max_episode_steps=9 --steps", [50, 200]),
        ("tests.faulty:MaskByMethod tests.faulty:MaskInState --steps", [50, 200]),
        ("LunarLanderContinuous-v3 --episodes", [4, 7]),
        ("Breakout -n 1 --steps", [70, 300]),
        ("tests.pool.agents.envs:connect_four --episodes", [4, 8]),
        ("tests.cli.test_run:UnevenMasks --steps", [20, 50]),
        (f"tests.pool.agents.envs:TwoGoals --policy {POLICIES}:Remembers --steps", [7, 20]),
        (f"{__name__}:SavedButGlobal --processes 1 --steps", [50, 100]),
    ],
)
@pytest.mark.sweep(at_most=3)
def test_a_larger_budget_extends_a_run(arguments, budgets, run, tmp_path):
    common = ("-n", 3, "--seed", 5, *arguments.split())
    for budget in budgets:
        assert run("extended", *common, budget, "--resume").exit_code == 0
    run("unbroken", *common, budgets[-1])
    assert_same_run(tmp_path / "extended", tmp_path / "unbroken")


def test_videos_are_numbered_as_in_an_unbroken_run(run, tmp_path):
    arguments = ("CartPole-v1", "max_steps=4", "-n", 1, "--video-episodes", 2, "--resume")
    for steps in (2, 6, 16, 20):
        run("logs", *arguments, "--steps", steps)
    videos = sorted(map(str, (tmp_path / "logs" / "videos").iterdir()))
    assert [video[-10:] for video in videos] == ["000000.mp4", "000002.mp4", "000004.mp4"]
    assert record_in(tmp_path / "logs")["games"][0]["videos"] == videos


def test_a_finished_run_is_skipped_even_without_its_checkpoints(run, tmp_path):
    arguments = ("CartPole-v1", "--episodes", 9, "--resume")
    first = run("logs", *arguments)
    for path in (tmp_path / "logs" / "checkpoints").glob("*.checkpoint"):
        path.unlink()
    before = contents(tmp_path)
    second = run("logs", *arguments, "--timeout", 5, "--processes", 2)
    assert (second.exit_code, second.stdout, contents(tmp_path)) == (0, first.stdout, before)
    assert "already finished" in second.stderr


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("--seed 1", "--seed 2", "--seed: 1 then, 2 now"),
        ("-n 2", "-n 3", "--tasks: 2 then, 3 now"),
        ("length=5", "length=6", "length: 5 then, 6 now"),
        ("length=5", "", "length: 5 then, not given now"),
        (WALK, "tests.faulty:Doubles", "Doubles"),
        ("from_file", "constant", "constant"),
        ("path=one", "path=./one", 'path: "one" then, "./one" now'),
        ("--steps 20", "--steps 19", "--steps 20 then, --steps 19 now"),
        ("--steps 20", "--episodes 30", "--steps 20 then, --episodes 30 now"),
        ("", "", "SHA-256"),
    ],
)
def test_other_settings_are_refused(old, new, difference, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one").write_text("1")
    policy = f"--policy {POLICIES}:from_file --policy-arg path=one"
    line = f"{WALK} length=5 -n 2 --seed 1 --steps 20 {policy} --resume"
    run("logs", *line.split())
    Path("one").write_text("1" if old else "2")
    before = contents(tmp_path)
    result = run("logs", *line.replace(old, new).split())
    assert (result.exit_code, contents(tmp_path)) == (2, before)
    assert difference in result.stderr and result.stderr.count(" then, ") == 1


def test_a_released_run_is_skipped_but_cannot_be_extended(run, tmp_path):
    shutil.copytree(RELEASED, tmp_path / "old")
    arguments = ("CartPole-v1", "FrozenLake-v1", "-n", 2, "--resume", "--episodes")
    assert "CartPole-v1: 128 steps" in run("old", *arguments, 6).stdout
    result = run("old", *arguments, 7)
    assert result.exit_code == 2 and "started without --resume" in result.stderr
    assert_same_run(tmp_path / "old", RELEASED)


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("checkpoints/*.checkpoint", lambda path: os.truncate(path, 100), "truncated"),
        ("checkpoints/*.checkpoint", Path.unlink, "no checkpoint"),
        ("run-*.json", lambda path: os.truncate(path, 100), "not JSON"),
        ("run-*.json", lambda path: path.write_text("[]"), "lacks the settings"),
        ("run-*.json", Path.unlink, "no record"),
    ],
)
def test_a_damaged_folder_is_left_as_it_is(pattern, damage, words, run, tmp_path):
    run("logs", WALK, "--steps", 160, "--resume")
    damage(*(tmp_path / "logs").glob(pattern))
    before = contents(tmp_path)
    result = run("logs", WALK, "--steps", 320, "--resume")
    assert result.exit_code and words in result.stderr
    assert contents(tmp_path) == before


def test_a_task_that_does_not_come_back_fails_and_keeps_the_record(run, tmp_path):
    run("logs", "tests.faulty:Unseeded", "--steps", 160, "--resume")
    before = record_in(tmp_path / "logs")
    result = run("logs", "tests.faulty:Unseeded", "--steps", 320, "--resume")
    assert (result.exit_code, record_in(tmp_path / "logs")) == (1, before)
    assert "check --resume" in result.stderr and "strict" not in result.stderr


def test_a_policy_that_cannot_be_saved_fails_before_the_first_step(run):
    result = run("logs", WALK, "--steps", "1b", "--resume", "--policy", f"{POLICIES}:Unsaveable")
    assert result.exit_code == 1 and "Cannot save the policy's state" in result.stderr


@pytest.mark.slow
def test_sigkill_before_every_file_operation(tmp_path, caplog):
    games = (WALK, "tests.faulty:Doubles", "length=2", "-n", 2, "--steps", 9, "--seed", 0)
    arguments = ("run", *games, "--policy", f"{POLICIES}:Remembers", *INLINE)
    command = [sys.executable, "-m", "tests.cli.killed_runs", tmp_path, *arguments]
    subprocess.run(list(map(str, command)), cwd=EXAMPLES.parent, check=True)
    folders = list(tmp_path.iterdir())
    assert len(folders) > 30
    for folder in folders:
        assert_same_run(folder, tmp_path / "unbroken")
    assert "separate runs" not in caplog.text


def logged_bytes(folder):
    total = 0
    for path in folder.glob("*.csv"):
        with suppress(FileNotFoundError):  # a resume removes a file that has only rows to take back
            total += path.stat().st_size
    return total


def stop(command, folder, number, delay=0.0, meanwhile=lambda: None, **popen):
    """Start ``command``, and soon after it logs, signal all its processes, as a scheduler does."""
    before = logged_bytes(folder)
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            wait_until(lambda: logged_bytes(folder) > before + 400, 60)
            meanwhile()
            time.sleep(delay)
            parent = psutil.Process(process.pid)
            # The parent is last, because it ends the others as soon as it hears.
            for each in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == (-number if number == signal.SIGKILL else 1), stderr


@pytest.mark.slow
def test_real_signals_at_any_moment(tmp_path):
    broken, moments = tmp_path / "broken", random.Random(0)
    arguments = ("run", WALK, "-n", 4, "--policy", f"{POLICIES}:Remembers")
    # With this interval the command is nearly always writing a checkpoint.
    resumable = (*arguments, "--log-dir", broken, "--resume", "--checkpoint-every", 0.001)
    # The budget is out of reach, so that no command ends before its signal.
    endless = (*resumable, "--steps", "1b")

    def second_command_is_refused():
        assert "Another command" in invoke(*endless).stderr

    stop([SCRIPT, *endless, "--processes", 1], broken, signal.SIGTERM, meanwhile=second_command_is_refused)
    for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        stop([SCRIPT, *endless, *INLINE], broken, number, moments.uniform(0, 0.05))
    stop([SCRIPT, *endless, *INLINE], broken, signal.SIGTERM)
    record = record_in(broken)
    assert (record["status"], len(record["resumed"])) == ("interrupted", 5)
    same = ("--steps", record["steps"], "--seed", record["settings"]["seed"], *INLINE)
    reported(*arguments, *same, "--log-dir", tmp_path / "unbroken")
    assert episodes_in(broken) == episodes_in(tmp_path / "unbroken")


def test_the_slurm_script_goes_on_after_it_is_preempted(tmp_path):
    shutil.copy(EXAMPLES / "agent.py", tmp_path)
    path = os.pathsep.join([str(Path(SCRIPT).parent), os.environ["PATH"]])
    variables = {**os.environ, "PATH": path, "SLURM_ARRAY_TASK_ID": "5", "STEPS": "1b"}
    folder, steps = tmp_path / "runs" / "agent" / "MountainCar-v0" / "2", []
    for _ in range(2):
        stop([EXAMPLES / "slurm.sh"], folder, signal.SIGTERM, cwd=tmp_path, env=variables)
        steps.append(record_in(folder)["steps"])
    assert len(record_in(folder)["resumed"]) == 1
    assert steps[0] < steps[1] and load_results(folder).lengths.sum() > steps[0]
