"""Small envs for the pool's tests. Workers import this module, so it imports nothing heavy."""

import copy
import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Its state is (rank, steps so far). Every step pays 1, and an episode lasts ``length`` steps."""

    def __init__(self, length=3, rank=0):
        self.observation_space = spaces.Box(0, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(3)
        self.length, self.rank = length, rank
        self.steps = self.resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.resets += 1
        return self.observe(), dict(options or {})

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps >= self.length, False, {}

    def observe(self):
        return np.array([self.rank, self.steps], np.float32)

    def scaled(self, number, *, by=1, name=None):
        return number * by + self.rank, name


class Walk(gymnasium.Env):
    """Everything that it returns depends on its seed, actions and options, and is reused in the next call."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Discrete(3, start=-1)
        self.position = np.zeros(3)
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.position[:] = self.np_random.normal(size=3) + (options or {}).get("offset", 0)
        return self.position, self._fresh_info()

    def step(self, action):
        self.steps += 1
        self.position += action + self.np_random.normal(size=3)
        terminated = bool(self.np_random.random() < 0.25)
        return self.position, self.position.sum(), terminated, self.steps == 4, self._fresh_info()

    def _fresh_info(self):
        self.info.clear()
        if self.np_random.random() < 0.6:
            self.info.update(steps=self.steps, position=self.position)
        return self.info


class Sampler(gymnasium.Env):
    """Its states are samples of any space. Its info holds the action as it arrived."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated = bool(self.np_random.random() < 0.4)
        return self.observation_space.sample(), 0.5, terminated, False, {"action": action}


class Scripted(Counter):
    """Its steps return whatever of ``state``, ``reward`` and ``info`` has been set."""

    state, reward, info = None, 1.0, None

    def step(self, action):
        state, _, terminated, truncated, _ = super().step(action)
        return (
            state if self.state is None else self.state,
            self.reward,
            terminated,
            truncated,
            self.info or {},
        )


class Gated(Counter):
    """While ``gate`` names a file that does not exist, its resets wait."""

    gate = None

    def reset(self, *, seed=None, options=None):
        while self.gate and not os.path.exists(self.gate):
            time.sleep(0.005)
        return super().reset(seed=seed, options=options)


class Slow(Counter):
    """Each step takes a few milliseconds, asleep or busy."""

    def __init__(self, asleep):
        super().__init__()
        self.asleep = asleep

    def step(self, action):
        until = time.process_time() + 0.005
        while not self.asleep and time.process_time() < until:
            pass
        if self.asleep:
            time.sleep(0.01)
        return super().step(action)


class GlobalNoise(Counter):
    """Draws its first states from the global generators."""

    def observe(self):
        import random

        return np.array([np.random.rand(), random.random()], np.float32)


class Lives(Counter):
    """A game of six steps, which loses one of three lives in every second step."""

    def __init__(self):
        super().__init__(length=6)

    @property
    def ale(self):
        return self

    def lives(self):
        return 3 - self.steps // 2


class EpisodicLife(gymnasium.Wrapper):
    """Ends an episode at each lost life, and keeps the flag that such wrappers keep."""

    def __init__(self, env):
        super().__init__(env)
        self.was_real_done = True

    def reset(self, *, seed=None, options=None):
        if self.was_real_done:
            return self.env.reset(seed=seed, options=options)
        return self.unwrapped.observe(), {}

    def step(self, action):
        lives = self.unwrapped.lives()
        state, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        return state, reward, terminated or self.unwrapped.lives() < lives, truncated, info


class Probe(Counter):
    """Tells what its process looks like."""

    def modules(self):
        return set(sys.modules)

    def variables(self):
        return dict(os.environ)

    def library_threads(self):
        import cv2
        import threadpoolctl

        return {cv2.getNumThreads(), *(each["num_threads"] for each in threadpoolctl.threadpool_info())}
