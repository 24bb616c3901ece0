"""Small tasks, each with one fault or one habit that is easily taken for a fault."""

import os
import signal
import sys
import threading
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask


class Walk(gymnasium.Env):
    """The sound env that the others spoil. Every episode has ``length`` steps."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=12):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.state(), self.info()

    def step(self, action):
        self.t += 1
        reward = self.reward(action)
        return self.state(), reward, self.t == self.length, False, self.info()

    def state(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def reward(self, action):
        return float(action)

    def info(self):
        return {}


class NoMap(Walk):
    def __init__(self):
        raise FileNotFoundError("the map is missing")


class HangsInConstructor(Walk):
    def __init__(self):
        time.sleep(1000)


class Raises(Walk):
    def reward(self, action):
        return 1 / (5 - self.t)


class Hangs(Walk):
    def reward(self, action):
        while self.t == 5:
            time.sleep(1000)
        return 0.0


class Crashes(Walk):
    def reward(self, action):
        if self.t == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0.0


class CannotClose(Walk):
    def close(self):
        raise OSError("the window is stuck")


class LeavesBounds(Walk):
    def state(self):
        return np.array([0, 7 * (self.t == self.length)], np.float32)


class Doubles(Walk):
    def state(self):
        return self.np_random.uniform(-1, 1, 2)


class NanState(Walk):
    observation_space = spaces.Dict(arm=spaces.Box(-np.inf, np.inf, (2,), np.float32))

    def state(self):
        return {"arm": np.array([np.nan if self.t == 3 else 0, 0], np.float32)}


class InfiniteState(Walk):
    observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def state(self):
        return np.array([np.inf, -np.inf if self.t == 3 else 0], np.float32)


class NanReward(Walk):
    def reward(self, action):
        return np.nan if self.t == 4 else 0.0


class Unseeded(Walk):
    def reward(self, action):
        return np.random.default_rng().random()


class GlobalNoise(Walk):
    def state(self):
        return np.random.uniform(-1, 1, 2).astype(np.float32)


class Endless(Walk):
    def __init__(self):
        super().__init__(length=None)


class LockInInfo(Walk):
    def info(self):
        return {"lock": threading.Lock()} if self.t else {}


class Configured(Walk):
    """Reads a global that a program sets inside a library, and that a worker never hears of."""

    def reward(self, action):
        return getattr(sys, "bonus", 0.0)


class SharesItsClock(Walk):
    clock: ClassVar = [0]

    def reset(self, *, seed=None, options=None):
        self.clock[0] = 0
        return super().reset(seed=seed)

    def reward(self, action):
        self.clock[0] += 1
        return self.clock[0]


class Curriculum(Walk):
    """Counts its steps where neither a snapshot nor a replay of the last episode finds them."""

    def __init__(self):
        super().__init__()
        self.levels = (level for level in range(sys.maxsize))

    def reward(self, action):
        return next(self.levels)


class SavesTooLittle(Walk):
    def get_state(self):
        return 0

    def set_state(self, state):
        self.t = state


class Masked(Walk):
    """Allows one action, another in each step, and raises on any other."""

    def mask(self):
        return (np.arange(3) == (self.t + 1) % 3).astype(np.int8)

    def step(self, action):
        if not self.mask()[action]:
            raise ValueError(f"illegal move {action}")
        return super().step(action)


class MaskInInfo(Masked):
    def info(self):
        return {"action_mask": self.mask()}


class LeavesBoundsLate(MaskInInfo):
    def __init__(self):
        super().__init__(length=3000)

    def state(self):
        return np.array([0, 7 * (self.t == 2500)], np.float32)


class MaskInState(Masked):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), name=spaces.Text(3))

    def state(self):
        return {"action_mask": self.mask(), "name": "abc"}


class MaskByMethod(Masked):
    def action_masks(self):
        return [bool(flag) for flag in self.mask()]


class AllowsNothing(Walk):
    def info(self):
        return {"action_mask": np.full(3, self.t != 2)}


class ReusesItsArrays(Walk):
    """Has one array for all states, writes into its action, and draws from its own action space."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.array = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)
        return super().reset(seed=seed)

    def state(self):
        self.array[:] = self.action_space.sample()
        return self.array

    def reward(self, action):
        action *= 2
        return float(action.sum())


class Handmade(BaseTask):
    """No env and no spaces, and a ``reset`` that takes nothing."""

    def __init__(self, state_dim=2):
        BaseTask.__init__(self)
        self.state_dim, self.action_dim = state_dim, 2

    def seed(self, random_seed):
        self.generator = np.random.default_rng(random_seed)

    def reset(self):
        self.t = 0
        return self.generator.random(2)

    def step(self, action):
        self.t += 1
        return self.generator.random(2), action, self.t == 6, {}


class SamplesItself(Handmade):
    def sample_action(self):
        return self.t % 2


class FiveValues(SamplesItself):
    def step(self, action):
        return np.zeros(2), 0.0, False, False, {}
