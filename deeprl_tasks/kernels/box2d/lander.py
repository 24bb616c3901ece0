"""LunarLander's step: Gymnasium's operations in Gymnasium's order, in plain floats."""

import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
from gymnasium.envs.box2d import lunar_lander as constants

from deeprl_tasks.kernels.box2d.lander_world import LanderReset
from deeprl_tasks.kernels.kernel import Kernel, require_known_arguments

#: For each discrete action: the main engine's throttle, and the side engines', which is negative for left.
_THROTTLES = ((0.0, 0.0), (0.0, -1.0), (1.0, 0.0), (0.0, 1.0))


def _step(env: Any, action: Any) -> Any:
    body, generator, throttles = env.lander, env.np_random, _throttles(env, action)
    if body is None or throttles is None or env.render_mode == "human":
        return NotImplemented
    main, side = throttles
    scale, fps, previous = constants.SCALE, constants.FPS, env.prev_shaping
    half_width, half_height = constants.VIEWPORT_W / scale / 2, constants.VIEWPORT_H / scale / 2
    pad, below = env.helipad_y + constants.LEG_DOWN / scale, constants.MAIN_ENGINE_Y_LOCATION / scale
    away, height = constants.SIDE_ENGINE_AWAY / scale, constants.SIDE_ENGINE_HEIGHT
    main_power, side_power = constants.MAIN_ENGINE_POWER, constants.SIDE_ENGINE_POWER
    # A numpy number among these could change the precision, and it would make their sum one too.
    numbers = fps + half_width + half_height + pad + below + away + height + main_power + side_power
    if type(numbers) is not float or type(generator) is not np.random.Generator:
        return NotImplemented
    if (main or side) and type(previous) is not np.float64:  # the reward's type would depend on the action's
        return NotImplemented

    left, right = env.legs
    if env.enable_wind and not (left.ground_contact or right.ground_contact):
        body.ApplyForceToCenter((_gust(env.wind_idx) * env.wind_power, 0.0), True)
        body.ApplyTorque(_gust(env.torque_idx) * env.turbulence_power, True)
        env.wind_idx += 1
        env.torque_idx += 1

    position = body.position  # it follows the body
    along, across = (2.0 * generator.random() - 1.0) / scale, (2.0 * generator.random() - 1.0) / scale
    if main or side:
        x, y, angle = position.x, position.y, body.angle
        sin, cos = math.sin(angle), math.cos(angle)
        if main:
            reach = below + 2 * along
            dx, dy = sin * reach + -cos * across, -cos * reach - sin * across
            _fire(env, 3.5, (x + dx, y + dy), dx * main_power, dy * main_power, main)
        if side:
            reach = 3 * across + (away if side > 0 else -away)
            dx, dy = sin * along + -cos * reach, -cos * along - sin * reach
            place = (x + dx - sin * 17 / scale, y + dy + cos * height / scale)
            _fire(env, 0.7, place, dx * side_power, dy * side_power, abs(side))

    env.world.Step(1.0 / fps, 180, 60)

    velocity, angle = body.linearVelocity, body.angle
    x, y = (position.x - half_width) / half_width, (position.y - pad) / half_height
    dx, dy = velocity.x * half_width / fps, velocity.y * half_height / fps
    left, right = 1.0 if left.ground_contact else 0.0, 1.0 if right.ground_contact else 0.0
    state = np.array((x, y, dx, dy, angle, 20.0 * body.angularVelocity / fps, left, right), np.float32)

    shaping = -100 * math.sqrt(x * x + y * y) - 100 * math.sqrt(dx * dx + dy * dy) - 100 * abs(angle)
    env.prev_shaping = shaping = np.float64(shaping + 10 * left + 10 * right)
    reward = (0 if previous is None else shaping - previous) - main * 0.30 - abs(side) * 0.03
    if not body.awake:
        return state, 100, True, False, {}
    if env.game_over or abs(x) >= 1.0:
        return state, -100, True, False, {}
    return state, reward, False, False, {}


def _throttles(env: Any, action: Any) -> tuple[float, float] | None:
    if not env.continuous:
        space = env.action_space  # the env asserts that it has the action
        is_usual = type(action) in (int, np.int64, np.int32) and space.start == 0 and space.n == 4
        return _THROTTLES[action] if is_usual and 0 <= action < 4 else None
    if type(action) is not np.ndarray or action.shape != (2,) or action.dtype.char not in "efdl":
        return None
    main, side = action.tolist()
    return (
        (min(main, 1.0) + 1.0) * 0.5 if main > 0.0 else 0.0,
        max(-1.0, min(side, 1.0)) if abs(side) > 0.5 else 0.0,
    )


def _fire(env: Any, mass: float, place: tuple[float, float], x: float, y: float, throttle: float) -> None:
    """Fire one engine, whose full impulse is (x, y). ``mass`` is that of the particle which shows it."""
    x, y = x * throttle, y * throttle
    if env.render_mode is not None:
        life = np.float64(throttle) if env.continuous else throttle
        env._create_particle(mass, *place, life).ApplyLinearImpulse((x, y), place, True)
    env.lander.ApplyLinearImpulse((-x, -y), place, True)


def _gust(index: int) -> float:
    return math.tanh(math.sin(0.02 * index) + math.sin(math.pi * 0.01 * index))


def _build_step(env: Any) -> Callable[..., Any]:
    require_known_arguments(env, "continuous", "gravity", "enable_wind", "wind_power", "turbulence_power")
    return MethodType(_step, env)


LANDER = Kernel(
    step=_build_step,
    reset=LanderReset,
    examples=lambda env: [partial(type(env), continuous=each, enable_wind=each) for each in (False, True)],
    trial_steps=200,  # long enough to crash
)
