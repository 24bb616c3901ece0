"""Races the pool on plain envs and kernels against the limit, and against its own other modes.

    python benchmarks/step_path.py [--only TEXT...] [--rounds N] [--window SECONDS] [--baseline COMMIT]

"The limit" is one independent loop on each core.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from statistics import median

from baseline import checkout
from programs import Program
from rows import chosen, row_parser

from deeprl_tasks.cli.bench.race import race, ratio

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


def keep_cores_busy(stack):
    for _ in range(os.cpu_count()):
        program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(program.kill)


def measure(label, options):
    name, count, arguments, others = ROWS[label]
    arguments, cores = dict(arguments), os.cpu_count()
    busy, as_loop = arguments.pop("busy", False), {"rollout": arguments.get("rollout", False)}
    with ExitStack() as stack:
        pool, loop = partial(Program, stack, "pool", name, count), partial(Program, stack, "loop", name)
        builders = {
            "pool": lambda: pool(arguments),
            "limit": lambda: loop(count // cores, as_loop, copies=cores),
            "loop": lambda: loop(count, as_loop),
            "resume": lambda: pool(arguments | RESUME),
            "python": lambda: pool(arguments, DEEPRL_TASKS_COMPILED="0"),
            "baseline": lambda: pool(arguments, PYTHONPATH=str(options.baseline)),
        }
        contenders = {
            key: builders[key]() for key in ["pool", *others, *["baseline"] * bool(options.baseline)]
        }
        if busy:
            keep_cores_busy(stack)
        race(list(contenders.values()), options.window, options.rounds)
    report(label, contenders.pop("pool"), contenders)


def report(label, pool, others):
    figures = [f"{median(pool.rates):,.0f} steps/s"]
    for key, other in others.items():
        over = ratio(pool, other).median
        figures.append(f"{key} at {1 / over:.2f}" if key in ("resume", "python") else f"{over:.2f} x {key}")
    figures.append(f"caller's CPU {median(pool.cpu_seconds.values()) * 1e6:,.0f} us")
    if "baseline" in others:
        before = others["baseline"].cpu_seconds
        figures.append(f"{median(now / before[turn] for turn, now in pool.cpu_seconds.items()):.2f} of its")
    print(f"{label:29}", "; ".join(figures), flush=True)


def main():
    parser = row_parser(__doc__, rounds=21, window=0.15)
    parser.add_argument(
        "--baseline", type=checkout, metavar="COMMIT_OR_FOLDER", help="another version to race"
    )
    options = parser.parse_args()
    for label in chosen(parser, options, ROWS):
        measure(label, options)


if __name__ == "__main__":
    main()
