import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from deeprl_tasks import load_results

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example as the main program, in this process, which saves importing torch each time."""
    monkeypatch.chdir(tmp_path)

    def run(example, arguments=""):
        monkeypatch.setattr(sys, "argv", [example, *arguments.split()])
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def score(output, episodes=100):
    return float(re.fullmatch(rf"Mean return over {episodes} episodes: (\S+)", output.splitlines()[-1])[1])


def assert_same_runs(*folders):
    torch.testing.assert_close(*(torch.load(f"{name}/agent.pt")["agent"] for name in folders), rtol=0, atol=0)
    returns = [load_results(name).returns.tolist() for name in folders]
    assert returns[0] and returns[0] == returns[1]


@pytest.mark.timeout(600)
def test_ppo_learns_cart_pole(run):
    # Other CPUs round differently and so play other runs. Stopping above the mark makes any of them pass.
    assert score(run("ppo", "--task CartPole-v0 --steps 150000 --stop-at 199")) >= 195


def test_ppo_resumes_after_a_kill_to_the_weights_of_an_unbroken_run(run):
    # Continuous actions, and a simulator whose episodes have to be replayed.
    arguments = (
        "--task LunarLanderContinuous-v3 --episodes 1 --log-dir {0} --checkpoint {0}/agent.pt --steps {1}"
    )
    command = [sys.executable, EXAMPLES / "ppo.py", *arguments.format("broken", 10**9).split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as killed:
        try:
            killed.stdout.readline()
        finally:
            killed.kill()
    steps = torch.load("broken/agent.pt")["steps"] + 1500
    resumed, unbroken = (run("ppo", arguments.format(name, steps)) for name in ("broken", "unbroken"))

    assert resumed.startswith("Resuming") and score(resumed, 1) == score(unbroken, 1)
    assert_same_runs("broken", "unbroken")


def test_a2c(run):
    assert score(run("a2c", "--steps 1000 --log-dir logs")) >= 8
    assert len(load_results("logs")) > 0


def test_ppo_atari(run):
    assert score(run("ppo_atari", "--steps 128 --tasks 1 --episodes 1"), 1) >= 0


def test_rollout_beats_random_play(run):
    assert score(run("rollout", "--steps 6000 --processes 1")) > 40  # random play gets 22


def test_rollout_resumes_to_the_weights_of_an_unbroken_run(run):
    arguments = "--processes 0 --log-dir {0} --checkpoint {0}/agent.pt --steps {1}"
    run("rollout", arguments.format("broken", 1000))
    resumed, _ = (run("rollout", arguments.format(name, 3000)) for name in ("broken", "unbroken"))

    assert resumed.startswith("Resuming")
    assert_same_runs("broken", "unbroken")


def test_recurrent_ppo_needs_its_memory(run):
    remembering, forgetting = (
        score(run("recurrent_ppo", f"--steps 40000 {flag}")) for flag in ("", "--feed-forward")
    )
    assert remembering > 80 and forgetting < 65


def test_tabular_reaches_the_goal(run):
    assert score(run("tabular", "--steps 1500000")) > -200


def test_custom_task(run):
    assert score(run("custom_task")) > 5


def test_sb3_beats_random_play(run):
    assert score(run("sb3", "--task CartPole-v0 --steps 5000")) > 40


def test_planning_from_clones_swings_the_pendulum_up(run):
    output = run("planning")
    assert int(re.search(r"Return (\S+);", output)[1]) > -400
    assert int(re.search(r"ends (\d+) degrees", output)[1]) < 20
