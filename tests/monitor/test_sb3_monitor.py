"""Tasks that log through Stable-Baselines3's ``Monitor``, in a pool."""

import json
import os
import re
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.monitor import load_results as sb3_results
from stable_baselines3.common.vec_env import DummyVecEnv

from deeprl_tasks import MultiTask, ParallelizedTask, SnapshotError, evaluate, load_results, load_runs
from deeprl_tasks.adapters import SubprocVecEnv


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
    lengths = play(tasks, 30)
    tasks.load_state_dict(snapshot)
    return lengths


def refused_load(tasks):
    with ParallelizedTask("FrozenLake8x8-v1", 2, processes=0) as other:
        other.reset()
        with pytest.raises(SnapshotError):
            tasks.load_state_dict(other.state_dict())


@pytest.mark.parametrize("event", [kill, load, refused_load])
@pytest.mark.parametrize("path", ["from log_dir", "fixed", "fixed inside log_dir", "shared"])
@pytest.mark.sweep
def test_every_episode_is_there_once_and_nothing_is_overwritten(tmp_path, caplog, event, path):
    task_fn = {"from log_dir": lake, "shared": partial(lake_at, tmp_path, rank=0)}.get(path)
    log_dir = None if path == "fixed" else tmp_path
    options = {"seed": 0, "processes": 2, "start_method": "fork", "on_failure": "resume"}
    with ParallelizedTask(task_fn or partial(lake_at, tmp_path), 2, log_dir, **options) as tasks:
        tasks.reset()
        lengths = play(tasks, 100)
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        lengths += (event(tasks) or []) + play(tasks, 100)
    assert {file.name for file in tmp_path.iterdir()} == {
        "0.monitor.csv",
        f"{int(path != 'shared')}.monitor.csv",
    }
    assert all(file.read_bytes().startswith(data) for file, data in before.items())
    assert logged(tmp_path) == sorted(lengths) == sorted(sb3_results(str(tmp_path)).l)
    assert path == "shared" or "backwards" not in caplog.text


class FailsOnce(gymnasium.Wrapper):
    """Fails in its third step, unless the file ``marker`` says that it has done so before."""

    def __init__(self, env, marker, crashes):
        super().__init__(env)
        self.marker, self.crashes, self.steps = marker, crashes, 0

    def step(self, action):
        result, self.steps = self.env.step(action), self.steps + 1
        if self.steps == 3 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL) if self.crashes else 1 / 0
        return result


@pytest.mark.parametrize("on_failure", ["resume", "restart"])
@pytest.mark.parametrize("crashes", [True, False])
@pytest.mark.parametrize("in_rollout", [True, False])
@pytest.mark.sweep
def test_a_request_that_fails_and_is_sent_again_doubles_no_row(tmp_path, on_failure, crashes, in_rollout):
    def task_fn(rank):
        env = Monitor(gymnasium.make("CartPole-v1", max_episode_steps=1), str(tmp_path / str(rank)))
        return FailsOnce(env, tmp_path / "failed", crashes) if rank else env

    with ParallelizedTask(task_fn, 2, processes=1, start_method="fork", on_failure=on_failure) as tasks:
        tasks.reset()
        tasks.rollout(lambda states: [0] * len(states), 6) if in_rollout else play(tasks, 6)
        delivered = len(tasks.episode_results())
    assert (tmp_path / "failed").exists() and len(logged(tmp_path)) == delivered > 9


def test_the_replay_of_a_finished_episode_writes_no_row(tmp_path):
    with ParallelizedTask(lake, 1, tmp_path, autoreset=False, processes=0) as tasks:
        tasks.reset()
        while not tasks.step([1])[2][0]:
            pass
        tasks.load_state_dict(tasks.state_dict())
        tasks.reset()
    assert len(logged(tmp_path)) == 1


def test_a_monitor_with_a_new_file_for_each_build_writes_its_header(tmp_path):
    with ParallelizedTask(lambda: lake(tmp_path, os.urandom(4).hex()), 1, processes=0) as tasks:
        tasks.reset()
        lengths = load(tasks) + play(tasks, 30)
    assert sorted(sb3_results(str(tmp_path)).l) == sorted(lengths)


def test_a_monitor_that_is_built_after_a_load_empties_its_file_as_ever(tmp_path):
    with ParallelizedTask(lake, 1, tmp_path, processes=0) as tasks:
        tasks.reset()
        assert load(tasks)
    lake(tmp_path, 0).close()
    assert logged(tmp_path) == []


def test_the_monitors_of_a_multi_task_keep_their_files_too(tmp_path):
    games = {rank: partial(lake_at, tmp_path, rank) for rank in "ab"}
    with ParallelizedTask(partial(MultiTask, games), 1, seed=0, processes=0) as tasks:
        tasks.reset()
        play(tasks, 50)
        before = logged(tmp_path)
        tasks.load_state_dict(tasks.state_dict())
    assert logged(tmp_path) == before != []


class Tagged(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"note": "1.25", "formula": "=1", "gap": None, "path": [1, 2]}


