import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from stable_baselines3.common import vec_env

from deeprl_tasks import adapters, load_results, load_runs
from deeprl_tasks.kernels import missing_kernels

EXAMPLES = Path(__file__).parents[1] / "examples"
GYMNASIUM_CLASSES, SB3_CLASSES = ("SyncVectorEnv", "AsyncVectorEnv"), ("DummyVecEnv", "SubprocVecEnv")
#: Steps that have nothing to save, and ale-py's, which its kernel calls for all but the screen.
CALLED_BY_KERNELS = {"Wrapper.step", "Monitor.step", "EpisodicLifeEnv.step", "AtariEnv.step"}

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")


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


def python_steps(env, action):
    """The layers' own steps that run in one step of ``env``, and the layers that can have no kernel."""
    ran = []

    def note(frame, event, _):
        if (
            event == "call"
            and frame.f_code.co_name == "step"
            and "deeprl_tasks" not in frame.f_globals["__name__"]
        ):
            ran.append(frame.f_code.co_qualname)

    env.reset()
    env.step(action)  # Gymnasium's checker looks at the first step itself
    sys.setprofile(note)
    try:
        env.step(action)
    finally:
        sys.setprofile(None)
    return [*(name for name in ran if name not in CALLED_BY_KERNELS), *missing_kernels(env)]


def watched(vector_class, without_kernels):
    """``vector_class``, which notes on closing the layers of each env that ran without a kernel."""

    class Watched(vector_class):
        def close(self, **arguments):
            action = getattr(self, "single_action_space", self.action_space).sample()
            if hasattr(self, "tasks"):
                without_kernels.extend(self.tasks.apply(lambda task: python_steps(task.env, action)))
            else:
                without_kernels.extend(python_steps(env, action) for env in self.envs)
            super().close(**arguments)

    return Watched


def forking(vector_class):
    """Unless it forks, SB3's class imports torch again in each worker."""
    return (
        partial(vector_class, start_method="fork") if vector_class is vec_env.SubprocVecEnv else vector_class
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "arguments", "library", "classes"),
    [
        ("ppo_continuous", "--task Hopper-v4 --steps 256 --rollout 64", gymnasium.vector, GYMNASIUM_CLASSES),
        # Breakout, since random play loses a life within these few steps.
        ("ppo_atari", "--game Breakout --steps 128 --rollout 32", gymnasium.vector, GYMNASIUM_CLASSES),
        ("sb3", "--task Hopper-v4 --steps 512", vec_env, SB3_CLASSES),
    ],
    ids=["continuous", "atari", "sb3"],
)
def test_a_script_trains_on_kernels_to_the_same_weights(
    example, arguments, library, classes, run, monkeypatch
):
    def train(vector_class):
        with monkeypatch.context() as patch:
            patch.setattr(adapters, classes[0], vector_class)  # as if the script's import were changed
            output = run(example, f"{arguments} --tasks 2 --save weights.pt")
        return torch.load("weights.pt"), output.splitlines()[-1]

    # Each class has its own namesake: SB3's two differ in the rewards' dtype, and so in the weights.
    for name in classes:
        expected_weights, expected_score = train(forking(getattr(library, name)))
        without_kernels = []
        weights, last_line = train(watched(getattr(adapters, name), without_kernels))
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
        assert last_line == expected_score
        assert without_kernels and not any(without_kernels)


def test_ppo_continuous_learns_to_balance(run):
    output = run("ppo_continuous", "--task InvertedPendulum-v4 --steps 16384 --rollout 256")
    assert score(output) > 30  # random play gets 6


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


@pytest.mark.slow
def test_sac_learns_pendulum_and_draws_its_evaluations(run):
    assert score(run("sac", "--steps 10000 --evaluate-every 2500 --episodes 12"), 12) > -500  # random: -1200
    (evaluations,) = load_runs("runs/sac", evaluation=True)
    assert sorted(set(evaluations.results.global_steps)) == [2500, 5000, 7500, 10000]
    assert Path("runs/sac/evaluation.png").read_bytes().startswith(b"\x89PNG")


def test_tabular_reaches_the_goal(run):
    assert score(run("tabular", "--steps 1500000")) > -200


def test_groups_of_a_real_text_game_get_the_same_scores_though_a_worker_is_killed(run, caplog):
    plain, killed = (run("groups", f"--groups 3 --size 3 --delay 0.01 {flag}") for flag in ("", "--kill"))
    assert killed == f"Killed a worker.\n{plain}" and score(plain, 9) > 0.5
    assert "Resumed it where it was" in caplog.text and "restarted" not in caplog.text


def test_custom_task(run):
    assert score(run("custom_task")) > 5


def test_sb3_beats_random_play(run):
    assert score(run("sb3", "--task CartPole-v0 --steps 10000")) > 40


def test_planning_from_clones_swings_the_pendulum_up(run):
    output = run("planning")
    assert int(re.search(r"Return (\S+);", output)[1]) > -400
    assert int(re.search(r"ends (\d+) degrees", output)[1]) < 20
