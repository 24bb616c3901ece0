"""What restoring a task costs, counted in steps of the same task on the plain path.

    python benchmarks/restore_costs.py

Steps and restores take turns. Each restore goes back to captures from 50 steps before.
"""

import time
from statistics import median

from deeprl_tasks import ParallelizedTask

STEPS, ROUNDS = 50, 45


def seconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def cost_in_steps(name, count, restore):
    with ParallelizedTask(name, count, seed=0, processes=0, kernels=False) as pool:
        pool.reset()
        costs = []
        for _ in range(ROUNDS):
            saved = pool.capture()
            step = median(seconds(pool.step, pool.sample_actions()) for _ in range(STEPS))
            costs.append(seconds(restore, pool, saved) / step)
            for _ in range(STEPS):
                pool.step(pool.sample_actions())
        return median(costs)


def main():
    print(f"{'':18}{'1 task':>10}{'8 tasks':>10}{'8 clones':>10}")
    for name in ("CartPole-v1", "Hopper-v5", "Pong", "dmc:cheetah-run", "dmc:walker-walk"):
        costs = [cost_in_steps(name, count, lambda pool, saved: pool.restore(saved)) for count in (1, 8)]
        costs.append(cost_in_steps(name, 8, lambda pool, saved: pool.restore(saved[0])))
        print(f"{name:18}" + "".join(f"{cost:10.1f}" for cost in costs), flush=True)


if __name__ == "__main__":
    main()
