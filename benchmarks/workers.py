"""What worker processes cost: the time to a pool's first step, and the memory (PSS) of all its processes.

    python benchmarks/workers.py [COMMIT_OR_FOLDER] [--only TEXT...] [--rounds N]

With another version of the package, as for baseline.py, the two take turns. The caller's memory is included.
"""

import json
import os
import subprocess
import sys
from statistics import median

from baseline import ROOT, checkout
from rows import chosen, print_table, row_parser

#: Each row's task, as source, and its number of tasks, which get a process each.
ROWS = {
    "CartPole, 1 worker": ('"CartPole-v1"', 1),
    "CartPole, 2 workers": ('"CartPole-v1"', 2),
    "CartPole, 64 workers": ('"CartPole-v1"', 64),
    "LunarLander from a function, 64 workers": ('lambda: gymnasium.make("LunarLander-v3")', 64),
}
PROGRAM = """
import json, time, gymnasium, psutil
from deeprl_tasks import ParallelizedTask

began = time.perf_counter()
with ParallelizedTask({task}, {count}, processes={count}, kernels=False) as pool:
    pool.reset()
    pool.step(pool.sample_actions())
    seconds = time.perf_counter() - began
    for _ in range(100):
        pool.step(pool.sample_actions())
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    print(json.dumps([seconds, sum(each.memory_full_info().pss for each in processes) / 2**20]))
"""


def costs(task, count, folder):
    command = [sys.executable, "-c", PROGRAM.format(task=task, count=count)]
    output = subprocess.check_output(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(folder)})
    return json.loads(output.splitlines()[-1])


def measure(task, count, folders, rounds):
    """The cells of a row. Small pools start quickly, and so get more rounds."""
    runs = [[costs(task, count, each) for each in folders] for _ in range(rounds * (5 if count < 8 else 1))]
    for version in zip(*runs, strict=True):
        seconds, mebibytes = map(median, zip(*version, strict=True))
        yield from (f"{seconds:.3f}", f"{mebibytes:,.0f}")


def main():
    parser = row_parser(__doc__, rounds=1, window=0)
    parser.add_argument("version", metavar="COMMIT_OR_FOLDER", nargs="?")
    options = parser.parse_args()
    folders = {"now": ROOT, **({"before": checkout(options.version)} if options.version else {})}
    rows = (
        [label, *measure(*ROWS[label], folders.values(), options.rounds)]
        for label in chosen(parser, options, ROWS)
    )
    print_table(["Pool", *(f"{unit} {name}" for name in folders for unit in ("Seconds", "MiB"))], rows)


if __name__ == "__main__":
    main()
