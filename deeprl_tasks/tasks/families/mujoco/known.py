"""The envs that the engine knows, and the check that it would do all that a task's env does."""

from collections.abc import Callable
from typing import Any

import mujoco
from gymnasium import spaces

from deeprl_tasks.tasks.families.mujoco import mounted, planar, spatial
from deeprl_tasks.tasks.families.mujoco.simulation import Simulation
from deeprl_tasks.tasks.gym.envs import class_at
from deeprl_tasks.tasks.gym.stack import Step, plain_stack

# Each function builds its env's `Simulation.finish`. That does Gymnasium's operations in its order and on the
# same types, so the results have the same bits and types whatever the options and the action's precision.
_RULES: dict[str, Callable[[Simulation], Step | None]] = {
    "ant_v{}.AntEnv": spatial.ant,
    "half_cheetah_v{}.HalfCheetahEnv": planar.half_cheetah,
    "hopper_v{}.HopperEnv": planar.hopper,
    "humanoid_v{}.HumanoidEnv": spatial.humanoid,
    "humanoidstandup_v{}.HumanoidStandupEnv": spatial.humanoid_standup,
    "inverted_double_pendulum_v{}.InvertedDoublePendulumEnv": mounted.inverted_double_pendulum,
    "inverted_pendulum_v{}.InvertedPendulumEnv": mounted.inverted_pendulum,
    "pusher_v{}.PusherEnv": mounted.pusher,
    "reacher_v{}.ReacherEnv": mounted.reacher,
    "swimmer_v{}.SwimmerEnv": planar.swimmer,
    "walker2d_v{}.Walker2dEnv": planar.walker,
}
_KNOWN = {
    f"gymnasium.envs.mujoco.{path.format(version)}": (build, version)
    for path, build in _RULES.items()
    for version in (4, 5)
}
# What a step calls, which the engine would skip; and the reset, which could replace the env's data.
_ENV_METHODS = (
    *("step", "do_simulation", "_step_mujoco_simulation", "dt", "state_vector", "get_body_com", "_get_obs"),
    *("_get_rew", "control_cost", "contact_cost", "contact_forces", "healthy_reward", "is_healthy"),
    *("terminated", "reset", "reset_model", "set_state", "_get_reset_info"),
)
# A user's function behind one of these may keep a state, which the trial's steps would change.
_CALLBACKS = ("act_bias", "act_dyn", "act_gain", "contactfilter", "control", "passive", "sensor")


def simulation_of(task: Any) -> Simulation | None:
    """None if the task's env is not one of Gymnasium's, or has a change that the engine cannot follow."""
    stack, actions = plain_stack(task, _ENV_METHODS), task.action_space
    if stack is None or any(getattr(mujoco, f"get_mjcb_{name}")() for name in _CALLBACKS):
        return None
    env = stack.core
    known = next((each for path, each in _KNOWN.items() if type(env) is class_at(path)), None)
    try:
        # The pool checks actions against this space, so the engine does not.
        if known is None or not isinstance(actions, spaces.Box) or actions.shape != env.data.ctrl.shape:
            return None
        rules, version = known
        simulation = Simulation(env, version)
        if actions.dtype.kind != "f" or (finish := rules(simulation)) is None:
            return None
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return None  # if it is an error for the env too, the env will say so
    simulation.finish = stack.around(finish)
    return simulation
