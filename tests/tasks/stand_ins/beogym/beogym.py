"""A stand-in for BeoGym: a walk along one street, with the real one's interface and quirks."""

import random
from pathlib import Path

import gym
import numpy as np


class BeoGym(gym.Env):
    max_steps = 20

    def __init__(self, config):
        self.city = config["city"]
        # The real one joins paths like this, so the folder must end in a slash.
        Path(config["data_path"] + "beogym/beogym.py").stat()
        self.action_space = gym.spaces.Discrete(5)
        self.observation_space = gym.spaces.Dict(
            {
                "obs": gym.spaces.Box(0, 255, (84, 84, 3), np.uint8),
                "aux": gym.spaces.Box(-1.0, 1.0, (2,), np.float32),
            }
        )
        self._view = np.zeros((84, 84, 3), np.uint8)

    def reset(self):
        self.steps = 0
        self.position = random.randrange(20, 60)
        self.courier_goal = self.position + int(np.random.randint(2, 9))
        return self._state()

    def step(self, action):
        self.steps += 1
        move = {0: 1, 1: -1}.get(action, 0)
        self.position += move
        done, info = self.position == self.courier_goal, {}
        if self.steps >= self.max_steps:
            done, info = True, {"time_limit_reached": True}
        return self._state(), move + random.random() / 10, done, info

    def render(self, mode="human"):
        raise RuntimeError("The real one opens a window here, whatever the mode.")

    def _state(self):
        self._view[:] = self.steps
        self._view[:, self.position] = 255
        return {"obs": self._view, "aux": np.array([self.courier_goal / 100, np.random.rand()])}
