"""The walker's world, contacts and lidar, with as little Python as possible. Importing this loads Box2D."""

import math
import os
from functools import cache
from importlib import import_module
from typing import Any

import Box2D

Rays = tuple[tuple[float, float], ...]


@cache
def extension() -> Any:
    """``callbacks.cpp``, or None if it was not built or this Box2D hides its methods. Only speed differs."""
    try:
        module = import_module("deeprl_tasks.tasks.families.box2d._callbacks")
    except ImportError:
        return None
    return module if module.link(os.fsencode(Box2D._Box2D.__file__)) else None


class WalkerWorld(Box2D.b2World):  # type: ignore[misc]
    """A world that makes the 200 bodies of a walker's terrain from one definition."""

    def __init__(self, gravity: tuple[float, float]) -> None:
        super().__init__(gravity)
        self._static = Box2D.b2BodyDef()

    def CreateStaticBody(self, **arguments: Any) -> Any:
        if len(arguments) != 1 or type(arguments.get("fixtures")) is not Box2D.b2FixtureDef:
            return super().CreateStaticBody(**arguments)
        body = self.CreateBody(self._static)
        body.CreateFixture(arguments["fixtures"])
        return body


class Contacts(Box2D.b2ContactListener):  # type: ignore[misc]
    """Steps a walker's world, and notes what the env's own listener would. It compares addresses."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self._env, self._world, self._extension = env, env.world, extension()
        self._addresses = tuple(int(each.this) for each in (env.world, env.world.contactListener, self))
        self._hull = {int(fixture.this) for fixture in env.hull.fixtures}
        self._feet = {int(fixture.this): foot for foot in env.legs[1::2] for fixture in foot.fixtures}

    def step_world(self, seconds: float) -> None:
        if self._extension:
            self._extension.step(*self._addresses, seconds, 180, 60)
        else:
            self._world.Step(seconds, 180, 60)

    def BeginContact(self, contact: Any) -> None:
        for address in int(contact.fixtureA.this), int(contact.fixtureB.this):
            if address in self._hull:
                self._env.game_over = True
            elif address in self._feet:
                self._feet[address].ground_contact = True

    def EndContact(self, contact: Any) -> None:
        for address in int(contact.fixtureA.this), int(contact.fixtureB.this):
            if address in self._feet:
                self._feet[address].ground_contact = False


class Lidar(Box2D.b2RayCastCallback):  # type: ignore[misc]
    """Casts a walker's rays. A ray that meets a new fixture is cast in Python, which can read its filter."""

    def __init__(self, world: Any, reach: float) -> None:
        super().__init__()
        self._world, self._address, self._extension = world, int(world.this), extension()
        angles = [1.5 * ray / 10.0 for ray in range(10)]
        self.rays: Rays = tuple((math.sin(angle) * reach, -math.cos(angle) * reach) for angle in angles)
        self._solid: dict[int, bool] = {}
        self._fraction = 1.0

    def measure(self, x: float, y: float) -> list[Any]:
        """The share of its length that each ray from this point travels."""
        if self._extension:
            fractions: list[Any] = self._extension.cast(self._address, self._solid, x, y, self.rays)
        else:
            fractions = [None] * len(self.rays)
        while None in fractions:
            ray = fractions.index(None)
            (dx, dy), self._fraction = self.rays[ray], 1.0
            self._world.RayCast(self, (x, y), (x + dx, y + dy))
            fractions[ray] = self._fraction
        return fractions

    def ReportFixture(self, fixture: Any, point: Any, normal: Any, fraction: float) -> float:
        if (address := int(fixture.this)) not in self._solid:
            self._solid[address] = bool(fixture.filterData.categoryBits & 1)
        if not self._solid[address]:
            return -1
        self._fraction = fraction
        return fraction
