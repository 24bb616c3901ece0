"""MountainCar, with three actions."""

import math
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.classic.physics.arithmetic import clipped
from deeprl_tasks.tasks.families.classic.physics.model import (
    Physics,
    compilable,
    floats,
    numbers,
    reset_range,
)
from deeprl_tasks.tasks.families.classic.physics.pcg64 import uniform

_ATTRIBUTES = "min_position max_position max_speed goal_position goal_velocity force gravity"
_FIELDS = floats(f"position velocity fresh {_ATTRIBUTES} low high")


def _read(env: Any, options: Any) -> tuple[Any, ...]:
    attributes = numbers(*(getattr(env, name) for name in _ATTRIBUTES.split()))
    return (*numbers(*env.state), False, *attributes, *reset_range(options, -0.6, -0.4))


def _write(body: Any, env: Any) -> None:
    state = body["position"], body["velocity"]
    env.state = np.array(state) if body["fresh"] else state


@compilable
def _advance(body: Any, stream: Any, action: float, action_bits: int) -> tuple[float, bool]:
    acceleration = (action - 1) * body.force + math.cos(3 * body.position) * -body.gravity
    body.velocity = clipped(body.velocity + acceleration, -body.max_speed, body.max_speed)
    body.position = clipped(body.position + body.velocity, body.min_position, body.max_position)
    if body.position == body.min_position and body.velocity < 0:
        body.velocity = 0
    body.fresh = False
    return -1.0, body.position >= body.goal_position and body.velocity >= body.goal_velocity


@compilable
def _restart(body: Any, stream: Any) -> None:
    body.position = uniform(stream, body.low, body.high)
    body.velocity = 0
    body.fresh = True


@compilable
def _observe(body: Any) -> tuple[float, ...]:
    return body.position, body.velocity


PHYSICS = Physics(
    "mountain_car.MountainCarEnv",
    _FIELDS,
    _read,
    _write,
    _advance,
    _restart,
    _observe,
    {"low": -1.5, "high": 0.8},
)
