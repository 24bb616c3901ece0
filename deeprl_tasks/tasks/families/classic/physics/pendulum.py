"""Pendulum."""

import math
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.arithmetic import clipped, python, rounded, squared, times
from deeprl_tasks.tasks.families.classic.physics.model import (
    Physics,
    compilable,
    floats,
    numbers,
    option,
    state_array,
)
from deeprl_tasks.tasks.families.classic.physics.pcg64 import uniform

_FIELDS = floats(
    "theta theta_dot torque torque_bits "
    "gravity_gain torque_gain dt max_speed max_torque theta_range theta_dot_range two"
)


def _read(env: Any, options: Any) -> tuple[Any, ...]:
    gravity, dt, max_speed = numbers(env.g, env.dt, env.max_speed)
    mass, length, max_torque = numbers(env.m, env.l, env.max_torque, python_only=True)
    ranges = option(options, "x_init", math.pi), option(options, "y_init", 1.0)
    if min(ranges) < 0:
        raise ValueError(f"Expected x_init and y_init of at least 0, but found {ranges}.")
    gains = 3 * gravity / (2 * length), 3.0 / (mass * length**2)
    return (*state_array(env, 2, np.float64), 0, 0, *gains, dt, max_speed, max_torque, *ranges, 2)


def _write(body: Any, env: Any) -> None:
    theta, theta_dot, torque, bits = body.item()[:4]
    env.state = np.array([theta, theta_dot])
    env.last_u = np.dtype(f"float{bits:.0f}").type(torque) if bits else None  # `render` draws it


@compilable
def _advance(body: Any, stream: Any, action: float, action_bits: int) -> tuple[float, bool]:
    limit = rounded(body.max_torque, action_bits)
    torque = clipped(action, -limit, limit), action_bits
    body.torque, body.torque_bits = torque

    angle = (body.theta + math.pi) % (2 * math.pi) - math.pi
    effort = times(python(0.001), squared(torque, body.two))[0]
    cost = math.pow(angle, body.two) + 0.1 * math.pow(body.theta_dot, body.two) + effort

    acceleration = body.gravity_gain * math.sin(body.theta) + times(python(body.torque_gain), torque)[0]
    body.theta_dot = clipped(body.theta_dot + acceleration * body.dt, -body.max_speed, body.max_speed)
    body.theta += body.theta_dot * body.dt
    return -cost, False


@compilable
def _restart(body: Any, stream: Any) -> None:
    body.theta = uniform(stream, -body.theta_range, body.theta_range)
    body.theta_dot = uniform(stream, -body.theta_dot_range, body.theta_dot_range)
    body.torque_bits = 0


@compilable
def _observe(body: Any) -> tuple[float, ...]:
    return math.cos(body.theta), math.sin(body.theta), body.theta_dot


PHYSICS = Physics(
    "pendulum.PendulumEnv", _FIELDS, _read, _write, _advance, _restart, _observe, {"y_init": 10}
)