def without_times(path):
    header, rows = path.read_bytes().split(b"\n", 1)
    return json.loads(header[1:]) | {"t_start": 0}, re.sub(rb"(?m)^([\d.]+,\d+),[\d.e-]+", rb"\1", rows)


@pytest.mark.parametrize("appends", [False, True])
def test_the_files_have_the_bytes_that_they_have_without_a_pool(tmp_path, appends):
    def build(folder, rank, override):
        env = Tagged(gymnasium.make("CartPole-v1", max_episode_steps=3))
        keywords = ("note", "formula", "gap", "path")
        env = Monitor(env, f"{folder}/inner/{rank}", info_keywords=keywords, override_existing=override)
        # This limit ends episodes that the inner monitor never sees end.
        env = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.TransformReward(env, lambda r: r / 3), 2 + rank)
        return Monitor(env, f"{folder}/outer/{rank}", override_existing=override)

    def files_from(vec_env_class, folder):
        for override in (True, not appends):
            envs = vec_env_class([partial(build, folder, rank, override) for rank in range(2)])
            envs.reset()
            for _ in range(7):
                envs.step(np.zeros(2, int))
            files = {path.relative_to(folder): without_times(path) for path in folder.glob("*/*")}
            envs.close()
        return files

    ours = files_from(partial(SubprocVecEnv, processes=0), tmp_path / "ours")
    assert ours == files_from(DummyVecEnv, tmp_path / "theirs") and len(ours) == 4
    assert set(sb3_results(str(tmp_path / "ours" / "inner")).note) == {1.25}


def test_a_new_run_shows_none_of_the_earlier_runs_episodes(tmp_path):
    keywords = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"processes": 1, "start_method": "fork"}}
    for steps, episodes in ((200, 2), (100, 0)):
        envs = make_vec_env("Pendulum-v1", 2, monitor_dir=str(tmp_path), **keywords)
        envs.reset()
        for _ in range(steps):
            envs.step(np.zeros((2, 1)))
        assert len(sb3_results(str(tmp_path))) == episodes
        envs.close()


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


def test_a_new_pool_goes_on_from_a_snapshot_in_the_same_folder(tmp_path, caplog):
    lengths, snapshot = [], None
    for _ in range(3):
        with ParallelizedTask(lake, 2, tmp_path, seed=0, processes=0) as tasks:
            tasks.reset() if snapshot is None else tasks.load_state_dict(snapshot)
            lengths += play(tasks, 50)
            snapshot = tasks.state_dict()
            last = play(tasks, 50)
    assert logged(tmp_path) == sorted(lengths + last) == sorted(sb3_results(str(tmp_path)).l)
    assert "backwards" not in caplog.text


def test_a_snapshot_puts_no_rows_into_another_folder(tmp_path):
    with ParallelizedTask(lake, 2, tmp_path / "first", processes=0) as tasks:
        tasks.reset()
        play(tasks, 50)
        snapshot = tasks.state_dict()
    with ParallelizedTask(lake, 2, tmp_path / "second", processes=0) as tasks:
        tasks.load_state_dict(snapshot)
    assert logged(tmp_path / "second") == []


def lake_without_id(log_dir, rank):
    return Monitor(FrozenLakeEnv(), os.path.join(log_dir, str(rank)))


@pytest.mark.parametrize("path", ["from log_dir", "fixed inside log_dir", "no id"])
def test_evaluations_get_a_file_beside_the_monitors_with_the_steps_of_training(tmp_path, path):
    task_fn = {"from log_dir": lake, "no id": lake_without_id}.get(path, partial(lake_at, tmp_path))
    lengths, scored = [], []
    with ParallelizedTask(task_fn, 2, tmp_path, seed=0, processes=0) as tasks:
        tasks.reset()
        for _ in range(2):
            lengths += play(tasks, 30)
            scored += evaluate(tasks, lambda states: [1, 1], 2).lengths.tolist()
            tasks.load_state_dict(tasks.state_dict())
    [training], [evaluated] = load_runs(tmp_path), load_runs(tmp_path, evaluation=True)
    assert sorted(training.results.lengths) == sorted(lengths)
    assert evaluated.results.lengths.tolist() == scored
    assert evaluated.results.global_steps.tolist() == [60, 60, 120, 120]


@pytest.mark.slow
def test_a_function_that_imports_the_monitor_itself(tmp_path):
    script = """
import sys, gymnasium, psutil
from deeprl_tasks import ParallelizedTask, load_results

def task_fn(log_dir):
    from stable_baselines3.common.monitor import Monitor
    return Monitor(gymnasium.make("CartPole-v1", max_episode_steps=1), log_dir)

with ParallelizedTask(task_fn, 1, sys.argv[1], processes=1, on_failure="resume") as tasks:
    tasks.reset()
    tasks.step([0])
    psutil.Process(tasks.pids[0]).kill()
    tasks.step([0])
print(len(load_results(sys.argv[1])))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "2\n"
