"""Acrobot. Its state is float32 after a reset and float64 after a step."""

import math
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.arithmetic import clipped, rounded
from deeprl_tasks.tasks.families.classic.physics.model import (
    Physics,
    compilable,
    floats,
    numbers,
    reset_range,
    state_array,
)
from deeprl_tasks.tasks.families.classic.physics.pcg64 import uniform

#: The two joints' angles and speeds, or their rates of change.
Vector: TypeAlias = tuple[float, float, float, float]

_GRAVITY = 9.8
_FIELDS = floats(
    "angle1 angle2 speed1 speed2 fresh torque0 torque1 torque2 noise dt max_speed1 max_speed2 moment "
    "mass2 length1 centre2 inertia1 reach2 centre2_squared weight1 nips low high two"
)


def _read(env: Any, options: Any) -> tuple[Any, ...]:
    mass1, mass2, length1, centre1, centre2 = numbers(
        env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
    )
    return (
        *state_array(env, 4, np.float64, np.float32),
        False,
        *numbers(*env.AVAIL_TORQUE, env.torque_noise_max, env.dt, env.MAX_VEL_1, env.MAX_VEL_2, env.LINK_MOI),
        *(mass2, length1, centre2),
        *(mass1 * centre1**2, length1**2 + centre2**2, centre2**2, mass1 * centre1 + mass2 * length1),
        env.book_or_nips == "nips",
        *reset_range(options, -0.1, 0.1),
        2,
    )


def _write(body: Any, env: Any) -> None:
    env.state = np.array(body.item()[:4], np.float32 if body["fresh"] else np.float64)


@compilable
def _advance(body: Any, stream: Any, action: float, action_bits: int) -> tuple[float, bool]:
    torque = (body.torque0, body.torque1, body.torque2)[int(action)]
    if body.noise > 0:
        torque += uniform(stream, -body.noise, body.noise)

    # One Runge-Kutta step of the fourth order.
    start = body.angle1, body.angle2, body.speed1, body.speed2
    k1 = _rates(body, start, torque)
    k2 = _rates(body, _moved(start, body.dt / 2.0, k1), torque)
    k3 = _rates(body, _moved(start, body.dt / 2.0, k2), torque)
    k4 = _rates(body, _moved(start, body.dt, k3), torque)
    end = _moved(start, body.dt / 6.0, _moved(_moved(_moved(k1, 2.0, k2), 2.0, k3), 1.0, k4))

    body.angle1, body.angle2 = _wrapped(end[0]), _wrapped(end[1])
    body.speed1 = clipped(end[2], -body.max_speed1, body.max_speed1)
    body.speed2 = clipped(end[3], -body.max_speed2, body.max_speed2)
    body.fresh = False
    swung_up = -math.cos(body.angle1) - math.cos(body.angle2 + body.angle1) > 1.0
    return 0.0 if swung_up else -1.0, swung_up


@compilable
def _rates(body: Any, state: Vector, torque: float) -> Vector:
    angle1, angle2, speed1, speed2 = state
    mass2, length1, centre2 = body.mass2, body.length1, body.centre2
    cos, sin = math.cos(angle2), math.sin(angle2)
    coupling = mass2 * length1 * centre2

    d1 = body.inertia1 + mass2 * (body.reach2 + 2 * length1 * centre2 * cos) + body.moment + body.moment
    d2 = mass2 * (body.centre2_squared + length1 * centre2 * cos) + body.moment
    phi2 = mass2 * centre2 * _GRAVITY * math.cos(angle1 + angle2 - math.pi / 2)
    phi1 = (
        -coupling * math.pow(speed2, body.two) * sin
        - 2 * coupling * speed2 * speed1 * sin
        + body.weight1 * _GRAVITY * math.cos(angle1 - math.pi / 2)
        + phi2
    )
    drive = torque + d2 / d1 * phi1
    if not body.nips:
        drive -= coupling * math.pow(speed1, body.two) * sin
    acceleration2 = (drive - phi2) / (
        mass2 * body.centre2_squared + body.moment - math.pow(d2, body.two) / d1
    )
    return speed1, speed2, -(d2 * acceleration2 + phi1) / d1, acceleration2


@compilable
def _moved(start: Vector, time: float, rates: Vector) -> Vector:
    a, b, c, d = start
    return a + time * rates[0], b + time * rates[1], c + time * rates[2], d + time * rates[3]


@compilable
def _wrapped(angle: float) -> float:
    # Subtract one turn at a time, as Gymnasium does: a remainder would round differently. Unlike
    # Gymnasium's, this loop must end even if the angle has blown up, since Ctrl-C cannot stop compiled code.
    if abs(angle) > 1e9:
        return math.nan
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


@compilable
def _restart(body: Any, stream: Any) -> None:
    body.angle1 = rounded(uniform(stream, body.low, body.high), 32)
    body.angle2 = rounded(uniform(stream, body.low, body.high), 32)
    body.speed1 = rounded(uniform(stream, body.low, body.high), 32)
    body.speed2 = rounded(uniform(stream, body.low, body.high), 32)
    body.fresh = True


@compilable
def _observe(body: Any) -> tuple[float, ...]:
    first, second = body.angle1, body.angle2
    return math.cos(first), math.sin(first), math.cos(second), math.sin(second), body.speed1, body.speed2


def _observe_first(bodies: Any) -> Any:
    # numpy has a float32 sine and cosine of its own, which depend on the processor.
    first, second = bodies["angle1"].astype(np.float32), bodies["angle2"].astype(np.float32)
    columns = np.cos(first), np.sin(first), np.cos(second), np.sin(second), bodies["speed1"], bodies["speed2"]
    return np.array(columns).T


PHYSICS = Physics(
    "acrobot.AcrobotEnv",
    _FIELDS,
    _read,
    _write,
    _advance,
    _restart,
    _observe,
    trial_options={"low": -10, "high": 10},
    observe_first=_observe_first,
)
