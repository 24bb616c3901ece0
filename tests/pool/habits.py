"""Envs with habits that show only if they share a process."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces


class Plain(gymnasium.Env):
    """Has episodes of five steps, and observes its reward."""

    observation_space = spaces.Box(-1e9, 1e9, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.array([self.begin(seed)], float), {}

    def step(self, action):
        self.steps += 1
        reward = self.reward(int(action))
        return np.array([reward], float), reward, self.steps == 5, False, {}

    def begin(self, seed):
        return self.np_random.random()

    def reward(self, action):
        return action + self.np_random.random()


class Drawing(Plain):
    """Draws from the global generators in its constructor, its resets and its steps."""

    def __init__(self):
        self.offset = np.random.rand()

    def begin(self, seed):
        return random.gauss(0, 1)

    def reward(self, action):
        return self.offset + np.random.randn() + random.random()


class SavedDrawing(Drawing):
    def get_state(self):
        return self.steps

    def set_state(self, steps):
        self.steps = steps
