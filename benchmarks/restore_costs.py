"""What restoring a task costs, counted in steps of the same task on the plain path.

    python benchmarks/restore_costs.py [--only TEXT...] [--rounds N]

Steps and restores take turns. Each restore goes back to captures from 50 steps before.
"""

import time
from statistics import median

from rows import chosen, print_table, row_parser

from deeprl_tasks import ParallelizedTask

STEPS = 50
NAMES = ("CartPole-v1", "Hopper-v5", "Pong", "dmc:cheetah-run", "dmc:walker-walk")


def seconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def cost_in_steps(name, count, restore, rounds):
    with ParallelizedTask(name, count, seed=0, processes=0, kernels=False) as pool:
        pool.reset()
        costs = []
        for _ in range(rounds):
            saved = pool.capture()
            step = median(seconds(pool.step, pool.sample_actions()) for _ in range(STEPS))
            costs.append(seconds(restore, pool, saved) / step)
            for _ in range(STEPS):
                pool.step(pool.sample_actions())
        return median(costs)


def measure(name, rounds):
    costs = [cost_in_steps(name, count, lambda pool, saved: pool.restore(saved), rounds) for count in (1, 8)]
    costs.append(cost_in_steps(name, 8, lambda pool, saved: pool.restore(saved[0]), rounds))
    return [name, *(f"{cost:.1f}" for cost in costs)]


def main():
    parser = row_parser(__doc__, rounds=45)
    options = parser.parse_args()
    rows = (measure(name, options.rounds) for name in chosen(parser, options, NAMES))
    print_table(["Task", "1 task", "8 tasks, each with a capture", "8 tasks from one capture"], rows)


if __name__ == "__main__":
    main()
