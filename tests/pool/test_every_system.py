"""The pool, recovery and snapshots, with few workers and nothing of POSIX, for every platform."""

import logging
import os
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

from deeprl_tasks import TaskError, TaskTimeout, load_results
from deeprl_tasks.pool.protocol import compiled
from tests.pool.envs import Counter, Walk
from tests.pool.oracle import assert_same
from tests.pool.reliability.faulty import sleep_for_ever
from tests.pool.reliability.watching import kill, wait_for_the_end_of


def play(pool, steps=20):
    return [pool.step([step % 2, 1])[:3] for step in range(steps)]


def test_a_pool_steps_resumes_and_loads_as_one_without_workers(open_pool, tmp_path):
    pool = open_pool(Walk, 2, tmp_path / "pool", seed=0, processes=1, on_failure="resume")
    twin = open_pool(Walk, 2, tmp_path / "twin", seed=0, processes=0)
    assert_same(pool.reset(), twin.reset())
    assert_same(play(pool), play(twin))
    kill(pool.pids[0])
    assert_same(play(pool), play(twin))
    returns = [load_results(tmp_path / name).returns.tolist() for name in ("pool", "twin")]
    assert returns[0] == returns[1] != []
    pool.save(tmp_path / "pool.snapshot")
    play(pool, 7)
    pool.load(tmp_path / "pool.snapshot")
    assert_same(play(pool), play(twin))
    worker = psutil.Process(pool.pids[0])
    pool.close()
    wait_for_the_end_of([worker])


class Drowsy(gymnasium.Wrapper):
    """After action 1, it is slow enough for the caller to fall asleep, and its info needs the pipe."""

    def step(self, action):
        time.sleep(0.01 * action)
        return *self.env.step(action)[:4], {"draws": np.random.random(5000 if action else 2)}


def test_the_compiled_exchange_wakes_both_sides_for_whole_and_partial_steps(open_pool):
    def play_slowly(processes):
        pool = open_pool(lambda: Drowsy(gymnasium.make("CartPole-v1")), 2, seed=0, processes=processes)
        results = [pool.reset()]
        for step in range(24):
            time.sleep(0.01 * (step % 3 == 0))
            tasks = [[0, 1], [0], [0, 1], [1]][step % 4]
            pool.send([step // 4 % 2] * len(tasks), tasks)
            states, rewards, dones, infos = pool.recv()[1]
            results.append((states, rewards, dones, [info["draws"] for info in infos]))
        return results

    assert compiled.step_path() == "compiled"
    assert_same(play_slowly(2), play_slowly(0))


def test_arrays_logs_errors_timeouts_and_restarts(open_pool, caplog):
    table = np.ones(100_000)
    pool = open_pool(lambda: Counter(int(table.sum())), 1, timeout=3, start_timeout=100, on_failure="restart")
    pool.reset()
    pool.apply(lambda task: logging.getLogger("maze").warning("%d steps", task.env.length))
    assert caplog.messages == ["100000 steps"]
    with pytest.raises(TaskError, match="ZeroDivisionError"):
        pool.apply(lambda task: 1 / 0)
    worker = psutil.Process(pool.pids[0])
    with pytest.raises(TaskTimeout):
        pool.apply(lambda task: sleep_for_ever())
    wait_for_the_end_of([worker])
    assert pool.step([0])[3][0]["restarted"]


def test_a_stuck_worker_ends_with_its_parent():
    source = """
import time
from deeprl_tasks import ParallelizedTask

pool = ParallelizedTask("FrozenLake-v1", 1)
pool.apply(lambda task: (print(__import__("os").getpid(), flush=True), time.sleep(600)))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, env=environment) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        wait_for_the_end_of([worker])
