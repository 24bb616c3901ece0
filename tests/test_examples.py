import re
import subprocess
import sys
from pathlib import Path

import torch

from deeprl_tasks import load_results

EXAMPLES = Path(__file__).parents[1] / "examples"


def command(example, arguments):
    return [sys.executable, EXAMPLES / f"{example}.py", *arguments.split()]


def run(folder, example, arguments=""):
    finished = subprocess.run(command(example, arguments), cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def score(output, episodes=100):
    return float(re.fullmatch(rf"Mean return over {episodes} episodes: (\S+)", output.splitlines()[-1])[1])


def test_ppo_learns_cart_pole(tmp_path):
    # Other CPUs round differently and so play other runs. Stopping above the mark makes any of them pass.
    assert score(run(tmp_path, "ppo", "--task CartPole-v0 --steps 150000 --stop-at 199")) >= 195


def test_ppo_resumes_after_a_kill_to_the_weights_of_an_unbroken_run(tmp_path):
    # Continuous actions, and a simulator whose episodes have to be replayed.
    arguments = (
        "--task LunarLanderContinuous-v3 --steps 3840 --episodes 1 --log-dir {0} --checkpoint {0}/agent.pt"
    )
    unbroken = run(tmp_path, "ppo", arguments.format("unbroken"))
    with subprocess.Popen(
        command("ppo", arguments.format("broken")), cwd=tmp_path, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        first.kill()
    assert 0 < torch.load(tmp_path / "broken/agent.pt")["steps"] < 3840
    resumed = run(tmp_path, "ppo", arguments.format("broken"))

    assert resumed.startswith("Resuming") and score(resumed, 1) == score(unbroken, 1)
    weights = [torch.load(tmp_path / name / "agent.pt")["agent"] for name in ("unbroken", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    returns = [load_results(tmp_path / name).returns.tolist() for name in ("unbroken", "broken")]
    assert returns[0] and returns[0] == returns[1]


def test_a2c(tmp_path):
    assert score(run(tmp_path, "a2c", "--steps 1000 --log-dir logs")) >= 8
    assert len(load_results(tmp_path / "logs")) > 0


def test_ppo_atari(tmp_path):
    assert score(run(tmp_path, "ppo_atari", "--steps 128 --tasks 1 --episodes 1"), 1) >= 0


def test_rollout_beats_random_play(tmp_path):
    assert score(run(tmp_path, "rollout", "--steps 6000")) > 40  # random play gets 22


def test_tabular_reaches_the_goal(tmp_path):
    assert score(run(tmp_path, "tabular", "--steps 1500000")) > -200


def test_custom_task(tmp_path):
    assert score(run(tmp_path, "custom_task")) > 5


def test_sb3_beats_random_play(tmp_path):
    assert score(run(tmp_path, "sb3", "--task CartPole-v0 --steps 5000")) > 40
