"""A stand-in for BeoGym 0.0.5: a walk along one street, with the real one's interface and quirks."""

import random
from pathlib import Path
from types import SimpleNamespace

import gym
import numpy as np

TURNS = {1: 10, 2: -10, 3: 20, 4: -20}
SKY_IN_BGR = (250, 120, 10)


class BeoGym(gym.Env):
    def __init__(self, config):
        self.city = config["city"]
        # The real one joins paths like this, so the folder must end in a slash.
        Path(config["data_path"] + "beogym/beogym.py").stat()
        print("<Graph object, undirected>")
        self.dh = SimpleNamespace(equ=SimpleNamespace(rec={}))
        self.action_space = gym.spaces.Discrete(5)
        self.observation_space = gym.spaces.Dict(
            {
                "obs": gym.spaces.Box(0, 255, (84, 84, 3), np.uint8),
                "aux": gym.spaces.Box(-1.0, 1.0, (2,), np.float32),
            }
        )
        self.max_steps = 700
        self._place_agent()
        self._state()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)  # which seeds nothing that it draws from
        self.curr_step = 0
        self._place_agent()
        self.courier_goal = self.source + 6
        return self._state()

    def step(self, action):
        self.curr_step += 1
        if action == 0:
            self.position += 1
        else:
            self.angle = (self.angle + TURNS[action]) % 360
        reward, done, info = int(action == 0), self.position == self.courier_goal, {}
        if self.curr_step >= self.max_steps:
            done, info = True, {"time_limit_reached": True}
        return self._state(), reward, done, info

    def render(self, mode="human", steps=100):
        raise RuntimeError("The real one opens a window here, whatever the mode.")

    def _place_agent(self):
        self.source = self.position = random.choice(range(20, 60))
        self.angle = random.randint(0, 359)

    def _state(self):
        # The real one interpolates a heading's view in another way once it has cached that heading.
        cache = self.dh.equ.rec
        view = np.full((84, 84, 3), self.angle % 200 + (self.angle in cache), np.uint8)
        cache[self.angle] = True
        view[:, self.position] = 255
        view[0] = SKY_IN_BGR
        return {"obs": view, "aux": np.array([0.5, (self.position - self.source + 200) / 400])}
