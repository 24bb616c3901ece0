"""Plays a pool and sums up all that the caller saw. As a script, it goes on from a folder of snapshots."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

from deeprl_tasks import ParallelizedTask
from tests.pool.snapshots.envs import TASK_FNS

STEPS_AFTER = 1000


def _feed(digest, value):
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _feed(digest, part)
    else:
        digest.update(
            value.encode()
            if isinstance(value, str)
            else b""
            if value is None
            else np.asarray(value).tobytes()
        )


def play(pool, steps, first_states=None):
    """A digest of the next steps, and the number of episodes that ended in them."""
    digest, episodes = hashlib.sha256(), 0
    _feed(digest, first_states)
    for _ in range(steps):
        states, rewards, dones, infos = pool.step(pool.sample_actions())
        _feed(digest, (states, rewards, dones))
        for info in infos[dones]:
            _feed(digest, (info["terminal_observation"], info["TimeLimit.truncated"]))
            if "episode" in info:
                _feed(digest, (info["episode"]["r"], info["episode"]["l"]))
                episodes += 1
    return [digest.hexdigest(), episodes]


if __name__ == "__main__":
    kind, path = sys.argv[1:]
    with ParallelizedTask(TASK_FNS[kind], 2, processes=1, kernels=False) as pool:
        result = play(pool, STEPS_AFTER, pool.load(path))
    Path(f"{path}.json").write_text(json.dumps(result))
