"""Times whole trainings before and after the change of one import, and checks that the weights are the same.

    python benchmarks/trainings.py [--only TEXT...] [--rounds N] [--updates N]

Each training is an example, run as a program. Its time includes Python's start, the imports and the learner.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rows import chosen, positive, print_table, ratio_text, row_parser

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
OURS = "deeprl_tasks.adapters"


class Library(NamedTuple):
    module: str
    in_process: str
    subprocess: str


class Training(NamedTuple):
    example: str
    arguments: str
    library: Library
    steps_per_update: int
    updates: int


GYMNASIUM = Library("gymnasium.vector", "SyncVectorEnv", "AsyncVectorEnv")
SB3 = Library("stable_baselines3.common.vec_env", "DummyVecEnv", "SubprocVecEnv")
TRAININGS = {
    "CleanRL-style PPO, HalfCheetah": Training(
        "ppo_continuous", "--task HalfCheetah-v4", GYMNASIUM, 8 * 2048, 4
    ),
    "CleanRL-style PPO, Pong": Training("ppo_atari", "--game Pong", GYMNASIUM, 8 * 128, 2),
    "SB3's PPO, Hopper": Training("sb3", "--task Hopper-v4", SB3, 8 * 128, 24),
}


def train(training, steps, module, name):
    """The seconds and the weights of ``training`` with the vector class ``name`` of ``module``."""
    source, used = (EXAMPLES / f"{training.example}.py").read_text(), training.library.in_process
    before, found, after = source.partition(f"from {OURS} import {used}\n")
    if not found or "deeprl_tasks" in before + after:
        sys.exit(f"Expected {training.example}.py to import only {used} from this library.")
    with tempfile.TemporaryDirectory() as folder:
        script, weights = Path(folder, "train.py"), Path(folder, "weights.pt")
        script.write_text(f"{before}from {module} import {name} as {used}\n{after}")
        command = [
            sys.executable,
            script,
            *training.arguments.split(),
            "--steps",
            str(steps),
            "--save",
            weights,
        ]
        start = time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if finished.returncode:
            sys.exit(f"{training.example}.py failed with {module}.{name}:\n{finished.stderr}")
        return seconds, torch.load(weights)


def measure(label, options):
    """A row of the table for each vector class."""
    training = TRAININGS[label]
    library, steps = training.library, training.steps_per_update * (options.updates or training.updates)
    classes = [
        (module, name)
        for name in (library.in_process, library.subprocess)
        for module in (library.module, OURS)
    ]
    before, _, slowest, _ = classes
    seconds, expected = {each: [] for each in classes}, {}
    for turn in range(options.rounds):
        for module, name in classes[:: -1 if turn % 2 else 1]:
            if turn and (module, name) == slowest:  # it runs for the sake of its weights
                continue
            taken, weights = train(training, steps, module, name)
            seconds[module, name].append(taken)
            # By name, since SB3's own two classes differ in the rewards' dtype, and so in the weights.
            if not all(map(torch.equal, weights.values(), expected.setdefault(name, weights).values())):
                sys.exit(f"{label}: with {module}.{name}, the weights differ from the first run of a {name}.")
    for (module, name), turns in seconds.items():
        gain = np.median(np.divide(seconds[before][: len(turns)], turns))
        title = f"{module.partition('.')[0]} {name}"
        yield [label, f"{steps:,}", title, f"{np.median(turns):.1f}", ratio_text(gain)]


def main():
    parser = row_parser(__doc__, rounds=2)
    parser.add_argument("--updates", type=positive(int), help="of each training's policy, for another length")
    options = parser.parse_args()
    rows = (row for label in chosen(parser, options, TRAININGS) for row in measure(label, options))
    print_table(["Training", "Steps", "Vector class", "Seconds", "Speed over the first"], rows)
    print("Each of our classes gave the same weights as its namesake.")


if __name__ == "__main__":
    main()
