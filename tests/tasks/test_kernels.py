"""What the kernels of Box2D, Atari and Procgen have in common: only speed may give them away."""

import os
import signal

import gymnasium
import pytest

from deeprl_tasks import make
from tests.tasks.twins import Twins

# Their episodes are short, so that each test meets many ends.
TASKS = {
    "LunarLanderContinuous-v3": {"enable_wind": True, "max_episode_steps": 90},
    "BipedalWalkerHardcore-v3": {"max_episode_steps": 50},
    "Breakout": {"max_frames": 300, "sticky_actions": True},
    "procgen:bossfight": {},
}


def task_fn(name):
    options = TASKS[name]
    return lambda log_dir: make(name, log_dir, **options)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.sweep(at_most=2)
def test_any_mix_of_commands_equals_the_plain_path(name, tmp_path):
    with Twins(task_fn(name), 3, folder=tmp_path) as twins:
        twins.mix_commands(rounds=2, steps=15)
        twins.compare_files()


@pytest.mark.parametrize("name", TASKS)
def test_without_autoreset(name):
    with Twins(task_fn(name), 2, autoreset=False) as twins:
        while twins.ends < 4:
            twins.step()
        twins.expect("kernel")


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.sweep(at_most=2)
def test_a_killed_worker_resumes_where_it_was(name):
    with Twins(task_fn(name), 2, processes=1, on_failure="resume") as twins:
        twins.play(100)
        os.kill(twins.fast.pids[0], signal.SIGKILL)
        twins.play(40)
        twins.expect("kernel")


@pytest.mark.ray
@pytest.mark.parametrize("name", TASKS)
def test_on_ray(name, ray_cluster):
    with Twins(task_fn(name), 2, processes=1, backend="ray") as twins:
        twins.play(100)
        twins.expect("kernel")


@pytest.mark.parametrize("name", TASKS)
def test_a_wrapper_or_a_video_in_mid_episode_keeps_the_kernel(name, tmp_path):
    def wrap(task):
        task.env = gymnasium.wrappers.TransformReward(task.env, lambda reward: reward - 3)

    def unwrap(task):
        task.env = task.env.env

    with Twins(task_fn(name), 2) as twins:
        twins.play(7)
        twins.both("apply", wrap, [0])
        twins.expect("kernel")
        twins.play(30)
        twins.both("apply", unwrap, [0])
        twins.play(30)
        twins.expect("kernel")
        twins.fast.record_video(tmp_path, ids=[1])
        twins.play(3)
        twins.expect("kernel")
        twins.fast.stop_recording()
        twins.play(30)
        twins.expect("kernel")
        assert twins.fast.video_paths()


@pytest.mark.parametrize("name", TASKS)
def test_a_subclass_of_the_task_keeps_the_kernel(name):
    def subclassed(log_dir):
        task = task_fn(name)(log_dir)
        task.__class__ = type("Subclass", (type(task),), {})
        return task

    with Twins(subclassed, 1) as twins:
        twins.play(5)
        twins.expect("kernel")
