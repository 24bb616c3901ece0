"""Races the pool against another version of itself, on each row of the performance table.

    python benchmarks/baseline.py COMMIT_OR_FOLDER [--only TEXT...] [--rounds N] [--window SECONDS]

A commit is unpacked and compiled in build/baselines/. The packages that it needs must be installed.
"""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from programs import Program
from rows import chosen, print_table, row_parser, speed_text, spread_text
from table import ROWS

from deeprl_tasks.cli.bench.race import Spread, race, ratio

ROOT = Path(__file__).resolve().parents[1]


def checkout(version):
    """The folder that holds this version of the package, compiled."""
    if Path(version, "deeprl_tasks").is_dir():
        return Path(version).resolve()
    named = ["git", "rev-parse", "--quiet", "--verify", f"{version}^{{commit}}"]
    commit = subprocess.run(named, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not commit:
        sys.exit(f"Expected a commit, or a folder with deeprl_tasks/ in it, but found {version!r}.")
    folder = ROOT / "build" / "baselines" / commit
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=draft, check=True)
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=draft, check=True)
        draft.rename(folder)
    return folder


def measure(name, count, plain, folder, options):
    with ExitStack() as stack:
        now, before = (
            Program(stack, "pool", name, count, {"kernels": not plain}, PYTHONPATH=str(root))
            for root in (ROOT, folder)
        )
        race([now, before], options.window, options.rounds)
    speeds = (speed_text(Spread.of(each.rates).median) for each in (before, now))
    return [*speeds, spread_text(ratio(now, before))]


def main():
    parser = row_parser(__doc__, rounds=15, window=0.1)
    parser.add_argument("version", metavar="COMMIT_OR_FOLDER")
    options = parser.parse_args()
    folder = checkout(options.version)
    rows = ([label, *measure(*ROWS[label], folder, options)] for label in chosen(parser, options, ROWS))
    print_table(["Work", "Steps/s before", "Steps/s now", "Ratio (quartiles)"], rows)


if __name__ == "__main__":
    main()
