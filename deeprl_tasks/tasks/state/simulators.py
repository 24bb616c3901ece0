"""Where other libraries' envs keep their state. The attribute names are stored in snapshots."""

import sys
from typing import Any

from deeprl_tasks.tasks.gym.envs import is_exactly

_CLASSIC_CONTROL = {
    "acrobot.AcrobotEnv": ("state",),
    "cartpole.CartPoleEnv": ("state", "steps_beyond_terminated"),
    "continuous_mountain_car.Continuous_MountainCarEnv": ("state",),
    "mountain_car.MountainCarEnv": ("state",),
    "pendulum.PendulumEnv": ("state", "last_u"),
}


def fields(env: Any) -> tuple[str, ...]:
    """The attributes that hold all of the env's state, or none if they are not known."""
    for path, names in _CLASSIC_CONTROL.items():
        if is_exactly(env, f"gymnasium.envs.classic_control.{path}"):
            return names
    return ()


def settings(env: Any) -> dict[str, float]:
    """The constants of an env with known ``fields``, such as its gravity."""
    state = fields(env)
    attributes = vars(env) if state else {}
    return {name: value for name, value in attributes.items() if type(value) is float and name not in state}


def has_console(env: Any) -> bool:
    """Whether this is ale-py's own env. The generator for its sticky actions is inside the emulator."""
    return is_exactly(env, "ale_py.env.AtariEnv")


def console_state(env: Any) -> bytes:
    return bytes(env.ale.cloneState(include_rng=True).serialize())


def restore_console(env: Any, state: bytes) -> None:
    env.ale.restoreState(sys.modules["ale_py"].ALEState(state))
