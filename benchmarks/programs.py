"""Pools and loops as programs of their own, each with its own variables and version of the package."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.cli.bench.race import Contender, windows_of

BATCHES, ROLLOUT_STEPS = 509, 256


class Program(Contender):
    """Some copies of a program that steps a "pool" or a "loop". Their rates add up."""

    def __init__(self, stack, kind, name, count, arguments, copies=1, **variables):
        super().__init__(kind, self._window)
        command = [sys.executable, __file__, json.dumps([kind, name, count, arguments])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._processes = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))
            for _ in range(copies)
        ]
        #: For each turn, the CPU seconds that one call took in the program's own process.
        self.cpu_seconds = {}
        self.window(0.1)

    def _window(self, seconds):
        for process in self._processes:
            print(seconds, file=process.stdin)
        answers = [process.stdout.readline().split() for process in self._processes]
        if not all(answers):
            raise RuntimeError("A contender's program has ended. Its error is above.")
        # The timed window of a turn comes last, and replaces the figure of the warm-up.
        rate, self.cpu_seconds[len(self.rates)] = np.array(answers, float).sum(axis=0)
        return rate


def policy(states):
    return (states @ np.array([0.3, -0.2, 0.1, -0.4], np.float32) > 0).astype(np.int64)


def start_pool(stack, name, count, rollout=False, **arguments):
    """A function of a batch of actions, the batches, and the number of task steps in one call."""
    pool = stack.enter_context(ParallelizedTask(name, count, seed=0, **arguments))
    pool.reset()
    if rollout:
        return partial(pool.rollout, policy), [ROLLOUT_STEPS], count * ROLLOUT_STEPS
    return pool.step, [pool.sample_actions() for _ in range(BATCHES)], count


def start_loop(stack, name, count, rollout=False):
    envs = [stack.enter_context(gymnasium.make(name)) for _ in range(count)]
    states = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    space = envs[0].action_space
    plain = int if isinstance(space, gymnasium.spaces.Discrete) else np.asarray

    def step(actions):
        for env, action in zip(envs, actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def act_and_step(_):
        for row, action in enumerate(policy(states).tolist()):
            state, _, terminated, truncated, _ = envs[row].step(action)
            states[row] = envs[row].reset()[0] if terminated or truncated else state

    batches = [[plain(space.sample()) for _ in envs] for _ in range(BATCHES)]
    return act_and_step if rollout else step, batches, count


def serve(kind, name, count, arguments):
    """For each line of input, step for that many seconds. Answer with the rate and a call's CPU time."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # simulators print
    with ExitStack() as stack:
        step, batches, size = {"pool": start_pool, "loop": start_loop}[kind](stack, name, count, **arguments)
        window = windows_of(step, batches, size)
        for line in sys.stdin:
            cpu, clock = time.process_time(), time.perf_counter()
            rate = window(float(line))
            busy = (time.process_time() - cpu) / (time.perf_counter() - clock)
            print(rate, busy * size / rate, file=answers, flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
