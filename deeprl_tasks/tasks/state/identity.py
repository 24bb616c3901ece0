"""Describes a task, so that a snapshot can refuse to load into a different one."""

import math
import os
import sys
from typing import Any

from gymnasium import spaces

from deeprl_tasks.monitor.wrapper import Monitor, OldGymMonitor
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.multi import MultiTask
from deeprl_tasks.tasks.state import wrappers
from deeprl_tasks.tasks.state.formats import arguments_of, tag_of
from deeprl_tasks.tasks.state.options import flat, is_scalar, recorded

# Options that are not compared. They do not change how a task plays, or the identity has them in another
# form: the resolved name, and the time limit. A pool gives the seeds.
_INCIDENTAL = (
    "name",
    "env_or_id",
    "log_dir",
    "seed",
    "render_mode",
    "disable_env_checker",
    "address",
    "max_steps",
    "max_episode_steps",
)
_SIMULATORS = ("ale_py", "Box2D", "gym", "gymnasium", "mujoco", "numpy")


def playing_layers(task: BaseTask) -> list[Any]:
    """The layers of the task's env without monitors and env checkers, in which two runs may differ."""
    return [
        layer
        for layer in envs.layers(task.env)
        # By name, because old Gym has a checker of its own.
        if not isinstance(layer, Monitor | OldGymMonitor) and type(layer).__name__ != "PassiveEnvChecker"
    ]


def identity_of(task: BaseTask) -> dict[str, Any]:
    """The task's name, layers and options. Compare two with ``options.difference``."""
    layers = playing_layers(task)
    made_with = getattr(getattr(layers[-1], "spec", None), "kwargs", None) if layers else None
    options = {**(made_with or {}), **arguments_of(task)}
    for layer in layers:
        options.update(wrappers.options(layer))
    actions = gymnasium_space(task.action_space)
    if isinstance(actions, spaces.Box) and actions != task._env_space("action_space"):
        # The task rescales them, as Pendulum does.
        options["largest action"] = float(actions.high.astype(float).max(initial=-math.inf))
    if isinstance(task, MultiAgentTask):
        options.update(_options_of_agents(task))
    options = {name: value for name, value in options.items() if name not in _INCIDENTAL}
    scalars = {
        "name": str(task.name),
        "layers": [tag_of(type(layer)) for layer in layers],
        "actions": _form(actions),
        "time limit": envs.time_limit(task.env),
        **{name: value for name, value in options.items() if is_scalar(value)},
    }
    return recorded(scalars, {name: value for name, value in options.items() if not is_scalar(value)})


def _options_of_agents(task: MultiAgentTask) -> dict[str, Any]:
    options = {"list of agents": repr(task.possible_agents).replace(os.sep, "-")}
    for layer in envs.layers(task.env):  # PettingZoo's envs keep their arguments here
        options.update(vars(layer).get("_ezpickle_kwargs", {}))
    for label, each in task.tasks.items() if isinstance(task, MultiTask) else ():
        options.update({f"{label}'s {name}": repr(value) for name, value in flat(identity_of(each)).items()})
    return options


def versions_of(task: BaseTask) -> dict[str, str]:
    """The versions of the libraries that the task may run on."""
    # A module's name only says whose version to report here. It chooses no behaviour.
    packages = {type(layer).__module__.partition(".")[0] for layer in envs.layers(task.env)}
    modules = {name: sys.modules.get(name) for name in sorted({*packages, *_SIMULATORS})}
    return {
        name: str(vars(module)["__version__"])
        for name, module in modules.items()
        if module and "__version__" in vars(module)
    }


def version_changes(saved: dict[str, str], task: BaseTask) -> str:
    """A remark on the versions that differ from ``saved``, for the end of a message. Empty if none do."""
    current = versions_of(task)
    changes = [
        f"{name} from {was} to {current[name]}"
        for name, was in saved.items()
        if current.get(name, was) != was
    ]
    return f". Since the snapshot, these have changed: {', '.join(changes)}" if changes else ""


def _form(space: Any) -> str:
    return f"{type(space).__name__}({getattr(space, 'n', getattr(space, 'shape', None))})"
