"""Gymnasium's envs stepped by hand, to compare kernels with."""

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import ClassicalControl, Pendulum
from deeprl_tasks.kernels.classic import has_power_of_c

# The Pendulum class, which doubles its actions.
DOUBLED = "Pendulum"
DISCRETE = ["CartPole-v1", "MountainCar-v0", "Acrobot-v1"]
CONTINUOUS = ["Pendulum-v1", DOUBLED, "MountainCarContinuous-v0"]
NAMES = DISCRETE + CONTINUOUS

ATTRIBUTES = {
    "CartPole-v1": "gravity masspole total_mass length polemass_length force_mag tau x_threshold "
    "theta_threshold_radians",
    "MountainCar-v0": "min_position max_position max_speed goal_position force gravity",
    "MountainCarContinuous-v0": "min_action max_action min_position max_position max_speed power "
    "goal_position",
    "Pendulum-v1": "g m l dt max_speed max_torque",
    "Acrobot-v1": "dt LINK_LENGTH_1 LINK_MASS_1 LINK_MASS_2 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI "
    "MAX_VEL_1 MAX_VEL_2",
}

# Starts from which short episodes meet the walls, goals and speed limits.
WIDE_STARTS = {
    "CartPole-v1": {"low": -0.2, "high": 0.25},
    "MountainCar-v0": {"low": -1.3, "high": 0.7},
    "MountainCarContinuous-v0": {"low": -1.3, "high": 0.7},
    "Acrobot-v1": {"low": -9, "high": "9"},
    "Pendulum-v1": {"x_init": 20, "y_init": 9.5},
    DOUBLED: {"y_init": 0},
}


def require_kernel(name):
    if name.startswith("Pendulum") and not has_power_of_c():
        pytest.skip("Pendulum has no kernel under numpy 1 with AVX-512")


def build(name, limit, log_dir=None, **arguments):
    require_kernel(name)
    if name == DOUBLED:
        return Pendulum(log_dir, max_episode_steps=limit, **arguments)
    return ClassicalControl(name, limit, log_dir, **arguments)


def draw_actions(generator, name, count, dtype=np.float32):
    if name in DISCRETE:
        return generator.integers(2 if name == "CartPole-v1" else 3, size=count)
    return generator.normal(scale=1.2, size=(count, 1)).astype(dtype)


def same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


class Oracle:
    def __init__(self, name, limit, **arguments):
        self.name = name
        env_id = "Pendulum-v1" if name == DOUBLED else name
        self.env = gymnasium.make(env_id, max_episode_steps=limit, disable_env_checker=True, **arguments)
        self.core = self.env.unwrapped
        self.options = None
        self.episodes = []

    def reset(self, seed=None):
        self.total, self.length = 0.0, 0
        return self.env.reset(seed=seed, options=self.options)[0]

    def step(self, action, autoreset=True):
        """The next state, the reward, and at an episode's end (last state, return, length, cut short)."""
        if self.name == DOUBLED:
            action = np.clip(2 * action, -2, 2)
        state, reward, terminated, truncated, info = self.env.step(action if action.ndim else int(action))
        assert info == {}
        self.total += float(reward)
        self.length += 1
        if not (terminated or truncated):
            return state, float(reward), None
        self.flags = terminated, truncated
        end = state, self.total, self.length, not terminated
        self.episodes.append((self.total, self.length))
        return self.reset() if autoreset else state, float(reward), end
