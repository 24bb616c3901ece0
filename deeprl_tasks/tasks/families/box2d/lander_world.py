"""Builds a LunarLander's next episode as its ``reset`` does, from Box2D definitions that are made once.

Gymnasium spends most of a reset on making them anew, and all other tasks of a pool wait meanwhile.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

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


class LanderWorld:
    """Builds the episodes of one env. ``module`` is the one that defines the env."""

    def __init__(self, env: Any, module: Any) -> None:
        self._env = env
        self._module = module
        # Each env has its own definitions, because `build` writes into them.
        self._definitions = lru_cache(maxsize=1)(_definitions)

    def build(self) -> None:
        """Do all that the env's unseeded ``reset`` does, except for the step that it ends with."""
        env, module = self._env, self._module
        sizes = tuple([getattr(module, name) for name in _SIZES])
        definitions = self._definitions(module.Box2D, sizes, tuple(map(tuple, module.LANDER_POLY)))
        generator = env.np_random
        env._destroy()
        env.world = world = module.Box2D.b2World(gravity=(0, env.gravity))
        world.contactListener = world.contactListener_keepref = module.ContactDetector(env)
        env.game_over = False

        width, height = module.VIEWPORT_W / module.SCALE, module.VIEWPORT_H / module.SCALE
        heights = generator.uniform(0, height / 2, size=_CHUNKS + 1).tolist()
        heights[3:8] = [height / 4] * 5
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
        push = module.INITIAL_RANDOM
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


def _definitions(box2d: Any, sizes: tuple[Any, ...], outline: tuple[Any, ...]) -> _Definitions:
    scale, width, height, leg_away, leg_down, leg_width, leg_height, spring = sizes
    x, y = width / scale / 2, height / scale

    def body(position: tuple[float, float], angle: float, shape: Any, **fixture: Any) -> Any:
        fixtures = box2d.b2FixtureDef(shape=shape, maskBits=0x001, **fixture)
        return box2d.b2BodyDef(type=box2d.b2_dynamicBody, position=position, angle=angle, fixtures=fixtures)

    legs = []
    for side, (lower, upper) in (-1, (0.9 - 0.5, 0.9)), (1, (-0.9, -0.9 + 0.5)):
        box = box2d.b2PolygonShape(box=(leg_width / scale, leg_height / scale))
        leg = body((x - side * leg_away / scale, y), side * 0.05, box, density=1.0, categoryBits=0x0020)
        joint = box2d.b2RevoluteJointDef(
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
    hull = box2d.b2PolygonShape(vertices=[(across / scale, up / scale) for across, up in outline])
    floor, edge = (box2d.b2EdgeShape(vertices=[(0, 0), (width / scale, 0)]) for _ in range(2))
    return _Definitions(
        box2d.b2BodyDef(fixtures=box2d.b2FixtureDef(shape=floor)),
        (box2d.b2FixtureDef(shape=edge, friction=0.1), edge),
        body((x, y), 0.0, hull, density=5.0, friction=0.1, categoryBits=0x0010),
        legs,
    )
