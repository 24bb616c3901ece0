"""The state of Gymnasium's MuJoCo envs.

MuJoCo's integration state decides all later physics, but it is not enough. After a step, the positions of
the bodies in ``data`` still date from before the last integration, and Ant, Humanoid and Reacher read them
at the start of the next step. They cannot be computed again, so they are saved too.
"""

import sys
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from deeprl_tasks.tasks.state.options import checksum

# The results of the last step that envs and the renderer read. Snapshots store them in this order.
_DERIVED = (
    *("xpos", "xquat", "xmat", "xipos", "subtree_com"),
    *("cinert", "cvel", "cfrc_ext", "qfrc_actuator", "qfrc_constraint", "qacc", "sensordata"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "cam_xpos", "cam_xmat", "light_xpos", "light_xdir"),
)
_OPTIONS = (
    *("timestep", "density", "viscosity", "impratio", "tolerance"),
    *("integrator", "solver", "cone", "iterations", "disableflags", "enableflags"),
)
_CONSTANTS = (
    *("qpos0", "body_pos", "body_quat", "body_ipos", "body_mass", "body_inertia"),
    *("jnt_pos", "jnt_axis", "jnt_range", "jnt_stiffness", "dof_armature", "dof_damping", "dof_frictionloss"),
    *("geom_pos", "geom_quat", "geom_size", "geom_friction", "geom_margin", "geom_solref", "geom_solimp"),
    *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "actuator_ctrlrange", "actuator_forcerange"),
)

# What code may write to: in the model, the arrays whose names start so; in the data, these.
_PHYSICAL = (
    *("qpos", "body_", "jnt_", "dof_", "geom_", "site_", "cam_", "light_", "pair_", "eq_", "tendon_"),
    *("wrap_", "actuator_", "hfield_", "mat_rgba"),
)
_INPUTS = ("qpos", "qvel", "act", "ctrl", "qacc_warmstart", "mocap_pos", "mocap_quat", "xfrc_applied")
_SWITCHES = ("geom_contype", "geom_conaffinity", "geom_condim", "jnt_limited", "eq_active0")


def members(value: Any) -> dict[str, Any]:
    """The numbers in a model or in its data that code may change, by dotted names."""
    if (kind := type(value).__name__) == "MjData":
        return {name: getattr(value, name) for name in (*_INPUTS, *_DERIVED)}
    if kind != "MjModel":
        return {}
    names, getter = _model_members()
    return {name: each for name, each in zip(names, getter(value), strict=True) if getattr(each, "size", 1)}


@cache
def _model_members() -> tuple[list[str], Any]:
    model = sys.modules["mujoco"].MjModel.from_xml_string("<mujoco/>")
    names = [name for name in dir(model) if name.startswith(_PHYSICAL)]
    names = [
        name for name in names if name in _SWITCHES or np.asarray(getattr(model, name)).dtype.kind == "f"
    ]
    names += [*(f"opt.{name}" for name in ("gravity", "wind", *_OPTIONS)), "stat.meaninertia"]
    return names, attrgetter(*names)


def lets_bodies_sleep(env: Any) -> bool:
    """Whether the model has this option on. Which bodies are asleep is not in MuJoCo's saved state."""
    flag = getattr(sys.modules["mujoco"].mjtEnableBit, "mjENBL_SLEEP", 0)  # older versions lack it
    return bool(env.model.opt.enableflags & int(flag))


def get_state(env: Any) -> dict[str, Any]:
    library, model, data = sys.modules["mujoco"], env.model, env.data
    everything = library.mjtState.mjSTATE_INTEGRATION
    integration = np.empty(library.mj_stateSize(model, everything))
    library.mj_getState(model, data, integration, everything)
    derived = np.concatenate([getattr(data, name) for name in _DERIVED], axis=None)
    return {"integration": integration, "derived": derived}


def set_state(env: Any, state: dict[str, Any]) -> None:
    library, model, data = sys.modules["mujoco"], env.model, env.data
    everything = library.mjtState.mjSTATE_INTEGRATION
    integration = np.empty(library.mj_stateSize(model, everything))
    fill([integration], state["integration"])
    library.mj_setState(model, data, integration, everything)
    # This replaces the contacts and all else that is left of the previous state. It may change the
    # solver's warm start, so the state is then set again.
    library.mj_forward(model, data)
    library.mj_setState(model, data, integration, everything)
    fill([getattr(data, name) for name in _DERIVED], state["derived"])


def fill(targets: list[Any], values: Any) -> None:
    """Undo ``np.concatenate(targets, axis=None)``."""
    if len(values) != (expected := sum([target.size for target in targets])):
        raise ValueError(
            f"Expected MuJoCo arrays of the size {expected}, but found {len(values)}. "
            "Use the model and the version of mujoco that it was saved with."
        )
    start = 0
    for target in targets:
        target.ravel()[:] = values[start : (start := start + target.size)]


def constants(env: Any, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """The physical constants of the env's model, by the paths that ``set_attr`` takes."""
    model, options = env.model, env.model.opt
    return {
        "model.opt.gravity": options.gravity.tolist(),
        "model.opt.wind": options.wind.tolist(),
        **{f"model.opt.{name}": getattr(options, name) for name in _OPTIONS},
        **{f"model.{name}": checksum(getattr(model, name)) for name in _CONSTANTS if name not in leave_out},
    }
