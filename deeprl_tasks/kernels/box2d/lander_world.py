"""LunarLander's reset, from Box2D definitions that are made once.

Gymnasium spends most of a reset on making them anew, and all other tasks of a pool wait meanwhile.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import Box2D
import gymnasium
import numpy as np
from gymnasium.envs.box2d import lunar_lander as constants

_CHUNKS = 11
_COLORS = (128, 102, 230), (77, 77, 128)
#: The constants of the env's module that the definitions depend on, besides the lander's outline.
_SIZES = ("SCALE", "VIEWPORT_W", "VIEWPORT_H", "LEG_AWAY", "LEG_DOWN", "LEG_W", "LEG_H", "LEG_SPRING_TORQUE")


class _Definitions(NamedTuple):
    moon: Any
    #: A fixture and its shape, for each piece of the surface in turn.
    surface: tuple[Any, Any]
    lander: Any
    #: A body and a joint for each leg.
    legs: list[tuple[Any, Any]]


class LanderReset:
    """Stands in for the ``reset`` of one env."""

    def __init__(self, env: Any) -> None:
        self._env = env
        # Each env has its own definitions, because a reset writes into them.
        self._definitions = lru_cache(maxsize=1)(_definitions)

    def __call__(self, seed: int | None, options: Any) -> Any:
        env, sizes = self._env, tuple([getattr(constants, name) for name in _SIZES])
        if env.render_mode == "human" or not {int, float}.issuperset(map(type, sizes)):
            return NotImplemented
        definitions = self._definitions(sizes, tuple(map(tuple, constants.LANDER_POLY)))
        gymnasium.Env.reset(env, seed=seed)
        generator = env.np_random
        env._destroy()
        env.world = world = Box2D.b2World(gravity=(0, env.gravity))
        listener = constants.ContactDetector(env)  # type: ignore[no-untyped-call]
        world.contactListener = world.contactListener_keepref = listener
        env.game_over, env.prev_shaping = False, None

        width, height = constants.VIEWPORT_W / constants.SCALE, constants.VIEWPORT_H / constants.SCALE
        heights = generator.uniform(0, height / 2, size=_CHUNKS + 1)
        heights[3:8] = height / 4
        points = [
            (width / (_CHUNKS - 1) * i, 0.33 * (heights[i - 1] + heights[i] + heights[i + 1]))
            for i in range(_CHUNKS)
        ]
        env.helipad_x1, env.helipad_x2, env.helipad_y = points[4][0], points[6][0], height / 4
        env.moon, env.sky_polys = world.CreateBody(definitions.moon), []
        env.moon.color1 = env.moon.color2 = (0.0, 0.0, 0.0)
        fixture, edge = definitions.surface
        for left, right in pairwise(points):
            edge.vertex1, edge.vertex2 = left, right
            env.moon.CreateFixture(fixture)
            env.sky_polys.append([left, right, (right[0], height), (left[0], height)])

        env.lander = lander = world.CreateBody(definitions.lander)
        lander.color1, lander.color2 = _COLORS
        push = constants.INITIAL_RANDOM
        lander.ApplyForceToCenter((generator.uniform(-push, push), generator.uniform(-push, push)), True)
        if env.enable_wind:
            env.wind_idx, env.torque_idx = generator.integers(-9999, 9999), generator.integers(-9999, 9999)

        env.legs = []
        for body, joint in definitions.legs:
            leg = world.CreateBody(body)
            leg.ground_contact, (leg.color1, leg.color2) = False, _COLORS
            joint.bodyA, joint.bodyB = lander, leg
            leg.joint = world.CreateJoint(joint)
            env.legs.append(leg)
        env.drawlist = [lander, *env.legs]
        return env.step(np.zeros(2) if env.continuous else 0)[0], {}


def _definitions(sizes: tuple[Any, ...], outline: tuple[Any, ...]) -> _Definitions:
    scale, width, height, leg_away, leg_down, leg_width, leg_height, spring = sizes
    x, y = width / scale / 2, height / scale

    def body(position: tuple[float, float], angle: float, shape: Any, **fixture: Any) -> Any:
        fixtures = Box2D.b2FixtureDef(shape=shape, maskBits=0x001, **fixture)
        return Box2D.b2BodyDef(type=Box2D.b2_dynamicBody, position=position, angle=angle, fixtures=fixtures)

    legs = []
    for side, (lower, upper) in (-1, (0.9 - 0.5, 0.9)), (1, (-0.9, -0.9 + 0.5)):
        box = Box2D.b2PolygonShape(box=(leg_width / scale, leg_height / scale))
        leg = body((x - side * leg_away / scale, y), side * 0.05, box, density=1.0, categoryBits=0x0020)
        joint = Box2D.b2RevoluteJointDef(
            localAnchorB=(side * leg_away / scale, leg_down / scale),
            referenceAngle=side * 0.05,
            enableMotor=True,
            enableLimit=True,
            maxMotorTorque=spring,
            motorSpeed=0.3 * side,
            lowerAngle=lower,
            upperAngle=upper,
        )
        legs.append((leg, joint))
    hull = Box2D.b2PolygonShape(vertices=[(across / scale, up / scale) for across, up in outline])
    floor, edge = (Box2D.b2EdgeShape(vertices=[(0, 0), (width / scale, 0)]) for _ in range(2))
    return _Definitions(
        Box2D.b2BodyDef(fixtures=Box2D.b2FixtureDef(shape=floor)),
        (Box2D.b2FixtureDef(shape=edge, friction=0.1), edge),
        body((x, y), 0.0, hull, density=5.0, friction=0.1, categoryBits=0x0010),
        legs,
    )
