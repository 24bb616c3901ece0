"""Q-learning with a table, on MountainCar's position and speed in bins. It needs only numpy.

python examples/tabular.py
"""

import argparse

import numpy as np

from deeprl_tasks import ParallelizedTask, evaluate
from deeprl_tasks.normalizers import EqualWidthBinner, normalize

GAMMA, LEARNING_RATE, BINS = 0.99, 0.1, 20


def binned(seed, log_dir=None):
    """A pool whose states are two bin numbers each. The bounds come from the task's space."""
    return normalize(
        ParallelizedTask("MountainCar-v0", 64, log_dir, seed=seed), states=EqualWidthBinner(BINS)
    )


def train(tasks, steps, generator):
    table = np.zeros((*tasks.observation_space.nvec, tasks.action_dim))
    states = tasks.reset()
    for taken in range(0, steps, len(tasks)):
        explores = generator.random(len(tasks)) < 0.1 * (1 - taken / steps)
        actions = np.where(explores, tasks.sample_actions(), table[*states.T].argmax(1))
        next_states, rewards, dones, infos = tasks.step(actions)
        futures = table[*next_states.T].max(1)
        for task in dones.nonzero()[0]:
            # This row of next_states is the next episode's. The last state is in the info, in bins too.
            info = infos[task]
            futures[task] = table[*info["terminal_observation"]].max() if info["TimeLimit.truncated"] else 0
        cells = (*states.T, actions)
        table[cells] += LEARNING_RATE * (1 - taken / steps) * (rewards + GAMMA * futures - table[cells])
        states = next_states
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()

    with binned(args.seed, args.log_dir) as tasks:
        table = train(tasks, args.steps, np.random.default_rng(args.seed))
    with binned(args.seed + 1) as tasks:
        results = evaluate(tasks, lambda states: table[*states.T].argmax(1), episodes=100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
