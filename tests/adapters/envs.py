"""Small envs that show what an adapter, a normaliser or ``evaluate`` did with them."""

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask


class Chatty(gymnasium.Env):
    """Nested states and actions, episodes of random length that end either way, and infos of all kinds."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            position=spaces.Box(-100, 100, (2,), np.float32),
            parts=spaces.Tuple((spaces.Discrete(50), spaces.Text(5))),
        )
        self.action_space = spaces.Dict(push=spaces.Box(-1, 1, (2,), np.float32), gear=spaces.Discrete(3))
        self.gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, int(self.np_random.integers(1, 7))
        self.position = np.full(2, (options or {}).get("start", self.np_random.random()), np.float32)
        return self.state(), {"length": self.length, "mask": np.arange(3) < self.length}

    def step(self, action):
        self.steps += 1
        self.position = self.position + action["push"] * int(action["gear"])
        info = (
            {"steps": self.steps, "deep": {"x": float(self.position[0]), "word": "a"}}
            if self.steps % 2
            else {}
        )
        done, cut_short = self.steps == self.length, self.length % 2 == 0
        return (
            self.state(),
            self.gain * float(self.position.sum()),
            done and not cut_short,
            done and cut_short,
            info,
        )

    def state(self):
        return {"position": self.position.copy(), "parts": (self.steps, "x" * (1 + self.steps % 5))}

    def scaled(self, number, by=1):
        return self.gain * number * by


class Counter(gymnasium.Env):
    """Counts from ``options["start"]`` or 0, pays 3 a step, and terminates after ``length`` steps."""

    def __init__(self, length=4):
        self.observation_space = spaces.Box(0, 20, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.start = 0, (options or {}).get("start", 0)
        return np.array([self.start, 0], np.float32), {"start": self.start}

    def step(self, action):
        self.steps += 1
        return (
            np.array([self.start + self.steps, action], np.float32),
            3.0,
            self.steps == self.length,
            False,
            {},
        )


class Lives(gymnasium.Wrapper):
    """Every second step loses a life, in the manner of Baselines' episodic-life wrapper."""

    def __init__(self, length=6):
        super().__init__(Counter(length))
        self.was_real_done = True

    def reset(self, *, seed=None, options=None):
        if self.was_real_done:
            self.state, _ = self.env.reset(seed=seed, options=options)
        return self.state, {}

    def step(self, action):
        self.state, reward, self.was_real_done, _, info = self.env.step(action)
        return self.state, reward, self.was_real_done or self.env.steps % 2 == 0, False, info


class Bare(BaseTask):
    """No env, no observation space, and a ``reset`` without arguments."""

    def __init__(self):
        super().__init__()
        self.state_dim, self.action_dim = 2, 2
        self.action_space = spaces.Discrete(2)

    def reset(self):
        self.steps = 0
        return np.zeros(2)

    def step(self, action):
        self.steps += 1
        return np.array([self.steps, action], float), 2, self.steps == 3, {}
