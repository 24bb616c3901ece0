"""Envs with habits that show only if they share a process."""

import ctypes
import importlib
import itertools
import os
import random
import time
from functools import wraps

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


class SeedsInReset(Drawing):
    def __init__(self):
        self.offset = 0

    def begin(self, seed):
        if seed is not None:
            np.random.seed(seed)
            random.seed(seed + 1)
        return super().begin(seed)


class SeedsInConstructor(Drawing):
    def __init__(self):
        np.random.seed(4)
        random.seed(5)
        super().__init__()


CONFIG = {"scale": 1.0}
WORLD = {"position": 0}
BOARD = np.zeros(3)
SHARED_GENERATOR = np.random.default_rng(0)
episodes = 0


class Configured(Plain):
    bonus = 0.0

    def __init__(self, config=CONFIG):
        self.config = config

    def reward(self, action):
        return self.config["scale"] * action + self.bonus


class InDict(Plain):
    """What two of these do in one step can cancel out, and an action of 1 changes nothing."""

    def reward(self, action):
        WORLD["position"] += action - 1
        return float(WORLD["position"])


class InArray(Plain):
    def begin(self, seed):
        BOARD[:] = self.np_random.random(3)
        return 0

    def reward(self, action):
        return BOARD[action]


class InClass(Plain):
    built = 0

    def __init__(self):
        InClass.built += 1
        self.first = InClass.built

    def reward(self, action):
        return float(InClass.built - self.first)


class InGenerator(Plain):
    def reward(self, action):
        return SHARED_GENERATOR.random()


class AtEnds(Plain):
    """Behaves until its first episode ends."""

    def reward(self, action):
        global episodes
        episodes += self.steps == 5
        return episodes + super().reward(action)


def counter():
    count = 0

    def advance():
        nonlocal count
        return (count := count + 1)

    return advance


def remembering(function):
    results = []

    @wraps(function)
    def wrapper(*arguments):
        results.append(function(*arguments))
        return sum(results)

    return wrapper


def tally():
    tally.count = getattr(tally, "count", 0) + 1
    return tally.count


ADVANCE, NUMBERS = {"by one": counter()}, (number for number in itertools.count())


class InClosure(Plain):
    def reward(self, action):
        return float(ADVANCE["by one"]())


class InDecorator(Plain):
    @remembering
    def reward(self, action):
        return float(action)


class InDefault(Plain):
    def reward(self, action):
        return self.moves(action)

    @staticmethod
    def moves(action, made=[]):  # noqa: B006
        made.append(action)
        return float(len(made))


class InAttribute(Plain):
    def reward(self, action):
        return float(tally())


class InIterator(Plain):
    def reward(self, action):
        return float(next(NUMBERS))


class InLaterLibrary(Plain):
    """Loads the C library in its first step, by a name that its code does not show."""

    def reward(self, action):
        self.library = vars(self).get("library") or vars(importlib.import_module("ctypes"))["CDLL"](None)
        return float(self.library.rand() % 1000)


class InEnvironment(Plain):
    def begin(self, seed):
        os.environ["LEVEL"] = str(self.np_random.integers(1000))
        return 0

    def reward(self, action):
        return float(os.environ["LEVEL"])


class InLibrary(Plain):
    """The C library's generator is its world."""

    def __init__(self):
        self.library = ctypes.CDLL(None)

    def begin(self, seed):
        self.library.srand(int(self.np_random.integers(1000)))
        return 0

    def reward(self, action):
        return float(self.library.rand() % 1000)


class Waiting(Plain):
    def reward(self, action):
        time.sleep(0.025)
        return super().reward(action)


class Remote(Plain):
    """Waits, and never does the same thing twice."""

    def __init__(self, waits_in_reset):
        self.waits_in_reset = waits_in_reset

    def begin(self, seed):
        time.sleep(0.025 * self.waits_in_reset)
        return random.SystemRandom().random()

    def reward(self, action):
        time.sleep(0.025)
        return float(self.steps)


class Unrepeatable(InDict):
    def begin(self, seed):
        return random.SystemRandom().random()


class Late(Plain):
    def __init__(self):
        self.total = 0

    def reward(self, action):
        self.total += 1
        WORLD["position"] += self.total > 300
        return 0.0


def leaning(states):
    """A policy whose weights are a global."""
    return np.full(len(states), int(BOARD[0]) + Configured.bonus, int)
