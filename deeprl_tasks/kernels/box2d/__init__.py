"""LunarLander and BipedalWalker. Box2D does the physics, and the kernels replace the Python around it."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import Box2D
from gymnasium.envs.box2d import bipedal_walker, lunar_lander

from deeprl_tasks.kernels.box2d.lander_world import LanderReset
from deeprl_tasks.kernels.kernel import Kernel, Unsupported, bound, require_known_arguments
from deeprl_tasks.kernels.methods import original_method

_compiled: Any = import_module(f"{__name__}._compiled")

_LANDER_ARGUMENTS = ("continuous", "gravity", "enable_wind", "wind_power", "turbulence_power")
# A b2Fixture and a b2Contact are at least this many pointers long.
_FIXTURE_WORDS, _CONTACT_WORDS = 9, 16
_METHODS = (
    "_ZN7b2World18SetContactListenerEP17b2ContactListener",
    "_ZNK7b2World7RayCastEP17b2RayCastCallbackRK6b2Vec2S4_",
)


def _build_step(step: Any, module: Any, arguments: tuple[str, ...], env: Any) -> Callable[..., Any]:
    require_known_arguments(env, *arguments)
    _link_callbacks()
    return partial(step, module, _own_members(module.ContactDetector(env)), env)


def _own_members(listener: Any) -> dict[str, Any] | None:
    """What the listener's class holds. None if that has been changed, so the binding must call it."""
    try:
        own = {name: original_method(listener, name) for name in ("__init__", "BeginContact", "EndContact")}
    except Unsupported:
        return None
    members = dict(vars(type(listener)))
    return members if own == {name: each for name, each in members.items() if callable(each)} else None


@cache
def _link_callbacks() -> bool:
    """Find the fields that the compiled callbacks read, in a small world. False if Box2D hides them."""
    world = Box2D.b2World()
    for _ in range(2):
        world.CreateDynamicBody().CreateCircleFixture(radius=1)
    world.Step(0, 1, 1)
    contact = world.contacts[0]
    fixture = contact.fixtureA
    try:
        library = ctypes.CDLL(Box2D._Box2D.__file__)
        methods = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _METHODS]
        offsets = [_offset(part, contact, _CONTACT_WORDS) for part in (fixture, contact.fixtureB)]
        offsets += (
            _offset(fixture.body, fixture, _FIXTURE_WORDS),
            int(fixture.filterData.this) - int(fixture.this),
        )
    except (AttributeError, OSError, ValueError):
        return False
    if is_inside := 0 < offsets[-1] < 8 * _FIXTURE_WORDS:  # the binding might hand out a copy of the filter
        _compiled.link_library((*methods, *offsets))
    return is_inside


def _offset(part: Any, owner: Any, words: int) -> int:
    """Where ``owner`` keeps its pointer to ``part``."""
    pointers = list((ctypes.c_void_p * words).from_address(int(owner.this)))
    return pointers.index(int(part.this)) * ctypes.sizeof(ctypes.c_void_p)


def _reset_walker(env: Any, seed: int | None, options: Any) -> Any:
    """The env's own reset, except that the 200 bodies of its terrain are made from one definition."""
    world, static = env.world, Box2D.b2BodyDef()
    if type(world) is not Box2D.b2World or "CreateStaticBody" in vars(world):
        return NotImplemented

    def create(fixtures: Any = None, **others: Any) -> Any:
        if others or type(fixtures) is not Box2D.b2FixtureDef:
            return type(world).CreateStaticBody(world, fixtures=fixtures, **others)
        body = world.CreateBody(static)
        body.CreateFixture(fixtures)
        return body

    world.CreateStaticBody = create
    try:
        return type(env).reset(env, seed=seed, options=options)
    finally:
        del world.CreateStaticBody


def _heavy_lander(continuous: bool) -> Any:
    """It crashes within a short trial."""
    env = lunar_lander.LunarLander(continuous=continuous, enable_wind=continuous)
    env.gravity = -250
    return env


def _leaning_walker() -> Any:
    """It falls within a short trial."""
    env = bipedal_walker.BipedalWalker(hardcore=True)
    env.world.gravity = (40, -60)
    return env


LANDER = Kernel(
    step=partial(_build_step, _compiled.step_lander, lunar_lander, _LANDER_ARGUMENTS),
    reset=LanderReset,
    replaces=("np_random",),
    examples=lambda env: [partial(_heavy_lander, False), partial(_heavy_lander, True)],
)
WALKER = Kernel(
    step=partial(_build_step, _compiled.step_walker, bipedal_walker, ("hardcore",)),
    reset=bound(_reset_walker),
    examples=lambda env: [_leaning_walker],
)
