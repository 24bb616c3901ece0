"""Gymnasium's five classic control envs, in C. The same equations serve one env and a batch."""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from deeprl_tasks.kernels.kernel import Kernel, Unsupported, bound, require_known_arguments

compiled = import_module(f"{__name__}._compiled")

#: For each env: the bounds that its resets draw from, and changes with which a short trial meets its limits.
_EITHER_CAR = (-0.6, -0.4), {"min_position": -0.53, "max_speed": 0.002, "goal_position": -0.47}
_ENVS: dict[str, tuple[tuple[float, float] | None, dict[str, Any]]] = {
    "AcrobotEnv": ((-0.1, 0.1), {"AVAIL_TORQUE": [-20, 0.0, 30], "torque_noise_max": 1, "MAX_VEL_1": 3}),
    "CartPoleEnv": ((-0.05, 0.05), {"x_threshold": 0.05, "kinematics_integrator": "semi-implicit"}),
    "Continuous_MountainCarEnv": _EITHER_CAR,
    "MountainCarEnv": _EITHER_CAR,
    "PendulumEnv": (None, {"max_speed": 1}),
}


def reset_range(env: Any, options: Any) -> tuple[float, float] | None:
    """The two numbers that a reset with ``options`` draws by. None if the env would refuse them."""
    options = {} if options is None else options
    try:
        if bounds := _ENVS[type(env).__name__][0]:
            low, high = float(options.get("low", bounds[0])), float(options.get("high", bounds[1]))
            return (low, high) if low <= high else None
        module = sys.modules["gymnasium.envs.classic_control.pendulum"]
        x, y = float(options.get("x_init", module.DEFAULT_X)), float(options.get("y_init", module.DEFAULT_Y))
        return (x, y) if x >= 0 and y >= 0 else None
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return None


def _build_step(env: Any) -> Callable[..., Any]:
    require_known_arguments(env, "sutton_barto_reward", "g", "goal_velocity")
    # Functions that differ only now and then could slip through the trial.
    if not _has_sine_of_c():
        raise Unsupported("numpy's sine and cosine here are not the C library's")
    if type(env).__name__ == "PendulumEnv" and not has_power_of_c():
        raise Unsupported("numpy's power function here is not the C library's")
    return partial(compiled.step, env)


def _reset(env: Any, seed: int | None, options: Any) -> Any:
    return compiled.reset(env, reset_range(env, options)) if seed is None else NotImplemented


@cache
def _has_sine_of_c() -> bool:
    angles = np.linspace(-10, 10, 1001)
    pairs = (math.sin, np.sin), (math.cos, np.cos)
    return all(list(map(ours, angles.tolist())) == theirs(angles).tolist() for ours, theirs in pairs)


@cache
def has_power_of_c() -> bool:
    """numpy 1 squares a float32 torque as a float64. With AVX-512, 1 result in 250 is off by one bit."""
    torques = np.linspace(-2, 2, 4000, dtype=np.float32)
    return (torques[0] ** 2).dtype == np.float32 or all(torque**2 == float(torque) ** 2 for torque in torques)


def numpy_fuses_draws() -> bool:
    """On Apple silicon, ``Generator.uniform`` rounds once where it elsewhere rounds twice."""
    draws, shares = np.random.default_rng(0).uniform(1, 4, 100), np.random.default_rng(0).random(100)
    return bool((draws != 1 + 3 * shares).any())


compiled.fuse_draws(numpy_fuses_draws())


def _changed(kind: type) -> Any:
    env = kind()
    vars(env).update(_ENVS[kind.__name__][1])
    return env


def _kernel(*replaces: str) -> Kernel:
    return Kernel(
        step=_build_step,
        reset=bound(_reset),
        replaces=("np_random", *replaces),
        examples=lambda env: (type(env), partial(_changed, type(env))),
    )


ACROBOT = _kernel("_get_ob", "_terminal", "_dsdt")
PENDULUM = _kernel("_get_obs")
CAR = CARTPOLE = _kernel()
