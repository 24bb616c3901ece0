"""Races the pool on plain envs and kernels against loops, and against its own other modes.

    python benchmarks/step_path.py [--only TEXT...] [--rounds N] [--window SECONDS]

"Limit" is one independent loop on each core, and "Python path" the pool without the C extensions.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from programs import Program
from rows import TIMES, chosen, print_table, ratio_text, row_parser, speed_text

import deeprl_tasks
from deeprl_tasks.cli.bench.race import race, ratio

RESUME = {"on_failure": "resume", "timeout": 60}
PLAIN, ALL = {"kernels": False}, ["limit", "loop", "resume", "python"]
#: The env, the number of tasks, the rest of the label, the pool's arguments, and the other contenders.
WORK = [
    ("CartPole-v1", 8, ", no kernel", PLAIN, ALL),
    ("CartPole-v1", 64, ", no kernel", PLAIN, ALL),
    ("LunarLander-v3", 8, ", no kernel", PLAIN, ALL),
    ("HalfCheetah-v5", 8, ", no kernel", PLAIN, ALL),
    ("CartPole-v1", 8, ", no kernel, rollout", PLAIN | {"rollout": True}, ["limit"]),
    ("CartPole-v1", 8, ", no kernel, processes=0", PLAIN | {"processes": 0}, ["loop"]),
    ("CartPole-v1", 64, ", no kernel, 64 processes", PLAIN | {"processes": 64}, []),
    ("CartPole-v1", 8, ", no kernel, all cores busy", PLAIN | {"busy": True}, []),
    ("CartPole-v1", 8, "", {}, ["resume"]),
    ("CartPole-v1", 8, ", processes=0", {"processes": 0}, []),
    ("CartPole-v1", 1024, "", {}, ["resume"]),
]
ROWS = {f"{name} {TIMES} {count:,}{words}": (name, count, *rest) for name, count, words, *rest in WORK}
#: Each column has the speed of one contender over that of another.
COLUMNS = {
    "Over the limit": ("pool", "limit"),
    "Over a loop": ("pool", "loop"),
    "Resume": ("resume", "pool"),
    "Python path": ("python", "pool"),
    "Python path over a loop": ("python", "loop"),
}


def keep_cores_busy(stack):
    for _ in range(os.cpu_count()):
        program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(program.kill)


def copy_without_extensions(stack):
    """A folder with the package as an install without a compiler has it."""
    folder, left_out = stack.enter_context(tempfile.TemporaryDirectory()), ("*.so", "*.pyd")
    package = Path(deeprl_tasks.__file__).parent
    shutil.copytree(package, Path(folder, package.name), ignore=shutil.ignore_patterns(*left_out))
    return folder


def measure(name, count, arguments, others, options):
    arguments, cores = dict(arguments), os.cpu_count()
    busy, as_loop = arguments.pop("busy", False), {"rollout": arguments.get("rollout", False)}
    with ExitStack() as stack:
        pool, loop = partial(Program, stack, "pool", name, count), partial(Program, stack, "loop", name)
        builders = {
            "pool": lambda: pool(arguments),
            "limit": lambda: loop(max(count // cores, 1), as_loop, copies=min(cores, count)),
            "loop": lambda: loop(count, as_loop),
            "resume": lambda: pool(arguments | RESUME),
            "python": lambda: pool(arguments, PYTHONPATH=copy_without_extensions(stack)),
        }
        field = {key: builders[key]() for key in ["pool", *others]}
        if busy:
            keep_cores_busy(stack)
        race(list(field.values()), options.window, options.rounds)
    ratios = (ratio(field[a], field[b]).median if {a, b} <= set(field) else None for a, b in COLUMNS.values())
    cpu = f"{median(field['pool'].cpu_seconds.values()) * 1e6:,.0f} \N{MICRO SIGN}s"
    return [speed_text(median(field["pool"].rates)), *map(ratio_text, ratios), cpu]


def main():
    parser = row_parser(__doc__, rounds=21, window=0.15)
    options = parser.parse_args()
    rows = ([label, *measure(*ROWS[label], options)] for label in chosen(parser, options, ROWS))
    print_table(["Work", "Steps/s", *COLUMNS, "Caller's CPU"], rows)


if __name__ == "__main__":
    main()
