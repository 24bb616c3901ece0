import json
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import av
import gymnasium
import numpy as np
import psutil
import pytest

from deeprl_tasks import ParallelizedTask, evaluate, load_results, load_runs
from deeprl_tasks.cli.run import runner, signals
from tests import faulty
from tests.cli.commands import SCRIPT, USERS_MODULE, invoke, reported, script_report, start_script
from tests.pool.agents.envs import Relay
from tests.pool.reliability.watching import wait_for_the_end_of, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
WALK = "tests.faulty:Walk"
INLINE = ("--processes", 0)
AGENTS = "tests.pool.agents.envs"
POLICIES = "tests.cli.policies"


def lean(states):
    return (states[:, 2] > 0).astype(int)


def noisy(states):
    return np.random.randint(2, size=len(states))


def too_few(states):
    return [0]


def exits(states):
    raise SystemExit(3)


class CrashesOnce(faulty.Walk):
    def __init__(self, flag):
        super().__init__()
        self.flag = Path(flag)

    def reward(self, action):
        if self.t == 5 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.np_random.random()


class SignalsAndHangs(faulty.Walk):
    def __init__(self, pid):
        super().__init__()
        self.pid, self.steps = pid, 0

    def reward(self, action):
        self.steps += 1
        if self.steps > 30:
            os.kill(self.pid, signal.SIGTERM)
            time.sleep(1000)
        return 1.0


class OwnEpisodeKey(faulty.Walk):
    def info(self):
        return {"episode": 7}


class MasksInInfos(Relay):
    """Each agent has one legal action, which changes in every step."""

    def mask(self, agent):
        return np.eye(self.action_space(agent).n, dtype=np.int8)[self.steps % 2]

    def reset(self, seed=None, options=None):
        states, _ = super().reset(seed)
        return states, {agent: {"action_mask": self.mask(agent)} for agent in states}

    def step(self, actions):
        assert all(self.mask(agent)[action - 1] for agent, action in actions.items())
        states, *results, _ = super().step(actions)
        return states, *results, {agent: {"action_mask": self.mask(agent)} for agent in states}


class UnevenMasks(MasksInInfos):
    def action_space(self, agent):
        return gymnasium.spaces.Discrete(5 if agent == "b" else 3, start=1)


class UnevenMasksInStates(UnevenMasks):
    def observation_space(self, agent):
        return gymnasium.spaces.Dict(
            action_mask=gymnasium.spaces.MultiBinary(int(self.action_space(agent).n))
        )

    def observe(self, agent):
        return {"action_mask": self.mask(agent)}


