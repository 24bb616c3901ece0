"""Gymnasium's Box2D envs, each episode in a clean physics world."""

import sys
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.common.layers import class_at, layers
from deeprl_tasks.kernels.methods import is_untouched
from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import Info, Options
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.ids import ids_in, package_of
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.state.formats import saved_as

_LANDER = "gymnasium.envs.box2d.lunar_lander.LunarLander"
_WALKER = "gymnasium.envs.box2d.bipedal_walker.BipedalWalker"


@saved_as("Box2D")
class Box2D(GymTask):
    """LunarLander, BipedalWalker or CarRacing. Continuous actions are clipped to [-1, 1].

    Each episode starts in a new physics world, so it does not depend on earlier ones. ``make_kwargs`` go to
    ``gymnasium.make``.
    """

    def __init__(self, name: str, log_dir: LogDir = None, **make_kwargs: Any) -> None:
        super().__init__(name, log_dir, **make_kwargs)
        self._continuous = isinstance(self.action_space, spaces.Box)

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        _renew_world(envs.innermost(self.env))
        return super()._restart(seed, options)

    def _advance(self, action: Any) -> tuple[Any, ...]:
        return GymTask._advance(self, np.clip(action, -1, 1) if self._continuous else action)

    def _converts_actions(self) -> bool:
        # The lander and the walker clip for themselves, so only another wrapper could tell the difference.
        *wrappers, core = layers(self.env)
        is_bare = {Monitor, TimeLimit, OrderEnforcing}.issuperset(map(type, wrappers))
        clips = type(core) in (class_at(_LANDER), class_at(_WALKER))
        return self._continuous and not (clips and is_bare and all(map(is_untouched, (*wrappers, core))))


@saved_as("Box2DContinuous")
class Box2DContinuous(Box2D):
    """The same as ``Box2D``, except that it refuses an env with discrete actions."""

    def __init__(self, name: str, log_dir: LogDir = None, **make_kwargs: Any) -> None:
        super().__init__(name, log_dir, **make_kwargs)
        if not self._continuous:
            self.close()
            raise ValueError(
                f"Expected an env with continuous actions, but {name} has {self.action_space}. "
                "Use Box2D for it, or a continuous env such as LunarLanderContinuous-v3."
            )


def _renew_world(env: Any) -> None:
    """Replace the physics world, whose broad-phase tree keeps history that changes later contacts."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if kinds.isdisjoint({"BipedalWalker", "CarRacing"}):  # LunarLander does this itself
        return
    if type(env) is class_at(_WALKER):  # its bodies can go with their world, all at once
        vars(env).update(terrain=[], hull=None, legs=[], joints=[])
    env._destroy()
    env.world.contactListener = None
    env.world = sys.modules["Box2D"].b2World(gravity=tuple(env.world.gravity))


def _build(name: str, log_dir: LogDir, **options: Any) -> Box2D:
    continuous = options.get("continuous", not name.startswith("LunarLander") or "Continuous" in name)
    return (Box2DContinuous if continuous else Box2D)(name, log_dir, **options)


FAMILY = Family(
    title="Box2D",
    names=lambda: ids_in("box2d"),
    claims=lambda name: package_of(name) == "box2d",
    build=_build,
    missing=lambda: missing_command("box2d", "Box2D", "pygame"),
)
