"""LunarLander's step: Gymnasium's operations in Gymnasium's order, in plain floats."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.families.box2d.lander_world import LanderWorld
from deeprl_tasks.tasks.families.box2d.stepper import Stepper, Transition, view_of

#: For each discrete action: the main engine's throttle, and the side engines', which is negative for left.
_THROTTLES = ((0.0, 0.0), (0.0, -1.0), (1.0, 0.0), (0.0, 1.0))
_write_state = struct.Struct("8f").pack_into


class Lander(Stepper):
    """Steps a ``LunarLander``, with discrete or continuous actions."""

    env_class = "gymnasium.envs.box2d.lunar_lander.LunarLander"
    known_arguments = frozenset(
        {"render_mode", "continuous", "gravity", "enable_wind", "wind_power", "turbulence_power"}
    )
    state_size = 8

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._worlds = LanderWorld(env, self._constants)

    @classmethod
    def follows(cls, env: Any) -> bool:
        numbers = (getattr(env, name, 0.0) for name in ("helipad_y", "prev_shaping"))
        has_its_space = bool(env.continuous) == (env.action_space.shape == (2,))
        return has_its_space and all(isinstance(number, int | float) for number in numbers)

    @staticmethod
    def trial_arguments(env: Any) -> dict[str, Any]:
        return {"continuous": bool(env.continuous), "enable_wind": True}

    def _begin(self) -> None:
        self._random = self._env.np_random.random
        self._body = body = self._env.lander
        self._position, self._velocity = view_of(body.position), view_of(body.linearVelocity)
        self._angle, self._shaping = body.angle, float(self._env.prev_shaping)

    def reset(self) -> NDArray[np.float32]:
        self._worlds.build()
        self._env.prev_shaping = 0.0  # it only counts towards this step's reward, which nobody gets
        return self.step(0)[0]

    def _save(self) -> None:
        self._env.prev_shaping = np.float64(self._shaping)

    def step(self, action: Any) -> Transition:
        if self._env.world is not self._world:
            self._enter_world()
        env, body, position, constants = self._env, self._body, self._position, self._constants
        left, right = env.legs
        if env.enable_wind and not (left.ground_contact or right.ground_contact):
            body.ApplyForceToCenter((_gust(env.wind_idx) * env.wind_power, 0.0), True)
            body.ApplyTorque(_gust(env.torque_idx) * env.turbulence_power, True)
            env.wind_idx += 1
            env.torque_idx += 1

        main, side = _THROTTLES[action] if type(action) is int else _throttles(*action.tolist())
        scale, fps = constants.SCALE, constants.FPS
        along, across = (2.0 * self._random() - 1.0) / scale, (2.0 * self._random() - 1.0) / scale
        if main or side:
            x, y, sin, cos = position[0], position[1], math.sin(self._angle), math.cos(self._angle)
            if main:
                reach = constants.MAIN_ENGINE_Y_LOCATION / scale + 2 * along
                dx, dy = sin * reach + -cos * across, -cos * reach - sin * across
                self._fire(3.5, (x + dx, y + dy), dx, dy, constants.MAIN_ENGINE_POWER, main)
            if side:
                reach = 3 * across + (1 if side > 0 else -1) * constants.SIDE_ENGINE_AWAY / scale
                dx, dy = sin * along + -cos * reach, -cos * along - sin * reach
                place = (x + dx - sin * 17 / scale, y + dy + cos * constants.SIDE_ENGINE_HEIGHT / scale)
                self._fire(0.7, place, dx, dy, constants.SIDE_ENGINE_POWER, abs(side))

        self._world.Step(1.0 / fps, 180, 60)

        half_width, half_height = constants.VIEWPORT_W / scale / 2, constants.VIEWPORT_H / scale / 2
        x = (position[0] - half_width) / half_width
        y = (position[1] - (env.helipad_y + constants.LEG_DOWN / scale)) / half_height
        dx, dy = self._velocity[0] * half_width / fps, self._velocity[1] * half_height / fps
        angle = self._angle = body.angle
        left, right = 1.0 if left.ground_contact else 0.0, 1.0 if right.ground_contact else 0.0
        _write_state(self._bytes, 0, x, y, dx, dy, angle, 20.0 * body.angularVelocity / fps, left, right)

        shaping = (
            -100 * math.sqrt(x * x + y * y)
            - 100 * math.sqrt(dx * dx + dy * dy)
            - 100 * abs(angle)
            + 10 * left
            + 10 * right
        )
        reward = shaping - self._shaping - main * 0.30 - abs(side) * 0.03
        self._shaping = shaping
        if not body.awake:
            return self._state, 100.0, True, {}
        if env.game_over or abs(x) >= 1.0:
            return self._state, -100.0, True, {}
        return self._state, reward, False, {}

    def _fire(
        self, mass: float, place: tuple[float, float], dx: float, dy: float, power: float, throttle: float
    ) -> None:
        """Fire one engine. ``mass`` is that of the particle which shows it."""
        x, y = dx * power * throttle, dy * power * throttle
        if self._env.render_mode is not None:
            self._env._create_particle(mass, *place, throttle).ApplyLinearImpulse((x, y), place, True)
        self._body.ApplyLinearImpulse((-x, -y), place, True)


def _throttles(main: float, side: float) -> tuple[float, float]:
    main, side = float(main), float(side)  # a long double is still one after `tolist`
    return (
        (min(main, 1.0) + 1.0) * 0.5 if main > 0.0 else 0.0,
        max(-1.0, min(side, 1.0)) if abs(side) > 0.5 else 0.0,
    )


def _gust(index: int) -> float:
    return math.tanh(math.sin(0.02 * index) + math.sin(math.pi * 0.01 * index))
