"""The state of a task of dm_control's suite, inside shimmy's env or our own."""

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from deeprl_tasks.common.layers import class_at, derives
from deeprl_tasks.tasks.state import mujoco, options

#: The classes that have an `Environment` as their `_env`.
HOLDERS = (
    "shimmy.dm_control_compatibility.DmControlCompatibilityV0",
    "deeprl_tasks.tasks.families.dmc.SuiteEnv",
)
# What some task writes into its model: targets, gains, terrain, colours, and lqr's random springs.
_CHANGING = (
    *("body_pos", "body_quat", "geom_pos", "geom_size", "site_pos", "site_size", "light_pos"),
    *("dof_damping", "jnt_stiffness", "wrap_prm", "hfield_data", "geom_rgba", "site_rgba", "mat_rgba"),
)


def holds_suite_task(layer: Any) -> bool:
    """A wrapper of dm_control's in between, or a task of the user's, may have more state."""
    kind, env = type(layer._env), layer._env
    return (
        kind is class_at("dm_control.rl.control.Environment")
        and derives(type(env.task), "dm_control.rl.control.Task", "dm_control.suite.")
        and derives(type(env.physics), "dm_control.mujoco.Physics", "dm_control.suite.")
    )


class Env:
    """Saves such a layer."""

    def __init__(self, layer: Any) -> None:
        self.env, self.physics = layer._env, layer._env.physics
        self.model, self.data = self.physics.model.ptr, self.physics.data.ptr

    def get_state(self) -> dict[str, Any]:
        return {
            "physics": mujoco.get_state(self),
            "model": np.concatenate([getattr(self.model, name) for name in _CHANGING], axis=None),
            "steps": self.env._step_count,
            "ended": self.env._reset_next_step,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.env._step_count, self.env._reset_next_step = state["steps"], state["ended"]
        mujoco.fill([getattr(self.model, name) for name in _CHANGING], state["model"])
        # The next step goes on from what this computes. A reset computes it without the actuators.
        with nullcontext() if state["steps"] else self.physics.model.disable("actuation"):
            mujoco.set_state(self, state["physics"])
        if self.model.nhfield and isinstance(self.physics._contexts, tuple):
            self.physics._contexts = _WithOldTerrain(self.physics)

    def settings(self) -> dict[str, Any]:
        env = self.env
        constants = mujoco.constants(self, leave_out=_CHANGING)
        constants |= {
            f"task.{name}": value for name, value in vars(env.task).items() if options.is_scalar(value)
        }
        return constants | {
            "task": type(env.task).__name__,
            "substeps": env._n_sub_steps,
            "steps": env._step_limit,
        }


class _WithOldTerrain:
    """Stands in for the OpenGL contexts until they are used, since an upload takes as long as 150 steps."""

    def __init__(self, physics: Any) -> None:
        self._physics, self._contexts = physics, physics._contexts

    def __getattr__(self, name: str) -> Any:
        physics, contexts = self._physics, self._contexts
        physics._contexts = contexts
        with contexts.gl.make_current() as context:
            context.call(sys.modules["mujoco"].mjr_uploadHField, physics.model.ptr, contexts.mujoco.ptr, 0)
        return getattr(contexts, name)
