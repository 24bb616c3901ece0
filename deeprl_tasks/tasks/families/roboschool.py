"""Roboschool's robots, on their PyBullet counterparts."""

import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from deeprl_tasks.common.extras import missing_command, require
from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask, Info
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import make_env, unknown_name
from deeprl_tasks.tasks.state.formats import saved_as

_ROBOTS = (
    "InvertedPendulum",
    "InvertedPendulumSwingup",
    "InvertedDoublePendulum",
    "Reacher",
    "Hopper",
    "Walker2d",
    "HalfCheetah",
    "Ant",
    "Humanoid",
    "HumanoidFlagrun",
    "HumanoidFlagrunHarder",
)
_BULLET_IDS = {f"Roboschool{robot}-v1": f"{robot.replace('2d', '2D')}BulletEnv-v0" for robot in _ROBOTS}
_WITHOUT_COUNTERPART = re.compile(r"Roboschool(AtlasForwardWalk|Pong)(-v\d+)?")


@saved_as("Roboschool", arguments=["make_kwargs"])
class Roboschool(BaseTask):
    """A robot on PyBullet, by its Roboschool or its Bullet id. Actions are clipped to [-1, 1].

    The dynamics differ from the original Roboschool's, so its scores and policies do not carry over.
    """

    def __init__(self, name: str, log_dir: LogDir = None, **make_kwargs: Any) -> None:
        super().__init__()
        bullet_id = _bullet_id(name)
        pybullet = _import_pybullet()
        env, _ = make_env(bullet_id, **make_kwargs)
        self.name = name
        self.env = self.set_monitor(_CleanWorld(env, pybullet), log_dir)

    def _advance(self, action: Any) -> tuple[Any, ...]:
        if np.isnan(action).any():
            raise ValueError(f"Expected numbers as the action of {self.name}, but found {action}.")
        return super()._advance(np.clip(action, -1, 1))


@saved_as("_CleanWorld")
class _CleanWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes every episode the one that a new env would play with the same generator."""

    def __init__(self, env: gymnasium.Env[Any, Any], pybullet: ModuleType) -> None:
        super().__init__(env)
        self._pybullet = pybullet

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        core: Any = self.unwrapped
        if core.physicsClientId < 0:
            self._connect(core)
        else:
            self._forget_episode(core)
        # The robot keeps its own reference, which would miss a generator that was assigned to the env.
        core.robot.np_random = core.np_random
        return self.env.reset(seed=seed, options=options)

    def _connect(self, core: Any) -> None:
        # Left to itself, the env prints to stdout, and joins any PyBullet server that runs on the machine.
        world = _Client(self._pybullet, self._pybullet.GUI if core.should_render else self._pybullet.DIRECT)
        # The default broad phase is a tree whose shape depends on memory addresses and on past episodes.
        # Now and then that reorders a humanoid's contacts, even between two new envs.
        world.resetSimulation(flags=world.RESET_USE_SIMPLE_BROADPHASE)
        world.setPhysicsEngineParameter(deterministicOverlappingPairs=1)
        world.configureDebugVisualizer(world.COV_ENABLE_GUI, 0)
        core._p, core.physicsClientId, core.ownsPhysicsClient = world, world.id, True

    def _forget_episode(self, core: Any) -> None:
        """Clear the state that the env's own reset leaves. Loading the robot again costs far more."""
        world = core._p
        for body in range(world.getNumBodies()):
            for link in range(-1, world.getNumJoints(body)):
                # This filter has no effect on collisions, but setting it discards the link's cached contacts.
                world.setCollisionFilterPair(body, body, link, link, False)
        # A walker averages its position over its parts. The floor joins them only after a first reset.
        core.robot.parts.pop("floor", None)


class _Client:
    """PyBullet's functions, bound to a physics server of this object's own."""

    def __init__(self, pybullet: ModuleType, mode: int) -> None:
        self._pybullet = pybullet
        self.id = pybullet.connect(mode)
        self.disconnect = weakref.finalize(self, pybullet.disconnect, physicsClientId=self.id)
        self.disconnect.atexit = False

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._pybullet, name)
        if isinstance(value, BuiltinFunctionType):
            value = partial(value, physicsClientId=self.id)
        # Kept, since a step makes dozens of these calls.
        setattr(self, name, value)
        return value


def _bullet_id(name: str) -> str:
    if name in _BULLET_IDS.values():
        return name
    if name in _BULLET_IDS:
        return _BULLET_IDS[name]
    if _WITHOUT_COUNTERPART.fullmatch(str(name)):
        raise UnknownTask(
            f"{name} has no counterpart in PyBullet, which replaces Roboschool. "
            f"These have one: {', '.join(_BULLET_IDS)}."
        )
    raise unknown_name(str(name), _names())


def _names() -> list[str]:
    return [*_BULLET_IDS, *_BULLET_IDS.values()]


def _import_pybullet() -> ModuleType:
    with _native_stderr_dropped():  # it prints its build time
        pybullet = require("pybullet", "roboschool")
    require("pybullet_envs_gymnasium", "roboschool")
    return pybullet


@contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    if "pybullet" in sys.modules or sys.__stderr__ is None:
        yield
        return
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


FAMILY = Family(
    title="Roboschool",
    names=_names,
    claims=lambda name: (
        name in _names() or (name.startswith("Roboschool") and name not in gymnasium.registry)
    ),
    build=Roboschool,
    missing=lambda: missing_command("roboschool", "pybullet", "pybullet_envs_gymnasium"),
)
