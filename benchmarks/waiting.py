"""Text envs that wait: threads=True against Gymnasium's AsyncVectorEnv and a plain thread pool.

    python benchmarks/waiting.py

The first table has the time of a step of all tasks, and the memory (PSS) of all processes. The second has the
share of the time that tasks are busy, if each step takes from half of --wait to five times as long. Each row
is measured in a new process. AsyncVectorEnv gets at most 256 envs, since each takes a process.
"""

import asyncio
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import product

import gymnasium
import psutil
from rows import chosen, positive, print_table, row_parser

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_asyncio
from deeprl_tasks.cli.bench.race import Spread, windows_of

MOST_PROCESSES, ACTION = 256, "Look around."


class Waits(gymnasium.Env):
    """Its reward is the time that it was meant to wait."""

    observation_space = action_space = gymnasium.spaces.Text(10_000)

    def __init__(self, shortest, longest):
        self.bounds = shortest, longest

    def reset(self, seed=None, options=None):
        return "You are in a room.", {}

    def step(self, action):
        time.sleep(seconds := random.uniform(*self.bounds))
        return "It is dark here. " * 60, seconds, False, False, {"role": "user"}


@contextmanager
def ours(make, count):
    with ParallelizedTask(make, count, threads=True) as pool:
        pool.reset()
        yield pool.step


@contextmanager
def thread_pool(make, count):
    envs = [make() for _ in range(count)]
    with ThreadPoolExecutor(count) as threads:
        yield lambda actions: list(threads.map(Waits.step, envs, actions))


@contextmanager
def async_vector_env(make, count):
    with closing(gymnasium.vector.AsyncVectorEnv([make] * count, shared_memory=False)) as envs:
        envs.reset()
        yield envs.step


def in_lockstep(contender, count, options):
    with contender(partial(Waits, options.wait, options.wait), count) as step:
        window = windows_of(step, [(ACTION,) * count], 1)
        window(0)
        rate = Spread.of([window(options.window) for _ in range(options.rounds)]).median
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in processes)
    return [f"{count:,}", f"{1 / rate:.3f}", f"{memory / 2**20:.0f}"]


def by_step(pool, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pool.step([ACTION] * len(pool))


def by_recv(pool, seconds):
    deadline, ids = time.monotonic() + seconds, range(len(pool))
    while time.monotonic() < deadline:
        pool.send([ACTION] * len(ids), ids)
        ids, _ = pool.recv(1)
    pool.send([ACTION] * len(ids), ids)
    pool.recv()  # so that no task is pending


def by_handles(pool, seconds):
    deadline = time.monotonic() + seconds

    async def play(task):
        while time.monotonic() < deadline:
            await task.step(ACTION)

    async def play_all():
        async with to_asyncio(pool) as each:
            await asyncio.gather(*map(play, each))

    asyncio.run(play_all())


class Uneven(Waits):
    """Notes when each step began, and how long it was meant to wait."""

    def step(self, action):
        began, result = time.monotonic(), super().step(action)
        vars(self).setdefault("steps", []).append((began, result[1]))
        return result


def busy_share(play, count, options):
    """From each task's first step to the start of its last, so that the run's two ends do not count."""
    with ParallelizedTask(partial(Uneven, options.wait / 2, options.wait * 5), count, threads=True) as pool:
        pool.reset()
        play(pool, max(options.window * options.rounds, 20 * options.wait))
        records = pool.get_attr("steps")
    busy = sum(seconds for steps in records for _, seconds in steps[:-1])
    return [f"{count:,}", f"{busy / (sum(steps[-1][0] - steps[0][0] for steps in records) or 1):.0%}"]


def main():
    parser = row_parser(__doc__, rounds=5, window=0.5)
    parser.add_argument("--tasks", type=positive(int), nargs="+", default=[256, 1024])
    parser.add_argument("--wait", type=positive(float), default=0.1, metavar="SECONDS")
    options = parser.parse_args()
    even = {"threads=True": ours, "ThreadPoolExecutor": thread_pool, "AsyncVectorEnv": async_vector_env}
    uneven = {"step": by_step, "recv(1)": by_recv, "to_asyncio": by_handles}
    labels = chosen(parser, options, [*even, *uneven])

    def rows(measure, contenders):
        for label, count in product(labels, options.tasks):
            if label in contenders and (count <= MOST_PROCESSES or label != "AsyncVectorEnv"):
                with ProcessPoolExecutor(1) as executor:
                    yield [label, *executor.submit(measure, contenders[label], count, options).result()]

    print_table(["Pool", "Tasks", "Seconds a step", "MiB"], rows(in_lockstep, even))
    print_table(["Stepped by", "Tasks", "Busy"], rows(busy_share, uneven))


if __name__ == "__main__":
    main()
