"""Tasks that log through Stable-Baselines3's ``Monitor``, in a pool."""

import os
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.monitor import load_results as sb3_results

from deeprl_tasks import ParallelizedTask, SnapshotError, evaluate, load_results, load_runs


def lake(log_dir, rank, **options):
    return Monitor(gymnasium.make("FrozenLake-v1"), os.path.join(log_dir, str(rank)), **options)


def lake_at(folder, rank):
    return lake(folder, rank)


def play(tasks, steps):
    """The lengths of the episodes that ended, in order of length."""
    infos = [info for _ in range(steps) for info in tasks.step(tasks.sample_actions())[3]]
    return sorted(info["episode"]["l"] for info in infos if "episode" in info)


def logged(folder):
    return sorted(load_results(folder).lengths.tolist())


def kill(tasks):
    os.kill(tasks.pids[0], signal.SIGKILL)


def load(tasks):
    snapshot = tasks.state_dict()
    play(tasks, 30)
    tasks.load_state_dict(snapshot)


def refused_load(tasks):
    with ParallelizedTask("FrozenLake8x8-v1", 2, processes=0) as other:
        other.reset()
        with pytest.raises(SnapshotError):
            tasks.load_state_dict(other.state_dict())


@pytest.mark.parametrize("event", [kill, load, refused_load])
@pytest.mark.parametrize("path", ["from log_dir", "fixed", "fixed inside log_dir"])
def test_every_episode_is_there_once_and_nothing_is_overwritten(tmp_path, event, path):
    task_fn = lake if path == "from log_dir" else partial(lake_at, tmp_path)
    options = {"seed": 0, "processes": 1, "start_method": "fork", "on_failure": "resume"}
    with ParallelizedTask(task_fn, 2, None if path == "fixed" else tmp_path, **options) as tasks:
        tasks.reset()
        lengths = play(tasks, 100)
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        event(tasks)
        lengths += play(tasks, 100)
    assert sorted(file.name for file in before) == ["0.monitor.csv", "1.monitor.csv"]
    assert all(file.read_bytes().startswith(data) for file, data in before.items())
    assert logged(tmp_path) == sorted(lengths)


def test_the_file_has_what_the_monitor_would_have_written(tmp_path):
    task_fn = partial(lake, info_keywords=("prob",))
    with ParallelizedTask(task_fn, 1, tmp_path / "pool", seed=[3], processes=0) as tasks:
        tasks.reset()
        for _ in range(30):
            tasks.step([1])
        tasks.rollout(lambda states: np.ones(1, int), 30)
    with task_fn(tmp_path / "alone", 0) as env:
        env.reset(seed=3)
        for _ in range(60):
            if any(env.step(1)[2:4]):
                env.reset()
    pooled, alone = (sb3_results(str(tmp_path / name))[["r", "l", "prob"]] for name in ("pool", "alone"))
    assert pooled.to_numpy().tolist() == alone.to_numpy().tolist() != []
    assert set(load_results(tmp_path / "pool").games) == {"FrozenLake-v1"}


def test_a_new_pool_goes_on_from_a_snapshot_in_the_same_folder(tmp_path):
    lengths, snapshot = [], None
    for _ in range(3):
        with ParallelizedTask(lake, 2, tmp_path, seed=0, processes=0) as tasks:
            tasks.reset() if snapshot is None else tasks.load_state_dict(snapshot)
            lengths += play(tasks, 50)
            snapshot = tasks.state_dict()
            last = play(tasks, 50)
    assert logged(tmp_path) == sorted(lengths + last)


@pytest.mark.parametrize("override", [True, False])
def test_a_second_run_replaces_the_first_only_if_the_monitor_says_so(tmp_path, override):
    runs = []
    for seed in range(2):
        task_fn = partial(lake, override_existing=override)
        with ParallelizedTask(task_fn, 2, tmp_path, seed=seed, processes=0) as tasks:
            tasks.reset()
            runs.append(play(tasks, 50))
            if not seed:
                load(tasks)
                runs[0] += play(tasks, 50)
    assert logged(tmp_path) == sorted(runs[1] if override else runs[0] + runs[1])


def test_evaluation_stays_out_of_the_monitors_file(tmp_path):
    with ParallelizedTask(lake, 2, tmp_path, seed=0, processes=0) as tasks:
        tasks.reset()
        lengths = play(tasks, 50)
        evaluate(tasks, lambda states: [1, 1], 4)
    [run] = load_runs(tmp_path)
    assert (sorted(run.results.lengths), len(load_results(tmp_path))) == (lengths, len(lengths) + 4)


def test_a_function_that_imports_the_monitor_itself(tmp_path):
    script = """
import sys, gymnasium
from deeprl_tasks import ParallelizedTask, load_results

def task_fn(log_dir):
    from stable_baselines3.common.monitor import Monitor
    return Monitor(gymnasium.make("CartPole-v1", max_episode_steps=1), log_dir)

with ParallelizedTask(task_fn, 1, sys.argv[1], processes=0) as tasks:
    tasks.reset()
    tasks.step([0])
    tasks.load_state_dict(tasks.state_dict())
    tasks.step([0])
print(len(load_results(sys.argv[1])))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "2\n"
    assert (tmp_path / "monitor.csv").read_text().count("\n") == 3
