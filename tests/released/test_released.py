"""Files that version 0.1.0 wrote still load, and their runs go on exactly. See ``write.py``."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from deeprl_tasks import NotReady, Rollout, load_results, load_runs
from tests.cli.commands import invoke
from tests.released.cases import CASES, FILES, described, pool_of, transition


def stored(name):
    return json.loads((FILES / f"{name}.json").read_text())


def assert_goes_on_exactly(name, **keywords):
    with CASES[name].pool(**keywords) as pool:
        pool.load(FILES / f"{name}.snapshot")
        for number, step in enumerate(stored(name)):
            actions = np.array(step["actions"], step["dtype"])
            assert transition(pool, actions, step["finished"]) == step["result"], f"{name}, step {number}"


@pytest.mark.parametrize("name", CASES)
def test_a_snapshot_gives_the_transitions_that_followed_it(name):
    assert_goes_on_exactly(name)


@pytest.mark.parametrize("name", ["cartpole", "replayed-with-changes"])
def test_it_does_so_in_worker_processes_and_without_kernels(name):
    assert_goes_on_exactly(name, processes=2, kernels=False)


def test_a_finished_task_still_needs_its_reset():
    step = stored("finished-without-autoreset")[0]
    with CASES["finished-without-autoreset"].pool() as pool:
        pool.load(FILES / "finished-without-autoreset.snapshot")
        with pytest.raises(NotReady):
            pool.step(step["actions"])


def test_pickled_infos_load_as_those_of_a_step():
    infos = pickle.loads((FILES / "infos.pickle").read_bytes())
    with pool_of("CartPole-v1")() as pool:
        pool.reset()
        assert type(infos) is type(pool.step([0])[3])
    assert described(list(infos)) == stored("infos")
    assert infos.array("TimeLimit.truncated").tolist() == [False, False]


def test_a_pickled_rollout_loads_with_every_field():
    rollout = pickle.loads((FILES / "rollout.pickle").read_bytes())
    assert type(rollout) is Rollout
    for field, expected in stored("rollout"):
        assert described(getattr(rollout, field)) == expected, field


def test_a_runs_episode_files_and_record_are_read():
    results = load_results(FILES / "run")
    columns = (results.games, results.returns, results.lengths, results.times)
    assert [list(row) for row in zip(*columns, strict=True)] == stored("run")

    (path,) = (FILES / "run").glob("run-*.json")
    games = json.loads(path.read_text())["games"]
    runs = load_runs(FILES / "run")
    assert [(run.labels["game"], run.status, run.steps) for run in runs] == [
        (game["name"], "finished", game["steps"]) for game in games
    ]
    report = invoke("report", FILES / "run")
    assert report.exit_code == 0 and "FrozenLake-v1" in report.stdout


@pytest.mark.parametrize("module", ["rollout", "rollout.result"])
def test_a_new_interpreter_finds_a_pickled_class_under_each_name_that_it_had(module):
    pickled = f"cdeeprl_tasks.pool.{module}\nRollout\n.".encode()
    script = f"import pickle, deeprl_tasks; assert pickle.loads({pickled}) is deeprl_tasks.Rollout"
    subprocess.run([sys.executable, "-c", script], check=True)
