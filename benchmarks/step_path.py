"""Races the pool on plain envs and kernels against the limit, its own other modes, and another checkout.

    python benchmarks/step_path.py [--baseline FOLDER] [--only ROW] [--rounds N]

Each contender is a program of its own, so that ``--baseline`` can be another version of the package. They
take turns, and each ratio is a median over the rounds. "The limit" is one independent loop per core.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import cycle
from statistics import median

import gymnasium
import numpy as np

WINDOW_SECONDS = 0.15
ROLLOUT_STEPS = 256
RESUME = {"on_failure": "resume", "timeout": 60}
PLAIN = {"kernels": False}
#: The env, the number of tasks, the pool's arguments, and the contenders beside the pool.
ROWS = {
    "CartPole x 8": ("CartPole-v1", 8, PLAIN, ["limit", "loop", "resume", "python"]),
    "CartPole x 64": ("CartPole-v1", 64, PLAIN, ["limit", "resume", "python"]),
    "LunarLander x 8": ("LunarLander-v3", 8, PLAIN, ["limit", "resume", "python"]),
    "HalfCheetah x 8": ("HalfCheetah-v5", 8, PLAIN, ["limit", "resume", "python"]),
    "CartPole x 8, rollout": ("CartPole-v1", 8, PLAIN | {"rollout": True}, ["limit"]),
    "CartPole x 8, processes=0": ("CartPole-v1", 8, PLAIN | {"processes": 0}, ["loop"]),
    "CartPole x 64, 64 processes": ("CartPole-v1", 64, PLAIN | {"processes": 64, "start_method": "fork"}, []),
    "CartPole x 8, busy cores": ("CartPole-v1", 8, PLAIN | {"busy": True}, []),
    "kernel x 8": ("CartPole-v1", 8, {}, ["resume"]),
    "kernel x 8, processes=0": ("CartPole-v1", 8, {"processes": 0}, []),
    "kernel x 1,024": ("CartPole-v1", 1024, {}, ["resume"]),
}


def policy(states):
    return (states @ np.array([0.3, -0.2, 0.1, -0.4], np.float32) > 0).astype(np.int64)


def pool_stepper(stack, name, count, rollout=False, **arguments):
    """A function that steps, and the number of task steps in one call."""
    from deeprl_tasks import ParallelizedTask

    pool = stack.enter_context(ParallelizedTask(name, count, seed=0, **arguments))
    pool.reset()
    if rollout:
        return lambda: pool.rollout(policy, ROLLOUT_STEPS), count * ROLLOUT_STEPS
    batches = cycle([pool.sample_actions() for _ in range(1000)])
    return lambda: pool.step(next(batches)), count


def loop_stepper(stack, name, count, rollout=False):
    envs = [stack.enter_context(gymnasium.make(name)) for _ in range(count)]
    states = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    space = envs[0].action_space
    plain = int if isinstance(space, gymnasium.spaces.Discrete) else np.asarray
    batches = cycle([[plain(space.sample()) for _ in envs] for _ in range(1000)])

    def step():
        for env, action in zip(envs, next(batches), strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def act_and_step():
        for row, action in enumerate(policy(states).tolist()):
            state, _, terminated, truncated, _ = envs[row].step(action)
            states[row] = envs[row].reset()[0] if terminated or truncated else state

    return act_and_step if rollout else step, count


def serve(kind, name, count, arguments):
    """For each line of input, step for a window and print the rate and this process's CPU time per call."""
    with ExitStack() as stack:
        stepper = {"pool": pool_stepper, "loop": loop_stepper}[kind]
        step, size = stepper(stack, name, count, **arguments)
        for line in sys.stdin:
            calls, cpu, began = 0, time.process_time(), time.perf_counter()
            while (elapsed := time.perf_counter() - began) < float(line):
                step()
                calls += 1
            print(calls * size / elapsed, (time.process_time() - cpu) / calls, flush=True)


class Contender:
    """Some copies of a program that serves windows. Their rates add up."""

    def __init__(self, stack, *work, copies=1, **variables):
        command = [sys.executable, __file__, "--serve", json.dumps(work)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._programs = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))
            for _ in range(copies)
        ]
        self.rates, self.cpu_seconds = [], []

    def window(self, seconds):
        for program in self._programs:
            print(seconds, file=program.stdin)
        return np.sum([list(map(float, each.stdout.readline().split())) for each in self._programs], axis=0)

    def take_turn(self):
        time.sleep(0.01)  # the last contender's workers stop polling
        self.window(WINDOW_SECONDS / 5)
        rate, cpu_seconds = self.window(WINDOW_SECONDS)
        self.rates.append(rate)
        self.cpu_seconds.append(cpu_seconds)


def keep_cores_busy(stack):
    for _ in range(os.cpu_count()):
        program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(program.kill)


def race(label, baseline, rounds):
    name, count, arguments, others = ROWS[label]
    arguments, cores = dict(arguments), os.cpu_count()
    busy, as_loop = arguments.pop("busy", False), {"rollout": arguments.get("rollout", False)}
    with ExitStack() as stack:
        builders = {
            "pool": lambda: Contender(stack, "pool", name, count, arguments),
            "limit": lambda: Contender(stack, "loop", name, count // cores, as_loop, copies=cores),
            "loop": lambda: Contender(stack, "loop", name, count, as_loop),
            "resume": lambda: Contender(stack, "pool", name, count, arguments | RESUME),
            "python": lambda: Contender(stack, "pool", name, count, arguments, DEEPRL_TASKS_COMPILED="0"),
            "baseline": lambda: Contender(stack, "pool", name, count, arguments, PYTHONPATH=baseline),
        }
        contenders = {key: builders[key]() for key in ["pool", *others, *(["baseline"] if baseline else [])]}
        for contender in contenders.values():
            contender.window(0.1)
        if busy:
            keep_cores_busy(stack)
        shuffler = random.Random(0)
        for _ in range(rounds):
            for contender in shuffler.sample(list(contenders.values()), len(contenders)):
                contender.take_turn()
    report(label, contenders.pop("pool"), contenders)


def report(label, pool, others):
    figures = [f"{median(pool.rates):,.0f} steps/s"]
    for key, other in others.items():
        ratio = median(np.divide(pool.rates, other.rates))
        is_mode = key in ("resume", "python")
        figures.append(f"{key} at {1 / ratio:.2f}" if is_mode else f"{ratio:.2f} x {key}")
    figures.append(f"caller's CPU {median(pool.cpu_seconds) * 1e6:,.0f} us")
    if "baseline" in others:
        figures.append(f"{median(np.divide(pool.cpu_seconds, others['baseline'].cpu_seconds)):.2f} of its")
    print(f"{label:29}", "; ".join(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", help="a checkout of another version")
    parser.add_argument("--only", action="append", help="a row's name; may be given several times")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*json.loads(args.serve))
    for label in args.only or ROWS:
        race(label, args.baseline, args.rounds)


if __name__ == "__main__":
    main()
