"""Swings a pendulum up with no learning, by trying plans on clones of it.

    python examples/planning.py

At each move, the real task is copied into a pool of clones. Each clone plays a variation of the best plan
so far, and the real task takes the first action of the plan that earned the most.
"""

import argparse

import numpy as np

from deeprl_tasks import ParallelizedTask

CLONES, HORIZON, NOISE = 128, 25, 1.0


def best_plan(clones, capture, plan, generator):
    plans = plan[:, None] + generator.normal(0, NOISE, (HORIZON, CLONES, 1))
    plans[:, 0] = plan  # so that a good plan is never lost
    plans = plans.clip(clones.action_space.low, clones.action_space.high)
    clones.restore(capture)
    returns, playing = np.zeros(CLONES), np.ones(CLONES, bool)
    for actions in plans:
        _, rewards, dones, _ = clones.step(actions)
        returns += rewards * playing
        playing &= ~dones
    return plans[:, returns.argmax()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    generator, plan = np.random.default_rng(seed), np.zeros((HORIZON, 1))
    with (
        ParallelizedTask("Pendulum-v1", 1, seed=seed, processes=0) as real,
        ParallelizedTask("Pendulum-v1", CLONES, processes=0) as clones,
    ):
        real.reset()
        dones = [False]
        while not dones[0]:
            plan = best_plan(clones, real.capture(), plan, generator)
            _, _, dones, infos = real.step(plan[:1])
            plan = np.roll(plan, -1, axis=0)
    cosine, sine, _ = infos[0]["terminal_observation"]
    print(f"Return {infos[0]['episode']['r']:.0f}; random play gets about -1200.")
    print(f"The pendulum ends {abs(np.degrees(np.arctan2(sine, cosine))):.0f} degrees from upright.")


if __name__ == "__main__":
    main()
