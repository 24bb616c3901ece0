"""Races the pool against every peer on each row of the performance table, and draws the README's chart.

    python benchmarks/table.py [--only TEXT...] [--rounds N] [--window SECONDS] [--chart FILE]

`make bench` runs this. It prints the table as reStructuredText. Each row is one `deeprl-tasks bench`.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from rows import TIMES, chosen, print_table, ratio_text, row_parser, speed_text

# A name, the number of tasks, and whether the pool must step plain Python envs.
WORK = [
    ("CartPole-v1", 8, False),
    ("CartPole-v1", 1024, False),
    ("HalfCheetah-v5", 8, False),
    ("HalfCheetah-v5", 64, False),
    *((f"{robot}-v5", 8, False) for robot in ("Hopper", "Walker2d", "Ant", "Humanoid")),
    ("LunarLander-v3", 8, False),
    ("BipedalWalker-v3", 8, False),
    ("Pong", 8, False),
    ("Breakout", 8, False),
    ("procgen:coinrun", 8, False),
    ("procgen:coinrun", 64, False),
    ("mpe2.simple_spread_v4:parallel_env", 8, False),
    ("CartPole-v1", 8, True),
    ("CartPole-v1", 64, True),
    ("LunarLander-v3", 8, True),
    ("HalfCheetah-v5", 8, True),
]
# The table's columns. A row has at most one peer of each.
COLUMNS = {
    "EnvPool": ["envpool"],
    "PufferLib": ["pufferlib"],
    "AsyncVectorEnv": ["gymnasium"],
    "SubprocVecEnv": ["sb3"],
    "Other peer": ["ale", "numpy", "supersuit"],
    "Plain loop": ["loop"],
    "Limit": ["limit"],
    "Bare": ["bare"],
}
# The chart has the columns that are other libraries, each with its legend and marker.
CHARTED = {
    "EnvPool": ("EnvPool", "o"),
    "PufferLib": ("PufferLib", "s"),
    "AsyncVectorEnv": ("Gymnasium AsyncVectorEnv", "^"),
    "SubprocVecEnv": ("SB3 SubprocVecEnv", "v"),
    "Other peer": ("ale-py, SuperSuit or Gymnasium's numpy CartPole", "D"),
}


def label(name, count, plain):
    short = name.removeprefix("procgen:").removeprefix("mpe2.").removesuffix(":parallel_env")
    return f"{short} {TIMES} {count:,}{', no kernel' * plain}"


ROWS = {label(*work): work for work in WORK}


def measure(name, count, plain, options):
    """The results of one `bench`, or None if it failed. Peers fork, so each row has a process of its own."""
    command = [sys.executable, "-m", "deeprl_tasks", "bench", name, "-n", str(count), "--json"]
    command += ["--rounds", str(options.rounds), "--window", str(options.window), *["--no-kernels"] * plain]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        print(finished.stderr, file=sys.stderr)
        return None
    return json.loads(finished.stdout)


def ratio(result, column):
    """The pool's speed over that of the column's peer, or None if that has not raced."""
    ratios = result["ratios"]["pool"]
    return next((ratios[peer]["median"] for peer in COLUMNS[column] if peer in ratios), None)


def table_rows(labels, options, results):
    """Runs the races, and also puts each one that succeeds into ``results``."""
    for work in labels:
        if result := measure(*ROWS[work], options):
            results[work], pool = result, result["contenders"]["pool"]
            ratios = (ratio_text(ratio(result, column)) for column in COLUMNS)
            yield [work, pool["path"], speed_text(pool["steps_per_second"]["median"]), *ratios]


def draw(results, path):
    figure = Figure(figsize=(9, 1.8 + 0.33 * len(results)), layout="constrained")
    axes = figure.subplots()
    for order, (column, (legend, marker)) in enumerate(CHARTED.items()):
        points = [(ratio(result, column), row) for row, result in enumerate(results.values())]
        if points := [point for point in points if point[0] is not None]:
            axes.scatter(
                *zip(*points, strict=True), marker=marker, color=f"C{order}", label=legend, zorder=9 - order
            )
    # In a column of their own, EnvPool's figures cover no marker.
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(range(len(results)), [ratio_text(ratio(each, "EnvPool")) for each in results.values()])
    figures.tick_params(length=0, labelcolor="C0")
    figures.set_ylabel("Over EnvPool's speed", color="C0")
    axes.set_xscale("log")
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.08)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{TIMES}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(results)), list(results))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    cores = next(iter(results.values()))["cores"]
    axes.set_xlabel(
        f"The pool's speed over each peer's, on {cores} cores. Right of the line, the pool is faster."
    )
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = row_parser(__doc__, rounds=9, window=0.1)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the chart into this picture")
    options = parser.parse_args()
    rows, results = chosen(parser, options, ROWS), {}
    print_table(["Work", "Path", "Steps/s", *COLUMNS], table_rows(rows, options, results))
    absences = {(peer, reason) for result in results.values() for peer, reason in result["absent"].items()}
    for peer, reason in sorted(absences):
        print(f"Some rows are without {peer}: {reason}.", file=sys.stderr)
    if len(results) < len(rows):
        sys.exit(
            f"{len(rows) - len(results)} of the rows failed, so no chart was drawn. The errors are above."
        )
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
