"""Times ``load_results`` beside Stable-Baselines3's, on episode files that it writes to a temporary folder.

    python benchmarks/load_results.py [--rows N] [--files N] [--rounds N]

The loaders take turns, since a machine's speed drifts. The ratio is a median over rounds, with its quartiles.
"""

import argparse
import tempfile
import time

import numpy as np
from stable_baselines3.common.monitor import load_results as sb3_load_results

from deeprl_tasks import load_results
from deeprl_tasks.cli.bench.race import Spread

CHUNK_ROWS = 100_000
LOADERS = {
    "deeprl_tasks": lambda folder: load_results(folder).returns,
    "Stable-Baselines3": lambda folder: sb3_load_results(folder)["r"].to_numpy(),
}


def write_log(path, rows, generator):
    """Returns the sum of the file's returns."""
    total, clock = 0.0, 0.0
    with open(path, "w") as file:
        file.write('#{"t_start": 1700000000.0, "env_id": "CartPole-v1"}\nr,l,t\n')
        for start in range(0, rows, CHUNK_ROWS):
            lengths = generator.integers(8, 500, min(CHUNK_ROWS, rows - start))
            times = clock + np.cumsum(lengths) / 1e4
            pairs = zip(lengths.tolist(), times.tolist(), strict=True)
            file.writelines(f"{length}.000000,{length},{end:.6f}\n" for length, end in pairs)
            total, clock = total + lengths.sum(), times[-1]
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--files", type=int, default=1, help="a pool writes one; SB3 writes one per env")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rows, generator = args.rows // args.files, np.random.default_rng(0)
    seconds = {name: [] for name in LOADERS}
    with tempfile.TemporaryDirectory() as folder:
        total = sum(write_log(f"{folder}/{n}.monitor.csv", rows, generator) for n in range(args.files))
        for turn in range(args.rounds):
            for name in sorted(LOADERS, reverse=turn % 2 == 1):
                start = time.perf_counter()
                returns = LOADERS[name](folder)
                seconds[name].append(time.perf_counter() - start)
                if (len(returns), returns.sum()) != (rows * args.files, total):
                    raise SystemExit(f"{name} did not load the episodes that were written.")

    print(f"Seconds to load {rows * args.files:,} rows from {args.files} file(s), and the ratio to ours")
    for name, turns in seconds.items():
        ratio = Spread.of(np.divide(turns, seconds["deeprl_tasks"]))
        print(
            f"  {name:20}{np.median(turns):7.2f}   {ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"
        )


if __name__ == "__main__":
    main()
