"""Envs that report all that is done to them, for comparing the drop-in classes with their namesakes."""

import os
import signal
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(-1, 1, (2,), np.float32),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "multi": spaces.MultiDiscrete([2, 3], dtype=np.int32),
    "dict": spaces.Dict(move=spaces.Discrete(2), force=spaces.Box(0, 1, (1,))),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
}


class Witness(gymnasium.Env):
    """Its infos describe each argument that it got, and use the keys that the pool has for itself."""

    name = "level-7"
    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, states="box", actions="discrete", seed=0):
        self.observation_space, self.action_space = SPACES[states], SPACES[actions]
        self.np_random = np.random.default_rng(seed)
        self.resets = 0

    def reset(self, **keywords):
        super().reset(seed=keywords.get("seed"))
        self.resets += 1
        return self._state(), {"keywords": repr(keywords), "resets": self.resets}

    def step(self, action):
        terminated, truncated, chatty = (self.np_random.random(3) < (0.15, 0.15, 0.4)).tolist()
        info = {"action": f"{type(action).__name__} {action!r}"}
        if self.resets % 3 == 0:
            info = {}
        elif chatty:
            info |= {"episode": {"r": 7.0}, "game": 3, "reset_info": 0.5, "TimeLimit.truncated": True}
        return self._state(), self.np_random.random() + getattr(self, "bonus", 0), terminated, truncated, info

    def render(self):
        return np.full((2, 2, 3), self.resets, np.uint8)

    def echo(self, *args, **kwargs):
        return args, kwargs, self.resets

    def _state(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()


class Gated(gymnasium.Env):
    """Each of its methods leaves a file when it begins, and goes on only once ``folder`` has "open"."""

    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(2)

    def __init__(self, folder):
        self.folder, self.steps = Path(folder), 0

    def reset(self, *, seed=None, options=None):
        self.wait("reset")
        return 0, {}

    def step(self, action):
        self.wait("step")
        self.steps += 1
        return self.steps, 0.0, bool(action), False, {}

    def wait(self, name):
        (self.folder / name).touch()
        while not (self.folder / "open").exists():
            time.sleep(0.005)


class Locked(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock = threading.Lock()


class Fragile(gymnasium.Env):
    """Ends every third step. Action 1 raises, 2 raises what cannot be pickled, and 3 kills it once."""

    observation_space, action_space = spaces.Discrete(100), spaces.Discrete(4)

    def __init__(self, flag=None):
        self.flag = flag

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        if action in (1, 2):
            raise KeyError("x") if action == 1 else Locked()
        if action == 3 and not self.flag.exists():
            self.flag.touch()
            os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
        self.steps += 1
        return self.steps, 1.0, self.steps == 3, False, {}


def assert_same(ours, theirs, where="result"):
    """Equal in type, dtype and value, all the way down."""
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, list | tuple) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{place}]")
    else:
        np.testing.assert_array_equal(ours, theirs, where, strict=True)
