"""MountainCarContinuous. Its state is float64 after a reset and float32 after a step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.classic.physics import mountain_car
from deeprl_tasks.tasks.families.classic.physics.arithmetic import (
    Number,
    excess,
    plus,
    python,
    rounded,
    times,
)
from deeprl_tasks.tasks.families.classic.physics.model import (
    compilable,
    floats,
    numbers,
    reset_range,
    state_array,
)

_ATTRIBUTES = "min_action max_action min_position max_position max_speed goal_position goal_velocity power"
_FIELDS = floats(f"position velocity fresh {_ATTRIBUTES} low high two")


def _read(env: Any, options: Any) -> tuple[Any, ...]:
    attributes = numbers(*(getattr(env, name) for name in _ATTRIBUTES.split()), python_only=True)
    if env.min_action > env.max_action or env.min_position > env.max_position or env.max_speed < 0:
        raise ValueError("Expected each of the env's lower bounds to be below the upper one.")
    state = state_array(env, 2, np.float64, np.float32)
    return (*state, env.state.dtype == np.float64, *attributes, *reset_range(options, -0.6, -0.4), 2)


def _write(body: Any, env: Any) -> None:
    env.state = np.array(body.item()[:2], np.float64 if body["fresh"] else np.float32)


@compilable
def _advance(body: Any, stream: Any, action: float, action_bits: int) -> tuple[float, bool]:
    bits = 64 if body.fresh else 32
    position, velocity = (body.position, bits), (body.velocity, bits)

    force = _bounded((action, action_bits), body.min_action, body.max_action)
    slope = 0.0025 * math.cos(times(python(3), position)[0])
    acceleration = plus(times(force, python(body.power)), python(-slope))
    velocity = _bounded(plus(velocity, acceleration), -body.max_speed, body.max_speed)
    position = _bounded(plus(position, velocity), body.min_position, body.max_position)
    if excess(position, body.min_position) == 0 and velocity[0] < 0:
        velocity = python(0)

    body.position, body.velocity = rounded(position[0], 32), rounded(velocity[0], 32)
    body.fresh = False
    arrived = excess(position, body.goal_position) >= 0 and excess(velocity, body.goal_velocity) >= 0
    return (100.0 if arrived else 0.0) - math.pow(action, body.two) * 0.1, arrived


@compilable
def _bounded(number: Number, low: float, high: float) -> Number:
    """``number`` clipped to the bounds. A clipped value has the precision of a Python float."""
    if excess(number, low) < 0:
        return python(low)
    return python(high) if excess(number, high) > 0 else number


PHYSICS = replace(
    mountain_car.PHYSICS,
    env_class="continuous_mountain_car.Continuous_MountainCarEnv",
    fields=_FIELDS,
    read=_read,
    write=_write,
    advance=_advance,
)
