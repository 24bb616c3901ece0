"""What a task is, so that a snapshot can tell when it is being loaded into another."""

import math
import os
import sys
from typing import Any

from gymnasium import spaces

from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.state.formats import arguments_of, tag_of

# These do not change how a task plays. `name` is compared in its resolved form, and a pool gives the seeds.
_INCIDENTAL = (
    "name",
    "env_or_id",
    "log_dir",
    "seed",
    "render_mode",
    "disable_env_checker",
    "address",
    "max_steps",  # the time limit says it, however it was spelt
    "max_episode_steps",
)
_TRANSFORMING = ("gymnasium.wrappers.transform_", "gymnasium.wrappers.stateful_")
_SIMULATORS = ("ale_py", "Box2D", "gym", "gymnasium", "mujoco", "numpy")


def playing_layers(task: BaseTask) -> list[Any]:
    """The layers of the task's env, less those that only watch, which a run may have or not."""
    return [
        layer
        for layer in envs.layers(task.env)
        if not type(layer).__module__.startswith("deeprl_tasks.monitor")
        and type(layer).__name__ != "PassiveEnvChecker"
    ]


def identity_of(task: BaseTask) -> dict[str, Any]:
    """The task's name, layers and options. Only tasks that agree in these can share a snapshot."""
    layers = playing_layers(task)
    made_with = getattr(getattr(layers[-1], "spec", None), "kwargs", None) if layers else None
    options = {**(made_with or {}), **arguments_of(task)}
    for layer in layers:
        if type(layer).__module__.startswith(_TRANSFORMING):
            arguments = vars(layer).get("_saved_kwargs", {})
            options.update({f"{type(layer).__name__} {key}": value for key, value in arguments.items()})
    actions = gymnasium_space(task.action_space)
    if isinstance(actions, spaces.Box) and actions != task._env_space("action_space"):
        # The task rescales them, as Pendulum does.
        options["largest action"] = float(actions.high.astype(float).max(initial=-math.inf))
    return {
        "name": str(task.name),
        "layers": [tag_of(type(layer)) for layer in layers],
        "actions": _form(actions),
        "time limit": envs.time_limit(task.env),
        **{key: value for key, value in options.items() if key not in _INCIDENTAL and _comparable(value)},
    }


def versions_of(task: BaseTask) -> dict[str, str]:
    """The versions of the libraries that the task may run on."""
    packages = {type(layer).__module__.partition(".")[0] for layer in envs.layers(task.env)}
    modules = {name: sys.modules.get(name) for name in sorted({*packages, *_SIMULATORS})}
    return {
        name: str(vars(module)["__version__"])
        for name, module in modules.items()
        if module and "__version__" in vars(module)
    }


def version_changes(saved: dict[str, str], task: BaseTask) -> str:
    """A remark on the versions that differ from ``saved``, to end a message with; or nothing."""
    current = versions_of(task)
    changes = [
        f"{name} from {was} to {current[name]}"
        for name, was in saved.items()
        if current.get(name, was) != was
    ]
    return f". Since the snapshot, these have changed: {', '.join(changes)}" if changes else ""


def _comparable(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float) or (type(value) is str and os.sep not in value)


def _form(space: Any) -> str:
    return f"{type(space).__name__}({getattr(space, 'n', getattr(space, 'shape', None))})"
