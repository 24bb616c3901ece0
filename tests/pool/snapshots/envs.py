"""Envs and task functions for the snapshot tests. Workers and fresh interpreters import this."""

import itertools
import os

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from deeprl_tasks import BaseTask, ClassicalControl, Pendulum, PixelAtari, make


class Walk(gymnasium.Env):
    """Depends only on np_random, its actions, `drift` and the `level` option."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, end_chance=0.02):
        self.end_chance = end_chance
        self.drift = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2) + (options or {}).get("level", 0)
        return self.position.copy(), {"start": self.position[0]}

    def step(self, action):
        action *= 2  # an env may change its action in place
        self.position += action + self.drift + self.np_random.normal(size=2)
        return self.position.copy(), self.position.sum(), self.np_random.random() < self.end_chance, False, {}

    def add_drift(self, more):
        self.drift += more


class Unrepeatable(Walk):
    def step(self, action):
        self.position += int.from_bytes(os.urandom(2))
        return super().step(action)


class RewardsByEpisode(Walk):
    """Only its rewards show that it remembers earlier episodes."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)

    def step(self, action):
        state, _, *rest = super().step(action)
        return state, float(self.episodes), *rest


class HiddenCounter(RewardsByEpisode):
    """Counts its episodes in an object that nothing can look into."""

    def __init__(self, end_chance=0.02):
        super().__init__(end_chance)
        self.counter = itertools.count()

    def reset(self, **kwargs):
        self.episodes = next(self.counter)
        return super().reset(**kwargs)


class SavesItself(RewardsByEpisode):
    def get_state(self):
        return {"episodes": self.episodes, "position": self.position}

    def set_state(self, state):
        self.episodes, self.position = state["episodes"], state["position"]


class StepBonus(gymnasium.Wrapper):
    """A user's wrapper with state that outlives episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        state, reward, *rest = self.env.step(action)
        return state, reward + self.steps, *rest

    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


class Structured(gymnasium.Env):
    observation_space = spaces.Dict(
        word=spaces.Text(5), cell=spaces.Discrete(9), graph=spaces.Graph(spaces.Discrete(3), None)
    )
    action_space = spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (1,))))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._state(0), {}

    def step(self, action):
        return self._state(action[0]), float(action[1][0]), self.np_random.random() < 0.05, False, {}

    def _state(self, choice):
        cell = int(self.np_random.integers(9))
        graph = spaces.GraphInstance(np.full(cell + 1, choice), None, None)
        return {"word": "abc"[: choice + 1], "cell": cell, "graph": graph}


class Envless(BaseTask):
    """No env and no spaces, but a state of its own."""

    def __init__(self):
        BaseTask.__init__(self)
        self.name, self.state_dim, self.action_dim = "Envless", 1, 2
        self.action_space = spaces.Discrete(2)
        self.count = 0

    def reset(self):
        return np.array([self.count], np.float32)

    def step(self, action):
        self.count += action + 1
        return np.array([self.count], np.float32), 1.0, self.count % 7 == 0, {}

    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


def normalised(name):
    env = wrappers.RecordEpisodeStatistics(gymnasium.make(name))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


TASK_FNS = {
    "CartPole": lambda log_dir: ClassicalControl("CartPole-v1", 30, log_dir),
    "Pendulum": Pendulum,
    "Acrobot": "Acrobot-v1",
    "MountainCarContinuous": "MountainCarContinuous-v0",
    "Taxi": "Taxi",
    "Breakout, sticky": lambda log_dir: PixelAtari("ALE/Breakout-v5", log_dir=log_dir),
    "Breakout RAM": "Breakout-ramNoFrameskip-v4",
    "LunarLander": "LunarLander-v3",
    "BipedalWalker": lambda: make("BipedalWalker-v3", max_episode_steps=300),
    "Hopper": "Hopper-v5",
    "Ant": lambda: make("Ant-v5", max_episode_steps=150),
    "Roboschool": "RoboschoolHopper-v1",
    "Procgen": "procgen:bigfish",
    "own env": Walk,
    "own state": lambda: wrappers.ClipReward(wrappers.TimeLimit(SavesItself(), 40), 0, 99),
    "own wrapper": lambda: StepBonus(Walk()),
    "structured": Structured,
    "no env": Envless,
    "normalised CartPole": lambda: normalised("CartPole-v1"),
    "normalised LunarLander": lambda: normalised("LunarLander-v3"),
    "stacked": lambda: wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3),
}
