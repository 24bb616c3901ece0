"""Measures what a task's own ``np.random`` and ``random`` cost its step, in one process.

python benchmarks/own_generators.py [--rounds N] [--window SECONDS]
"""

import argparse
import random
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import gymnasium
import numpy as np

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.cli.bench.race import Contender, race, ratio, windows_of
from deeprl_tasks.common.own_generators import OwnGenerators

TASKS = 16
DRAWS = {"never draws": lambda: 0.0, "np.random": np.random.random, "random": random.random}


class Drift(gymnasium.Env):
    """About as cheap as an env in Python gets, with episodes of 100 steps."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, draw):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.random(), 0
        return np.array([self.place, 0], np.float32), {}

    def step(self, action):
        self.place, self.steps = self.place + action + self.draw(), self.steps + 1
        return np.array([self.place, self.steps], np.float32), 1.0, False, self.steps == 100, {}


def contender(stack, task_fn, has_own):
    with nullcontext() if has_own else patch.object(OwnGenerators, "around", lambda own, function: function):
        pool = stack.enter_context(ParallelizedTask(task_fn, TASKS, processes=0, kernels=False, seed=0))
        pool.reset()
    if not has_own:
        for pooled in pool._scheduler.transport.connection(range(TASKS)).handle.__self__._tasks.values():
            pooled.generators.get = dict
    return Contender("", windows_of(pool.step, [pool.sample_actions() for _ in range(50)], TASKS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--window", type=float, default=0.03)
    options = parser.parse_args()
    rows = {name: partial(Drift, draw) for name, draw in DRAWS.items()} | {"CartPole": "CartPole-v1"}
    for name, task_fn in rows.items():
        with ExitStack() as stack:
            own, shared = (contender(stack, task_fn, has_own) for has_own in (True, False))
            race([own, shared], options.window, options.rounds)
        cost = ratio(shared, own).median - 1
        print(f"{name:12} {1e6 / np.median(shared.rates):5.2f} us a step, {cost:+.1%} with its own")


if __name__ == "__main__":
    main()
