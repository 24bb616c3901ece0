"""Checks that a kernel can stand in for a task: a known env under known wrappers, with no method replaced."""

from typing import Any, NamedTuple

from deeprl_tasks.tasks.families.classic.physics import (
    acrobot,
    cartpole,
    continuous_car,
    mountain_car,
    pendulum,
)
from deeprl_tasks.tasks.families.classic.physics.model import Physics
from deeprl_tasks.tasks.gym.envs import class_at
from deeprl_tasks.tasks.gym.stack import plain_stack

PHYSICS_OF_CLASS = {
    f"gymnasium.envs.classic_control.{module.PHYSICS.env_class}": module.PHYSICS
    for module in (acrobot, cartpole, continuous_car, mountain_car, pendulum)
}

# What a step or a reset calls. A kernel would skip anything that is put in their place.
_ENV_METHODS = frozenset({"step", "reset", "_get_obs", "_get_ob", "_terminal", "_dsdt"})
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
    stack = plain_stack(task, _ENV_METHODS) if vars(type(task)).get("_has_kernel") else None
    if stack is None:
        return None
    core = stack.core
    physics = next((each for path, each in PHYSICS_OF_CLASS.items() if type(core) is class_at(path)), None)
    if physics is None or not _KNOWN_ARGUMENTS.issuperset(getattr(core.spec, "kwargs", ())):
        return None
    return Stack(physics, *stack)
