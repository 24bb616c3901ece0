"""CartPole."""

import math
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.model import (
    Physics,
    compilable,
    floats,
    numbers,
    reset_range,
)
from deeprl_tasks.tasks.families.classic.physics.pcg64 import uniform

_ATTRIBUTES = "gravity masspole total_mass length polemass_length force_mag tau x_threshold"
_FIELDS = floats(f"x x_dot theta theta_dot {_ATTRIBUTES} theta_limit euler penalises steps_fallen low high")


def _read(env: Any, options: Any) -> tuple[Any, ...]:
    beyond = env.steps_beyond_terminated
    return (
        *numbers(*env.state, *(getattr(env, name) for name in _ATTRIBUTES.split())),
        *numbers(env.theta_threshold_radians),
        env.kinematics_integrator == "euler",
        bool(env._sutton_barto_reward),
        0 if beyond is None else beyond + 1,
        *reset_range(options, -0.05, 0.05),
    )


def _write(body: Any, env: Any) -> None:
    env.state = np.array(body.item()[:4])
    env.steps_beyond_terminated = int(body["steps_fallen"]) - 1 if body["steps_fallen"] else None


@compilable
def _advance(body: Any, stream: Any, action: float, action_bits: int) -> tuple[float, bool]:
    force = body.force_mag if action == 1 else -body.force_mag
    cos, sin = math.cos(body.theta), math.sin(body.theta)
    push = (force + body.polemass_length * (body.theta_dot * body.theta_dot) * sin) / body.total_mass
    inertia = body.length * (4.0 / 3.0 - body.masspole * (cos * cos) / body.total_mass)
    theta_acceleration = (body.gravity * sin - cos * push) / inertia
    x_acceleration = push - body.polemass_length * theta_acceleration * cos / body.total_mass

    x_dot = body.x_dot + body.tau * x_acceleration
    theta_dot = body.theta_dot + body.tau * theta_acceleration
    body.x += body.tau * (body.x_dot if body.euler else x_dot)
    body.theta += body.tau * (body.theta_dot if body.euler else theta_dot)
    body.x_dot, body.theta_dot = x_dot, theta_dot

    if not (abs(body.x) > body.x_threshold or abs(body.theta) > body.theta_limit):
        return 0.0 if body.penalises else 1.0, False
    body.steps_fallen += 1
    if body.penalises:
        return -1.0, True
    return 1.0 if body.steps_fallen == 1 else 0.0, True


@compilable
def _restart(body: Any, stream: Any) -> None:
    body.x = uniform(stream, body.low, body.high)
    body.x_dot = uniform(stream, body.low, body.high)
    body.theta = uniform(stream, body.low, body.high)
    body.theta_dot = uniform(stream, body.low, body.high)
    body.steps_fallen = 0


@compilable
def _observe(body: Any) -> tuple[float, ...]:
    return body.x, body.x_dot, body.theta, body.theta_dot


PHYSICS = Physics(
    "cartpole.CartPoleEnv", _FIELDS, _read, _write, _advance, _restart, _observe, {"low": -0.3, "high": 0.3}
)
