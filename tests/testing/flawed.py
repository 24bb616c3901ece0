"""Small envs that pass every check, each with one flaw that gives a warning."""

import ctypes
import os
import time
from collections import deque

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask
from tests.faulty import SamplesItself, Walk

FRAME = np.zeros((4, 4, 3), np.uint8)


class IgnoresItsSeed(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42)


class NeverSeeds(Walk):
    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.state(), {}

    def state(self):
        return np.zeros(2, np.float32)


class FixesItsOwnGenerator(Walk):
    def reset(self, *, seed=None, options=None):
        self.generator = np.random.default_rng(42)
        return super().reset(seed=seed)

    def state(self):
        return self.generator.uniform(-1, 1, 2).astype(np.float32)


class KeepsItsSpeed(Walk):
    speed = 0.0

    def reward(self, action):
        self.speed += 0.001
        return self.speed


class TimesItself(Walk):
    def info(self):
        return {"timing": {"now": time.time_ns()}}


class OneArray(Walk):
    array = np.zeros(4, np.float32)

    def state(self):
        self.array[:2] = super().state()
        return self.array[:2]


class OneFirstState(Walk):
    first = np.zeros(2, np.float32)

    def state(self):
        return super().state() if self.t else self.first


class OneInfo(Walk):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def info(self):
        self.counts["steps"] = self.t
        return {"counts": self.counts}


class OneArrayInATask(SamplesItself):
    array, generator = np.zeros(2), np.random.default_rng()

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


def changing_its_step(change):
    class Changed(Walk):
        def step(self, action):
            return change(self, *super().step(action))

    return Changed


EndsWithOne = changing_its_step(lambda env, state, reward, end, *rest: (state, reward, end and 1, *rest))
RewardInAnArray = changing_its_step(lambda env, state, reward, *rest: (state, np.array([reward]), *rest))
ListAsState = changing_its_step(lambda env, state, *rest: ([0.0, 0.5], *rest))
Halves = changing_its_step(lambda env, state, *rest: (state.astype(np.float16), *rest))
NoInfo = changing_its_step(lambda env, *rest: (*rest[:4], None))
FourValues = changing_its_step(lambda env, *rest: (*rest[:3], {}))
CutAtOnce = changing_its_step(lambda env, *rest: (*rest[:3], True, {}))


class ResetWithoutInfo(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class TakesNoOptions(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class RefusesOptions(Walk):
    def reset(self, seed=None, **others):
        if others:
            raise TypeError("it has no options")
        return super().reset(seed=seed)


class DefaultSeed(Walk):
    def reset(self, *, seed=7, options=None):
        return super().reset(seed=seed)


class NeedsASeedFirst(Walk):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.level = seed % 3
        return super().reset(seed=seed)[0], {"level": self.level}


class NoEnv:
    observation_space, action_space = Walk.observation_space, Walk.action_space

    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, False, {}


class EmptyActions(Walk):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Dict()])

    def reward(self, action):
        return 0.0


class LeavesBoundsWithOddSeeds(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + 2 * ((seed or 0) % 2), {}


class ClosesOnce(Walk):
    def __init__(self):
        super().__init__()
        self.window = True

    def close(self):
        del self.window


class Draws(Walk):
    metadata = {"render_modes": ["human", "rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return {"rgb_array": FRAME, "ansi": "."}[self.render_mode]


class RenderRaises(Draws):
    def render(self):
        return 1 / 0


class UndeclaredRenderRaises(Walk):
    def render(self):
        return 1 / 0


class RenderCrashes(Draws):
    def render(self):
        os.abort()


class RenderHangs(Draws):
    def render(self):
        time.sleep(1000)


class DrawsFloats(Draws):
    def render(self):
        return FRAME / 255


class CannotPrint(Draws):
    def render(self):
        return {"rgb_array": FRAME}[self.render_mode]


def cannot_print():
    return gymnasium.make(gymnasium.envs.registration.EnvSpec("CannotPrint-v0", CannotPrint))


def unknown_mode():
    return Draws("ascii")


class LacksALibrary(Draws):
    def render(self):
        raise gymnasium.error.DependencyNotInstalled("pygame is not installed")


class KeepsEveryState(Walk):
    def __init__(self, most=None):
        super().__init__()
        self.history = deque(maxlen=most)

    def state(self):
        self.history.append(super().state())
        return self.history[-1].copy()


class KeepsBigArrays(KeepsEveryState):
    def reward(self, action):
        self.history.append(np.zeros(2**21, np.uint8))
        return 0.0


class LeaksInNativeCode(Walk):
    def reward(self, action):
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        ctypes.memset(malloc(2**14), 1, 2**14)
        return 0.0


class LeaksDescriptors(Walk):
    def reset(self, *, seed=None, options=None):
        os.open(os.devnull, os.O_RDONLY)
        return super().reset(seed=seed)


# These have habits that are easily taken for flaws.


class Deterministic(Walk):
    """Draws its map once, from a seed of its own, and nothing after that."""

    def __init__(self):
        super().__init__(length=1)
        self.generator = np.random.default_rng(3)
        self.map = self.generator.uniform(-1, 1, 2).astype(np.float32)

    def state(self):
        return self.map.copy()


class StepsInItsReset(Walk):
    """As Gymnasium's LunarLander does. Its flags are numpy's bools, and its state can be infinite."""

    observation_space = spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        state, reward, terminated, truncated, info = super().step(action)
        return state, np.float32(reward), np.bool_(terminated), np.bool_(truncated), info

    def state(self):
        return np.float32([np.inf, -np.inf])


class OverAnyEnv(BaseTask):
    def __init__(self):
        super().__init__()
        self.env = NoEnv()
