"""Only for free-threaded Python: the extensions leave the GIL off, and threads can use them side by side."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from sysconfig import get_config_var

import gymnasium.envs.classic_control  # threads that import its modules at once can deadlock
import pytest
from gymnasium import wrappers

import deeprl_tasks
from deeprl_tasks import ParallelizedTask, accelerate
from deeprl_tasks.kernels import has_kernel
from tests.pool.oracle import assert_same

NAMES = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"]


def test_no_extension_turns_the_gil_on():
    files = list(Path(deeprl_tasks.__file__).parent.rglob("_compiled" + get_config_var("EXT_SUFFIX")))
    assert len(files) == 8
    for file in files:  # by itself, since its package may import a simulator
        module_from_spec(spec_from_loader("_compiled", ExtensionFileLoader("_compiled", str(file))))
    assert not sys._is_gil_enabled()


def play_env(name, prepare=accelerate):
    env = prepare(wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(gymnasium.make(name))))
    assert has_kernel(env.unwrapped) == (prepare is accelerate)
    env.action_space.seed(0)
    results = [env.reset(seed=0)[0]]
    for _ in range(2000):
        results.append(env.step(env.action_space.sample())[:4])
        if any(results[-1][2:]):
            results.append(env.reset()[0])
    return results


def test_threads_step_their_own_envs():
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(play_env, NAMES * 2))
    assert_same(together, [play_env(name, lambda env: env) for name in NAMES] * 2)
    assert not sys._is_gil_enabled()


@pytest.mark.parametrize("settings", [{"processes": 0}, {"processes": 0, "kernels": False}, {"processes": 1}])
def test_threads_step_their_own_pools(settings):
    def play(name):
        with ParallelizedTask(name, 4, seed=0, **settings) as pool:
            return [pool.reset(), *(pool.step(pool.sample_actions())[:3] for _ in range(500))]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(play, NAMES))
    assert_same(together, list(map(play, NAMES)))
    assert not sys._is_gil_enabled()
