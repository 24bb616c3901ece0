"""Envs for a server to offer, as "tests.server.envs:Name"."""

import os
import signal
import time
from copy import deepcopy

import gymnasium
import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask

ODD_SPACE = spaces.Dict(
    half=spaces.Box(-1, 1, (2, 2), np.float16),
    flags=spaces.MultiBinary(3),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5])]),
    word=spaces.Text(5, charset="abc"),
)


class Echo(gymnasium.Env):
    """Its state is the action that it got."""

    def __init__(self, length=3):
        self.observation_space, self.action_space = deepcopy(ODD_SPACE), deepcopy(ODD_SPACE)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.goal = 0, self.np_random.random(2)
        self.observation_space.seed(int(self.np_random.integers(99)))
        return self.observation_space.sample(), {"options": options}

    def step(self, action):
        self.steps += 1
        info = {"steps": np.int16(self.steps), "mask": np.array([True, False]), "pair": (1, np.nan)}
        return action, 0.1, self.steps == self.length, False, info


class Faulty(gymnasium.Env):
    """Its action says how to fail."""

    FINE, RAISE, SEGFAULT, HANG, FORK_AND_SEGFAULT, BIG = range(6)
    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        print("Envs may print.")
        return np.array([float(os.getpid())]), {"token": os.environ.get("DEEPRL_TASKS_TOKEN")}

    def step(self, action):
        if action == self.RAISE:
            raise KeyError("gravity")
        if action == self.HANG or (action == self.FORK_AND_SEGFAULT and os.fork() == 0):
            open(os.path.join(os.environ["TMPDIR"], f"hanging-{os.getpid()}"), "w").close()
            time.sleep(1000)
        if action in (self.SEGFAULT, self.FORK_AND_SEGFAULT):
            signal.raise_signal(signal.SIGSEGV)
        return (
            np.zeros(1),
            1.0,
            False,
            False,
            {"frame": np.ones(5 * 2**20, "u1")} if action == self.BIG else {},
        )


class Noise(gymnasium.Env):
    """Three steps of frames that do not compress."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(1)

    def __init__(self, side=32):
        self.side = side

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, 1.0, self.steps == 3, False, {}

    def render(self):
        return self.np_random.integers(256, size=(self.side, self.side, 3), dtype=np.uint8)


class Handmade(BaseTask):
    """A user's task with no env, no spaces and a `reset` that takes nothing."""

    def __init__(self):
        BaseTask.__init__(self)
        self.name, self.state_dim, self.action_dim = "handmade", 1, 1
        self.start = 0

    def seed(self, random_seed):
        self.start = random_seed

    def reset(self):
        return [self.start]

    def step(self, action):
        return [action], 1, False, {}
