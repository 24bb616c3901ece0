"""Recognising a task's env as one that a kernel plays: a known core under known wrappers, all untouched."""

from collections.abc import Iterable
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
    physics: Physics
    core: Any
    time_limit: Any
    monitor: Any


def stack_of(task: Any) -> Stack | None:
    """The layers of ``task.env``, or None if a kernel would miss something that they do."""
    is_subclass = type(task).__module__ != f"{__package__}.tasks"
    if is_subclass or not _is_untouched(task, _TASK_METHODS):
        return None
    env = task.env
    wrappers: dict[type, Any] = {}
    for kind in (Monitor, TimeLimit, OrderEnforcing):
        if type(env) is kind:
            wrappers[kind], env = env, env.env
    physics = PHYSICS_OF_CLASS.get(f"{type(env).__module__}.{type(env).__qualname__}")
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
    kind, attributes = type(layer), vars(layer)
    for name in methods:
        method = getattr(kind, name, None)
        if name in attributes or (method is not None and not _is_original(method)):
            return False
    return True


def _is_original(method: Any) -> bool:
    # Not `__module__`, which functools.wraps copies.
    home: str = getattr(method, "__globals__", {}).get("__name__", "")
    return home.startswith(("gymnasium.", "deeprl_tasks."))
