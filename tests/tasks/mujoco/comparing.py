"""A pool on the kernels beside one that steps Gymnasium's envs themselves."""

import inspect

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from deeprl_tasks import ParallelizedTask

ROBOTS = [
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"),
    *("InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"),
]
# Pusher-v4 needs MuJoCo 2.
NAMES = [f"{robot}-v{version}" for robot in ROBOTS for version in (4, 5) if (robot, version) != ("Pusher", 4)]
COUNT = 3


def bits(value):
    """``value`` in a form that is equal only if all its types, bits and keys, in their order, are."""
    if isinstance(value, dict):
        return [(key, bits(item)) for key, item in value.items() if key != "t"]  # an episode's time
    if isinstance(value, list | tuple):
        return list(map(bits, value))
    array = np.asarray(value)
    return type(value), array.dtype, array.shape, array.tobytes()


def random_options(name, shared_seed, own_seed):
    """Arguments for the env. Those that decide the state's shape depend on the first seed alone."""
    shared, own = np.random.default_rng(shared_seed), np.random.default_rng([shared_seed, own_seed])
    options = {"max_episode_steps": int(own.integers(10, 60))}
    for key, parameter in inspect.signature(
        load_env_creator(gymnasium.spec(name).entry_point)
    ).parameters.items():
        usual = parameter.default
        if isinstance(usual, bool):
            options[key] = bool((own if key.startswith("terminate") else shared).integers(2))
        elif key == "frame_skip":
            options[key] = int(own.integers(1, 5))
        elif key == "main_body":
            options[key] = ["torso", 2][own.integers(2)]
        elif key.endswith(("_weight", "_reward")):
            kind = (float, int, np.float32, np.float64)[own.integers(4)]
            options[key] = kind(usual * own.uniform(0, 3))
        elif key == "healthy_state_range":
            options[key] = (-own.uniform(3, 30), own.uniform(3, 30))
        elif key.endswith("cost_range"):
            options[key] = (own.uniform(0, 0.01), own.uniform(0.01, 0.2))
        elif key.endswith("_range"):
            options[key] = tuple(bound * own.uniform(0.7, 1.2) for bound in usual)
        elif key == "reset_noise_scale":
            options[key] = usual * own.uniform(0, 2)
    return options


class Twins:
    """Gives each command to both pools, and checks that they answer alike."""

    def __init__(self, task_fn, processes=0, folders=(None, None), **settings):
        self.fast = ParallelizedTask(task_fn, COUNT, folders[0], seed=0, processes=processes, **settings)
        plain = {"autoreset": settings.get("autoreset", True), "kernels": False}
        self.plain = ParallelizedTask(task_fn, COUNT, folders[1], seed=0, processes=0, **plain)
        self.generator = np.random.default_rng(0)
        self.ends = 0

    def __enter__(self):
        self.both(lambda pool: pool.reset())
        return self

    def __exit__(self, *exception):
        self.fast.close()
        self.plain.close()

    def both(self, command):
        ours, theirs = command(self.fast), command(self.plain)
        assert bits(ours) == bits(theirs)
        return ours

    def step(self, ids=None, scale=1.0):
        dtype = (np.float16, np.float32, np.float64)[self.generator.integers(3)]
        shape = (COUNT if ids is None else len(ids), self.plain.action_dim)
        actions = self.generator.normal(0, scale, shape).astype(dtype)

        def step(pool):
            states, rewards, dones, infos = pool.step(actions, ids)
            return states, rewards, dones, list(infos), pool.reset_infos

        dones = self.both(step)[2]
        self.ends += dones.sum()
        return dones

    def play(self, steps):
        for _ in range(steps):
            self.step()

    def some(self):
        return self.generator.permutation(COUNT)[: self.generator.integers(1, COUNT)].tolist()
