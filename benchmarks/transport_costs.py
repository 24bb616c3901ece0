"""Measures what a message and a byte cost on pipes and on Ray, and estimates throughput on many cores.

    tests/isolated.sh python benchmarks/transport_costs.py [--rounds N] [--gigabits N]

The tasks that costs are measured with do no work. Each cost is the difference between two pools, which
take turns in short windows, since a machine's speed drifts. Ray runs on this machine alone, so the
network's part of the estimate is only its nominal bandwidth.

In the estimate, the workers compute side by side, and the caller then takes their replies one after another:

    first reply = compute + clock cost of its message and bytes
    each other  = max(CPU cost of its message and bytes, bytes / bandwidth)
    steps/s     = steps of all workers / (first reply + (cores - 1) * each other)

It leaves out the policy, the learner, network latency and slow workers.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

import gymnasium
import numpy as np
import ray

from deeprl_tasks import ParallelizedTask

WINDOW_SECONDS = 0.1
#: Eight stacks of Atari frames.
LARGE_BYTES = 8 * 4 * 84 * 84
#: One more local worker costs so little that it shows only among many.
MANY_WORKERS = {"process": 32, "ray": 4}
#: Long enough for every reply to arrive, so that the caller never polls.
PAUSE_SECONDS = 0.01

ROLLOUT_STEPS = 128
TASKS_PER_CORE = 8
TASKS = ("CartPole-v1", "HalfCheetah-v5", "Pong")
LAYOUTS = (("process", 64), ("ray", 64), ("ray", 1000))


class Idle(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)
        self.state = np.ones(size, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.state, {}

    def step(self, action):
        return self.state, 0.0, False, False, {}


class Cost(NamedTuple):
    """Seconds on the clock, and of CPU time in all of the caller's threads."""

    clock: float
    caller: float


def measure(call):
    call()
    calls, start, cpu_start = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < WINDOW_SECONDS:
        call()
        calls += 1
    return Cost(elapsed / calls, (time.process_time() - cpu_start) / calls)


def difference(more, less, units, rounds):
    """What the call ``more`` costs over the call ``less``, for each of ``units``."""
    pairs = [(measure(more), measure(less)) for _ in range(rounds)]
    return Cost(*(statistics.median(a[field] - b[field] for a, b in pairs) / units for field in range(2)))


def step(pool):
    actions = np.zeros(len(pool), int)
    return lambda: pool.step(actions)


def unhurried_step(pool):
    actions = np.zeros(len(pool), int)
    return lambda: (pool.send(actions), time.sleep(PAUSE_SECONDS), pool.recv())


def rollout(pool, steps=ROLLOUT_STEPS):
    return lambda: pool.rollout(lambda states: [0], steps)


def transport_costs(backend, rounds):
    """For a step and for a rollout: the cost of a message there and back, and of a byte of states."""
    with ExitStack() as stack:

        def idle(size, processes, backend=backend):
            pool = ParallelizedTask(lambda: Idle(size), processes or 1, processes=processes, backend=backend)
            stack.enter_context(pool).reset()
            return pool

        inline, small, large, many = (
            idle(4, 0, "process"),
            idle(4, 1),
            idle(LARGE_BYTES, 1),
            idle(4, MANY_WORKERS[backend]),
        )
        others = len(many) - 1
        return {
            ("step", "message"): Cost(
                difference(step(small), step(inline), 1, rounds).clock,
                difference(unhurried_step(many), unhurried_step(small), others, rounds).caller,
            ),
            ("rollout", "message"): Cost(
                difference(rollout(small, 1), step(inline), 1, rounds).clock,
                difference(rollout(many, 1), rollout(small, 1), others, rounds).caller,
            ),
            ("step", "byte"): Cost(
                difference(step(large), step(small), LARGE_BYTES, rounds).clock,
                difference(unhurried_step(large), unhurried_step(small), LARGE_BYTES, rounds).caller,
            ),
            ("rollout", "byte"): difference(
                rollout(large), rollout(small), LARGE_BYTES * ROLLOUT_STEPS, rounds
            ),
        }


def task_costs(name, rounds):
    """The seconds of one step on one core, and the bytes of its state."""
    with ParallelizedTask(name, TASKS_PER_CORE, seed=0, processes=0, kernels=False) as pool:
        size = pool.reset()[0].nbytes
        costs = [measure(lambda: pool.step(pool.sample_actions())).clock for _ in range(rounds)]
    return statistics.median(costs) / TASKS_PER_CORE, size


def estimate(costs, mode, cores, task, bytes_per_second):
    """Steps per second if workers compute side by side, and the caller then takes their replies in turn."""
    seconds, size = task
    steps = TASKS_PER_CORE * (ROLLOUT_STEPS if mode == "rollout" else 1)
    message, byte, sent = costs[mode, "message"], costs[mode, "byte"], steps * size
    first_reply = steps * seconds + message.clock + sent * byte.clock
    each_other = max(message.caller + sent * byte.caller, sent / bytes_per_second)
    return cores * steps / (first_reply + (cores - 1) * each_other)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gigabits", type=float, default=25, help="the caller's network link, per second")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.gigabits > 0:
        parser.error("--rounds and --gigabits must be above 0")

    costs = {"process": transport_costs("process", arguments.rounds)}
    with ray.init("local", num_cpus=MANY_WORKERS["ray"] + 2, include_dashboard=False):
        costs["ray"] = transport_costs("ray", arguments.rounds)
    tasks = {name: task_costs(name, arguments.rounds) for name in TASKS}

    print(f"\n{'Measured':38}{'on the clock':>14}{'caller CPU':>14}")
    for backend, found in costs.items():
        for (mode, what), (clock, caller) in found.items():
            unit, scale = ("us", 1e6) if what == "message" else ("ns", 1e9)
            print(
                f"{backend:9}{f'{unit} a {what} of a {mode}':29}{clock * scale:14.2f}{caller * scale:14.2f}"
            )
    for name, (seconds, size) in tasks.items():
        print(f"{name}: {seconds * 1e6:.1f} us a step, {size:,} bytes a state")

    print(f"\n{'Estimated steps/s':25}" + "".join(f"{f'{name} x {cores}':>16}" for name, cores in LAYOUTS))
    links = {"process": np.inf, "ray": arguments.gigabits * 1e9 / 8}
    for name, task in tasks.items():
        for mode in ("step", "rollout"):
            rates = [
                estimate(costs[backend], mode, cores, task, links[backend]) for backend, cores in LAYOUTS
            ]
            print(f"{name:16}{mode:9}" + "".join(f"{float(f'{rate:.2g}'):16,.0f}" for rate in rates))


if __name__ == "__main__":
    main()
