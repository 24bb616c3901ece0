"""The memory of a pool's processes, as its tasks have more and more agents.

    python benchmarks/agent_memory.py

Each agent's observation has the same size however many there are, so that any growth beyond linear is the
pool's. Each count is measured in a new process, since Python keeps memory that it has used once.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import psutil
from gymnasium import spaces
from pettingzoo import ParallelEnv

from deeprl_tasks import ParallelizedTask

COUNTS = (10, 100, 1000)
TASKS, STEPS, EPISODE_STEPS = 8, 100, 25
STATES, ACTIONS = spaces.Box(0, 1, (1024,), np.float32), spaces.Discrete(5)


class Crowd(ParallelEnv):
    """Agents that do nothing."""

    metadata = {"name": "crowd"}  # noqa: RUF012

    def __init__(self, count):
        self.possible_agents = [f"agent_{index}" for index in range(count)]

    def observation_space(self, agent):
        return STATES

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, self.steps = self.possible_agents[:], 0
        return self._for_all(np.ones(STATES.shape, np.float32)), self._for_all({})

    def step(self, actions):
        self.steps += 1
        over = self.steps == EPISODE_STEPS
        results = [self._for_all(each) for each in (np.ones(STATES.shape, np.float32), 1.0, False, over, {})]
        self.agents = [] if over else self.agents
        return results

    def _for_all(self, value):
        return dict.fromkeys(self.agents, value)


def mebibytes(count):
    with ParallelizedTask(partial(Crowd, count), TASKS, processes=2) as pool:
        pool.reset()
        for _ in range(STEPS):
            pool.step(pool.sample_actions())
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.memory_info().rss for process in processes) / 2**20


def main():
    sizes = {}
    for count in COUNTS:
        with ProcessPoolExecutor(1) as executor:
            sizes[count] = executor.submit(mebibytes, count).result()
    print(f"{TASKS} tasks, with observations of {STATES.sample().nbytes / 1024:g} KiB")
    print(f"{COUNTS[0]:5,} agents: {sizes[COUNTS[0]]:6.1f} MiB")
    for fewer, more in pairwise(COUNTS):
        each = (sizes[more] - sizes[fewer]) * 1024 / (more - fewer) / TASKS
        print(f"{more:5,} agents: {sizes[more]:6.1f} MiB; {each:.1f} KiB for each further agent of a task")


if __name__ == "__main__":
    main()
