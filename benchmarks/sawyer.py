"""Races Meta-World's tasks against the plain envs and EnvPool, and times a clone.

    python benchmarks/sawyer.py [--only TEXT...] [--rounds N] [--window SECONDS]

`make bench-metaworld` runs this in the right environment. Resets are included. Each row has 8 envs, but
a set has one for each of its tasks. EnvPool has no sets.
"""

import time
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import metaworld
import numpy as np
from rows import TIMES, chosen, print_table, ratio_text, row_parser, speed_text

from deeprl_tasks import MetaWorld, ParallelizedTask, adapters
from deeprl_tasks.cli.bench.native import fastest_env_pool
from deeprl_tasks.cli.bench.race import Contender, Spread, race, ratio, windows_of
from deeprl_tasks.common.cores import usable_cores

ROWS = {name: [name] * 8 for name in ("reach", "pick-place", "drawer-open", "box-close")} | {
    label: [name.partition(":")[2] for name in getattr(MetaWorld, label)] for label in ("MT10", "MT50")
}


def own_env(name):
    env = metaworld.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-v3-goal-observable"](seed=0)
    env._freeze_rand_vec, env.seeded_rand_vec = False, True
    env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)
    return env


def clone_in_steps(name):
    """A clone's time over that of one task's step in the same pool, late in an episode."""
    with ParallelizedTask(f"metaworld:{name}", 2, seed=0, processes=0) as tasks:
        tasks.reset()
        start = time.perf_counter()
        for _ in range(400):
            tasks.step(tasks.sample_actions())
        step, times = (time.perf_counter() - start) / 800, []
        for _ in range(9):
            start = time.perf_counter()
            tasks.clone(0, [1])
            times.append(time.perf_counter() - start)
    return np.median(times) / step


def measure(names, window, rounds):
    env_fns, count = [partial(own_env, name) for name in names], len(names)
    batches = np.random.default_rng(0).uniform(-1, 1, (509, count, 4)).astype(np.float32)
    contenders = {}
    with ExitStack() as stack:

        def add(name, envs):
            stack.enter_context(closing(envs)).reset()
            contenders[name] = Contender(name, windows_of(envs.step, batches, count))

        add("plain", gymnasium.vector.SyncVectorEnv(env_fns))
        add("kernels", adapters.SyncVectorEnv(env_fns))
        add("pool", ParallelizedTask([f"metaworld:{name}" for name in names], count, seed=0))
        if len(set(names)) == 1:
            task_id = f"MetaWorld/{names[0].title().replace('-', '')}-v3"
            started = fastest_env_pool(task_id, {}, list(batches), usable_cores(), stack)
            contenders["EnvPool"] = Contender("EnvPool", *started)
        race(list(contenders.values()), window, rounds)
    pairs = ("kernels", "plain"), ("pool", "plain"), ("pool", "EnvPool")
    ratios = [ratio(contenders[a], contenders[b]).median if b in contenders else None for a, b in pairs]
    clone = f"{clone_in_steps(names[0]):.0f}" if len(set(names)) == 1 else ""
    return [speed_text(Spread.of(contenders["pool"].rates).median), *map(ratio_text, ratios), clone]


def main():
    parser = row_parser(__doc__, rounds=7, window=0.25)
    options = parser.parse_args()
    labels = chosen(parser, options, ROWS)
    rows = ([label, *measure(ROWS[label], options.window, options.rounds)] for label in labels)
    heading = [f"One process, {TIMES} plain", f"Pool, {TIMES} plain", f"Pool, {TIMES} EnvPool"]
    print_table(["Task", "Pool, steps/s", *heading, "Clone, in steps"], rows)


if __name__ == "__main__":
    main()
