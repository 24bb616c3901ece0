"""Checks that a kernel can stand in for a task: a known env under known wrappers, with no method replaced."""

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from gymnasium.wrappers import OrderEnforcing, TimeLimit

from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.tasks.families.classic.physics import (
    acrobot,
    cartpole,
    continuous_car,
    mountain_car,
    pendulum,
)
from deeprl_tasks.tasks.families.classic.physics.model import Physics
from deeprl_tasks.tasks.gym.envs import class_at

PHYSICS_OF_CLASS = {
    f"gymnasium.envs.classic_control.{module.PHYSICS.env_class}": module.PHYSICS
    for module in (acrobot, cartpole, continuous_car, mountain_car, pendulum)
}

# What a step or a reset calls. A kernel would skip anything that is put in their place.
_ENV_METHODS = frozenset({"step", "reset", "_get_obs", "_get_ob", "_terminal", "_dsdt"})
_TASK_METHODS = frozenset({"step", "reset", "_advance", "_restart"})
# A later Gymnasium may add an argument that changes the equations.
_KNOWN_ARGUMENTS = frozenset({"render_mode", "sutton_barto_reward", "g", "goal_velocity"})


class Stack(NamedTuple):
    """The layers of a task's env that a kernel reads and writes. A wrapper that is absent is None."""

    physics: Physics
    core: Any
    time_limit: Any
    monitor: Any


def stack_of(task: Any) -> Stack | None:
    """The layers of ``task.env``, or None if a kernel would miss something that they do."""
    # Read from the class itself: a subclass may change anything, so it does not inherit the kernel.
    if not vars(type(task)).get("_has_kernel") or not _is_untouched(task, _TASK_METHODS):
        return None
    env = task.env
    wrappers: dict[type, Any] = {}
    for kind in (Monitor, TimeLimit, OrderEnforcing):
        if type(env) is kind:
            wrappers[kind], env = env, env.env
    physics = next((each for path, each in PHYSICS_OF_CLASS.items() if type(env) is class_at(path)), None)
    if (
        physics is None
        or env.render_mode == "human"
        or not _KNOWN_ARGUMENTS.issuperset(getattr(env.spec, "kwargs", ()))
        or not all(_is_untouched(layer, _ENV_METHODS) for layer in (*wrappers.values(), env))
    ):
        return None
    return Stack(physics, env, wrappers.get(TimeLimit), wrappers.get(Monitor))


def _is_untouched(layer: Any, methods: Iterable[str]) -> bool:
    """Whether nobody has replaced one of ``methods``, on the instance or by patching its class."""
    kind: type = type(layer)
    for name in methods:
        method = getattr(kind, name, None)
        # Judged by its code's file, which functools.wraps does not copy onto a patch.
        source = getattr(getattr(method, "__code__", None), "co_filename", None)
        if name in vars(layer) or (method is not None and source not in _source_files(kind)):
            return False
    return True


@cache
def _source_files(kind: type) -> frozenset[str]:
    return frozenset(inspect.getfile(base) for base in kind.__mro__ if base is not object)
