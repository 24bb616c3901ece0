"""A family from another package, with an engine that leaves the counting and the resets to the pool."""

from dataclasses import replace

import gymnasium
import numpy as np

from deeprl_tasks import End, Engine, Family, GymTask

FULL, PATIENCE = 9, 6


class WellEnv(gymnasium.Env):
    """Each action pours that much water in. An episode ends when the well is full, or is cut short."""

    observation_space, action_space = gymnasium.spaces.Discrete(20), gymnasium.spaces.Discrete(3)
    leak = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = int(self.np_random.integers(5)), 0
        return self.level, {"start": self.level}

    def step(self, action):
        self.level, self.steps = max(self.level + action - self.leak, 0), self.steps + 1
        return self.level, self.level / 4, self.level >= FULL, self.steps >= PATIENCE, {"poured": action}


class WellEngine(Engine):
    def __init__(self, tasks, outputs):
        self.envs, self.out = [task.env for task in tasks], outputs
        self.levels, self.steps = np.zeros((2, len(tasks)), np.int64)
        self.poured = outputs.info_columns({"poured": int})["poured"]

    def step(self, rows, actions):
        rows, out = slice(None) if rows is None else rows, self.out
        self.levels[rows] += actions
        self.steps[rows] += 1
        levels = out.states[rows] = self.levels[rows]
        out.rewards[rows], self.poured[rows] = levels / 4, actions
        out.ends[rows] = np.select(
            [levels >= FULL, self.steps[rows] >= PATIENCE], [End.TERMINATED, End.TRUNCATED]
        )
        for row in np.flatnonzero(self.levels < 0):
            out.fail(row, ValueError("The well is dry."))

    def restore(self, rows, options):
        for row in rows:
            self.levels[row], self.steps[row] = self.envs[row].level, self.envs[row].steps
        return not any(self.envs[row].leak for row in rows)

    def save(self, rows):
        for row in rows:
            self.envs[row].level, self.envs[row].steps = self.levels.item(row), self.steps.item(row)


class Well(GymTask):
    def pool_hooks(self):
        return replace(super().pool_hooks(), engine=WellEngine if type(self.env) is WellEnv else None)


# With no monitor of its own, the pool logs the episodes that it counts.
FAMILY = Family("Wells", lambda: ["Well"], build=lambda name, log_dir: Well(WellEnv()))
