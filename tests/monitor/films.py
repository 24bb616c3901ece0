"""A task whose frames say where it is, and a reader for its videos."""

import re

import av
import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask

SHADE = 20


class Fade(BaseTask):
    """Has no env. Each step pays 1 and brightens the frame by one shade."""

    def __init__(self, length=3, shape=(16, 24, 3)):
        BaseTask.__init__(self)
        self.observation_space, self.action_space = spaces.Discrete(length + 1), spaces.Discrete(2)
        self.length, self.shape, self.renders = length, shape, 0

    def reset(self):
        self.time = 0
        return 0

    def step(self, action):
        self.time += 1
        return self.time, 1.0, self.time == self.length, {}

    def render(self):
        self.renders += 1
        return np.full(self.shape, SHADE * self.time, np.uint8)


def frames(path):
    with av.open(str(path)) as video:
        # PyAV keeps its converter. If that has threads, a later fork from another thread hangs on it.
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in video.decode(video=0)]


def shades(path):
    return [round(frame.mean() / SHADE) for frame in frames(path)]


def numbers(paths):
    """The episode in each name, after the task if there is one."""
    return [tuple(map(int, re.findall(r"-(?:task|episode)(\d+)", path.name))) for path in paths]