def record_in(folder):
    [path] = Path(folder).glob("run-*.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("steps", [3, 96, 101])
def test_takes_exactly_the_steps_asked_for(steps, tmp_path):
    report = reported("run", WALK, "length=1", "-n", 4, "--steps", steps, "--log-dir", tmp_path, *INLINE)
    assert report["steps"] == report["episodes"] == len(load_results(tmp_path)) == steps


def test_plays_the_episodes_that_evaluate_plays(tmp_path):
    arguments = ("-n3", "--episodes=10", "--seed=4", f"--policy={__name__}:lean", "--log-dir", tmp_path)
    [game] = reported("run", "CartPole-v1", *arguments, *INLINE)["games"]
    with ParallelizedTask("CartPole-v1", 3, seed=4, processes=0) as pool:
        expected = evaluate(pool, lean, 10).returns
    assert (load_results(tmp_path).returns.tolist(), load_results(tmp_path).columns) == (
        expected.tolist(),
        {},
    )
    assert (game["steps"], game["best_return"], game["path"]) == (expected.sum(), expected.max(), "kernel")
    assert (
        game["mean_return"] == game["recent_return"] == game["mean_length"] == pytest.approx(expected.mean())
    )


def test_a_lost_life_is_no_episode(tmp_path):
    arguments = ("-n", 1, "--episodes", 1, "--seed", 0, "--log-dir", tmp_path, *INLINE)
    [game] = reported("run", "Breakout", *arguments)["games"]
    assert load_results(tmp_path).lengths.tolist() == [game["mean_length"]]
    assert game["steps"] > 100


def test_a_tasks_own_episode_key():
    assert (
        reported("run", f"{__name__}:OwnEpisodeKey", "--episodes", 9, *INLINE)["games"][0]["mean_length"]
        == 12
    )


@pytest.mark.parametrize("policy", [(), ("--policy", f"{__name__}:noisy")])
@pytest.mark.sweep(at_most=1)
def test_the_drawn_seed_repeats_a_game_in_any_layout_and_company(policy):
    def last_game(*arguments):
        report = reported("run", *arguments, "--steps", "2k", *policy)
        return report["settings"]["seed"], report["games"][-1]["mean_return"], report["games"][-1]["episodes"]

    first = seed, *_ = last_game(WALK, *INLINE)
    assert last_game("tests.faulty:Doubles", WALK, "--seed", seed, "--processes", 2) == first
    assert last_game(WALK, *INLINE)[0] != seed


def test_several_names_with_other_spaces_share_a_record_that_report_reads(tmp_path):
    games = ("CartPole-v1", "Acrobot-v1", "max_steps=5")
    result = invoke("run", *games, "--steps", 44, "-n", 2, "--log-dir", tmp_path, *INLINE)
    assert "Acrobot-v1: 44 steps" in result.stdout
    runs = [(run.labels["game"], run.status, run.steps, len(run.results)) for run in load_runs(tmp_path)]
    assert runs == [("Acrobot-v1", "finished", 44, 8), ("CartPole-v1", "finished", 44, 8)]
    record = record_in(tmp_path)
    assert (record["settings"]["options"], record["settings"]["tasks"]) == ({"max_steps": 5}, 2)
    assert record["versions"]["gymnasium"] == gymnasium.__version__


@pytest.mark.parametrize("task", ["MaskInInfo", "MaskInState", "MaskByMethod", "SamplesItself"])
def test_random_actions_are_legal(task):
    assert reported("run", f"tests.faulty:{task}", "-n", 3, "--episodes", 10, *INLINE)["episodes"] == 10


@pytest.mark.parametrize("task", ["MasksInInfos", "UnevenMasks", "UnevenMasksInStates"])
def test_each_agents_random_actions_are_legal(task, tmp_path):
    report = reported("run", f"{__name__}:{task}", "-n", 3, "--episodes", 10, "--log-dir", tmp_path, *INLINE)
    assert report["games"][0]["mean_return"] == pytest.approx(3.3 + 6.0 + 7.0)
    assert load_results(tmp_path).columns["r/a"] == pytest.approx([3.3] * 10)


def test_a_turn_based_game_has_no_illegal_move(tmp_path):
    reported("run", f"{AGENTS}:connect_four", "-n", 2, "--episodes", 9, "--log-dir", tmp_path, *INLINE)
    assert load_results(tmp_path).returns.tolist() == [0] * 9  # an illegal move costs 1 that nobody wins


def test_the_parts_of_a_reward_are_summed(tmp_path):
    arguments = ("--episodes", 8, "--policy", f"{POLICIES}:constant", "--log-dir", tmp_path, *INLINE)
    assert reported("run", f"{AGENTS}:TwoGoals", *arguments)["games"][0]["mean_return"] == -6
    assert load_results(tmp_path).columns["r/1"].tolist() == [-6] * 8


def test_a_torch_module_is_a_policy_and_is_seeded(tmp_path, monkeypatch):
    (tmp_path / "coin.py").write_text(
        "import torch\n"
        "class Coin(torch.nn.Module):\n"
        "    def forward(self, states): return torch.rand_like(states[:, 0]).round().long()\n"
        "policy = Coin()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ("run", WALK, "--episodes", 16, "--seed", 1, "--policy", "coin:policy", *INLINE)
    first, second = (reported(*arguments)["games"][0]["mean_return"] for _ in range(2))
    assert 0 < first == second < 12


def test_a_policy_gets_its_arguments_and_its_game(tmp_path):
    def returns(policy, argument):
        games = (WALK, "tests.faulty:Doubles", "--episodes", 8, *INLINE)
        report = reported("run", *games, "--policy", f"{POLICIES}:{policy}", "--policy-arg", argument)
        return [game["mean_return"] for game in report["games"]]

    (tmp_path / "action").write_text("1")
    assert returns("constant", "action=2") == [24, 0]
    assert returns("from_file", f"path={tmp_path / 'action'}") == [12, 12]


def test_the_example_agent_plays_two_games_and_loads_weights(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    arguments = ("--episodes", 8, "--seed", 0, *INLINE, "--policy", "agent:Agent")
    pole, car = reported("run", "CartPole-v1", "MountainCar-v0", *arguments)["games"]
    assert (pole["mean_return"], car["mean_return"] > -150) == (500, True)
    np.savez(tmp_path / "best.npz", **{"CartPole-v1": np.zeros((2, 4))})
    weights = ("--policy-arg", f"weights={tmp_path / 'best.npz'}")
    assert reported("run", "CartPole-v1", *arguments, *weights)["games"][0]["mean_return"] < 12
    result = invoke("run", "CartPole-v1", "MountainCar-v0", *arguments, *weights)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "none for MountainCar-v0" in result.stderr


@pytest.mark.parametrize(
    ("budget", "warns"), [(("--steps", 20), True), (("--steps", 25), False), (("--episodes", 1), False)]
)
def test_warns_if_many_steps_are_in_unfinished_episodes(budget, warns):
    stderr = invoke("run", WALK, "-n", 1, *budget, *INLINE).stderr
    assert ("40% of the steps" in stderr and "--episodes" in stderr) if warns else not stderr


def test_a_second_run_into_a_folder_warns(tmp_path):
    first, second = (invoke("run", WALK, "--episodes", 8, "--log-dir", tmp_path, *INLINE) for _ in range(2))
    assert (first.stderr, second.exit_code) == ("", 0)
    assert "already holds an earlier run" in second.stderr


def test_video(tmp_path):
    arguments = ("-n", 1, "--episodes", 3, "--video-episodes", 2, "--log-dir", tmp_path)
    [game] = reported("run", "CartPole-v1", "max_steps=4", *arguments, *INLINE)["games"]
    assert sorted(map(str, (tmp_path / "videos").iterdir())) == game["videos"]
    assert len(game["videos"]) == 2
    with av.open(game["videos"][1]) as video:
        assert len(list(video.decode())) == 5


def test_a_users_task_and_policy_in_the_working_directory_may_print(tmp_path):
    games = ("mine:Maze", "mine:MyMaze-v0", "size=4")
    report = script_report(tmp_path, "run", *games, "--episodes", 4, "-n", 2, "--policy", "mine:act")
    assert [game["mean_return"] for game in report["games"]] == [4, 4]


@pytest.mark.ray
def test_on_ray(tmp_path):
    arguments = ("--episodes", 4, "-n", 2, "--policy", "mine:act", "--backend", "ray", "--log-dir", "logs")
    assert script_report(tmp_path, "run", "mine:Maze", *arguments)["settings"]["backend"] == "ray"
    assert load_results(tmp_path / "logs").returns.tolist() == [3] * 4


@pytest.mark.parametrize(("mode", "restarts"), [("restart", 1), ("resume", 0)])
@pytest.mark.sweep(at_most=1)
def test_on_failure(mode, restarts, tmp_path):
    flag = tmp_path / "crashed"
    arguments = ("-n", 1, "--episodes", 2, "--on-failure", mode)
    [game] = reported("run", f"{__name__}:CrashesOnce", f"flag={flag}", *arguments)["games"]
    assert flag.exists()
    assert (game["episodes"], game["restarts"], game["steps"]) == (2, restarts, 24 + 5 * restarts)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tests.faulty:Raises", *INLINE], "ZeroDivisionError"),
        (["tests.faulty:Hangs", "--timeout", 1, "--processes", 1], "timeout of 1 s"),
        (["tests.faulty:AllowsNothing", *INLINE], "allows no action"),
        (["tests.faulty:Handmade", *INLINE], "no action space"),
        ([WALK, "--policy", f"{__name__}:lean", *INLINE], "The policy raised IndexError"),
        ([WALK, "--policy", f"{__name__}:too_few", *INLINE], "an action for each task"),
    ],
)
def test_a_failure_is_named_and_recorded(arguments, words, tmp_path):
    result = invoke("run", *arguments, "--steps", 100, "--log-dir", tmp_path, "--json")
    assert result.exit_code == 1
    assert words in result.stderr
    assert "reset()" not in result.stderr
    for record in (json.loads(result.stdout), record_in(tmp_path)):
        assert record["status"] == "failed"
        assert words in record["reason"]


def test_a_policy_that_exits_leaves_a_failed_run(tmp_path):
    result = invoke(
        "run", WALK, "--policy", f"{__name__}:exits", *INLINE, "--steps", 9, "--log-dir", tmp_path
    )
    assert result.exit_code == 3
    record = record_in(tmp_path)
    assert record["status"] == "failed" and record["reason"].startswith("SystemExit: 3")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tests.faulty:NoMap"], "the map is missing"),
        ([WALK, "tests.faulty:NoMap"], "the map is missing"),
        (["tests.faulty:HangsInConstructor", "--start-timeout", 0.5], "timeout of 0.5 s"),
    ],
)
def test_a_task_that_cannot_be_built_leaves_no_logs(arguments, words, tmp_path):
    result = invoke("run", *arguments, "-n", 1, "--steps", 1, "--log-dir", tmp_path)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert words in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--steps 1", "name"),
        ("CartPole-v1", "--episodes"),
        ("CartPole-v1 --steps 1 --episodes 1", "one of"),
        ("CartPole-v1 --steps 0.5", "count"),
        ("CartPole-v1 --steps 1e30", "count"),
        ("CartPole-v1 CartPole-v1 --steps 1", "twice"),
        ("CartPol-v1 --steps 1", "Did you mean"),
        ("CartPole-v1 CartPol-v1 --steps 1 --log-dir logs", "Did you mean"),
        ("CartPole-v1 colour=red --steps 1", "colour"),
        ("CartPole-v1 log_dir=logs --steps 1", "--log-dir"),
        ("CartPole-v1 --steps 1 --video", "--log-dir"),
        ("CartPole-v1 --steps 1 --video-episodes 0", "cubic"),
        ("CartPole-v1 --steps 1 --timeout nan", "seconds"),
        ("CartPole-v1 --steps 1 --timeout 1", "no worker"),
        ("CartPole-v1 --steps 1 --policy agent.py:act", "module:function"),
        ("CartPole-v1 --steps 1 --policy absent:act", "no module"),
        ("CartPole-v1 --steps 1 --policy os:path.absent", "path.absent"),
        ("CartPole-v1 --steps 1 --policy os:sep", "Expected a function"),
        ("CartPole-v1 --steps 1 --policy-arg a=1", "needs --policy"),
        (f"CartPole-v1 --steps 1 --policy {POLICIES}:constant --policy-arg 1", "key=value"),
        (f"CartPole-v1 --steps 1 --policy {POLICIES}:constant --policy-arg acton=1", "'acton'"),
        (f"CartPole-v1 --steps 1 --policy {POLICIES}:from_file", "'path'"),
        ("CartPole-v1 --steps 1 --policy os.path:expanduser --policy-arg path=a", "returned 'a'"),
        ("CartPole-v1 --steps 1 --resume", "--log-dir"),
        ("CartPole-v1 --steps 1 --log-dir logs --checkpoint-every 5", "--resume"),
    ],
)
def test_wrong_usage(line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke("run", *line.split(), *INLINE)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert words in result.stderr


def assert_interrupted(report, number, logs):
    [logged] = load_runs(logs)
    assert (report["reason"], len(report["games"]), logged.status) == (number.name, 1, "interrupted")
    assert (logged.steps, len(logged.results)) == (report["steps"], report["episodes"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.sweep(at_most=1)
def test_a_signal_keeps_what_was_logged(number, tmp_path):
    logs = tmp_path / "logs"
    arguments = ("-n", 1, "--steps", "1b", "--processes", 1, "--log-dir", logs, "--json")
    with start_script(tmp_path, "run", "mine:Maze", "mine:MyMaze-v0", *arguments) as run:
        try:
            wait_until(lambda: any(path.read_text().count("\n") > 5 for path in logs.glob("*.csv")), 60)
            assert record_in(logs)["status"] == "running"
            workers = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(number)
            stdout, stderr = run.communicate(timeout=60)
        finally:
            run.kill()
    assert run.returncode == 1 and "Traceback" not in stderr
    assert_interrupted(json.loads(stdout), number, logs)
    wait_for_the_end_of(workers)


@pytest.mark.parametrize("processes", [0, 1])
def test_a_signal_stops_a_task_that_hangs(processes, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(runner, "ParallelizedTask", partial(ParallelizedTask, close_timeout=0.2))
    arguments = ("-n", 1, "--steps", "1b", "--processes", processes, "--log-dir", tmp_path)
    report = reported("run", f"{__name__}:SignalsAndHangs", f"pid={os.getpid()}", *arguments, status=1)
    assert_interrupted(report, signal.SIGTERM, tmp_path)
    assert (report["steps"], report["episodes"]) == (30, 2)


def test_signals_in_quick_succession_count_as_one(monkeypatch):
    monkeypatch.setattr(signals, "_GRACE_SECONDS", 1000)
    with signals.StopRequest() as stop:
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
    assert stop.signal == "SIGTERM"


@pytest.mark.slow
def test_the_benchmark_script(tmp_path):
    script = EXAMPLES / "benchmark.sh"
    path = os.pathsep.join([str(Path(SCRIPT).parent), os.environ["PATH"]])
    variables = {**os.environ, "PATH": path, "GAMES": "mine:Maze", "SEEDS": "0"}
    (tmp_path / "mine.py").write_text(USERS_MODULE)

    def status(folder, steps):
        return subprocess.run([script, folder], cwd=tmp_path, env=variables | {"STEPS": steps}).returncode

    assert status("my runs", "8") == 1  # no episode ends, so the table is empty
    assert status("my runs", "4k") == 0
    out = tmp_path / "my runs"
    assert [(run.status, run.steps) for run in load_runs(out)] == [("finished", 4000)]
    assert "random,mine-Maze,4000" in (out / "table.csv").read_text()
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
