"""Writes a snapshot in format 2, which holds a replay. Run it with the release that writes that format."""

from pathlib import Path

import gymnasium
import numpy as np

from deeprl_tasks import ParallelizedTask

FILE, SAVED_AFTER = "replay.snapshot", 25
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (50, 1, 4)).astype(np.float32)


def replayed_pool():
    options = {"env_name": "drawer-open-v3", "seed": 0, "num_goals": 4, "max_episode_steps": 15}
    return ParallelizedTask(
        lambda: gymnasium.make("metaworld:Meta-World/MT1", **options), 1, seed=0, processes=0
    )


if __name__ == "__main__":
    with replayed_pool() as tasks:
        tasks.reset()
        for actions in ACTIONS[:SAVED_AFTER]:
            tasks.step(actions)
        tasks.save(Path(__file__).with_name(FILE))
