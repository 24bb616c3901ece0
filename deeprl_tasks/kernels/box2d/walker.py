"""BipedalWalker's step: Gymnasium's operations in Gymnasium's order, with less Python around them."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import MethodType
from typing import Any

import Box2D
import numpy as np
from gymnasium.envs.box2d import bipedal_walker as constants

from deeprl_tasks.kernels.kernel import Kernel, Unsupported, bound, require_known_arguments

_compiled = import_module(f"{__package__}._compiled")


def _step(env: Any, action: Any) -> Any:
    hull, torque, reach = env.hull, constants.MOTORS_TORQUE, constants.LIDAR_RANGE
    scale, fps, hip, knee = constants.SCALE, constants.FPS, constants.SPEED_HIP, constants.SPEED_KNEE
    is_usual = type(action) is np.ndarray and action.shape == (4,) and action.dtype.char in "efdl"
    if not is_usual or hull is None or env.render_mode == "human" or not _has_own_callbacks(env):
        return NotImplemented
    if type(reach) not in (int, float):  # the compiled code computes in float64
        return NotImplemented

    # These stay numpy scalars, because the action's precision carries over to torques and rewards.
    world, joints, signs, efforts = env.world, env.joints, np.sign(action), np.minimum(abs(action), 1)
    for place, speed in enumerate((hip, knee, hip, knee)):
        joint = joints[place]
        joint.motorSpeed, joint.maxMotorTorque = float(speed * signs[place]), float(torque * efforts[place])

    _compiled.step(world, world.contactListener, 1.0 / fps, 180, 60)

    position, velocity, angle, legs = hull.position, hull.linearVelocity, hull.angle, env.legs
    x, width = position.x, constants.VIEWPORT_W / scale
    state = [
        angle,
        2.0 * hull.angularVelocity / fps,
        0.3 * velocity.x * width / fps,
        0.3 * velocity.y * (constants.VIEWPORT_H / scale) / fps,
    ]
    for upper, lower, foot in (joints[0], joints[1], legs[1]), (joints[2], joints[3], legs[3]):
        contact = 1.0 if foot.ground_contact else 0.0
        state += (upper.angle, upper.speed / hip, lower.angle + 1.0, lower.speed / knee, contact)
    state += _compiled.measure(world, env.lidar, position, x, position.y, reach)

    env.scroll, shaping = x - width / 5, 130 * x / scale - 5.0 * abs(angle)
    reward, env.prev_shaping = 0 if env.prev_shaping is None else shaping - env.prev_shaping, shaping
    for place in range(4):
        reward -= 0.00035 * torque * efforts[place]
    if env.game_over or x < 0:
        return np.array(state, np.float32), -100, True, False, {}
    finish = (constants.TERRAIN_LENGTH - constants.TERRAIN_GRASS) * constants.TERRAIN_STEP
    return np.array(state, np.float32), reward, bool(x > finish), False, {}


def _has_own_callbacks(env: Any) -> bool:
    """Whether nobody has changed the lidar's callback, or added one of those that the compiled step drops."""
    listener, lidar = env.world.contactListener, env.lidar
    if type(listener) is not constants.ContactDetector or len(lidar) != 10:
        return False
    kind, solves = type(lidar[0]), (listener.PreSolve, listener.PostSolve)
    return (
        [getattr(each, "__func__", None) for each in solves] == _SOLVES
        and kind.ReportFixture.__qualname__ == "BipedalWalker.reset.<locals>.LidarCallback.ReportFixture"
        and not [ray for ray in lidar if type(ray) is not kind or "ReportFixture" in ray.__dict__]
    )


_SOLVES = [Box2D.b2ContactListener.PreSolve, Box2D.b2ContactListener.PostSolve]


def _reset(env: Any, seed: int | None, options: Any) -> Any:
    """The env's own reset, except that the 200 bodies of its terrain are made from one definition."""
    world, static = env.world, Box2D.b2BodyDef()
    if type(world) is not Box2D.b2World or "CreateStaticBody" in vars(world):
        return NotImplemented

    def create(fixtures: Any = None, **others: Any) -> Any:
        if others or type(fixtures) is not Box2D.b2FixtureDef:
            return world.CreateBody(fixtures=fixtures, **others)
        body = world.CreateBody(static)
        body.CreateFixture(fixtures)
        return body

    world.CreateStaticBody = create
    try:
        return type(env).reset(env, seed=seed, options=options)
    finally:
        del world.CreateStaticBody


@cache
def _is_linked() -> bool:
    world = Box2D.b2World()
    fixture = world.CreateStaticBody().CreateCircleFixture(radius=1)
    filter_offset = int(fixture.filterData.this) - int(fixture.this)
    return bool(_compiled.link_library(os.fsencode(Box2D._Box2D.__file__), filter_offset))


def _build_step(env: Any) -> Callable[..., Any]:
    require_known_arguments(env, "hardcore")
    if not _is_linked():
        raise Unsupported("this build of Box2D hides its methods")
    return MethodType(_step, env)


WALKER = Kernel(
    step=_build_step,
    reset=bound(_reset),
    examples=lambda env: [partial(type(env), hardcore=True)],
    trial_steps=140,  # long enough to fall
)
