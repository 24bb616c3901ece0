"""The rules of the machines on a fixed base: the two inverted pendulums, Reacher and Pusher."""

import math
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.mujoco.simulation import Simulation, length
from deeprl_tasks.tasks.gym.stack import Step


def inverted_pendulum(sim: Simulation) -> Step:
    parts = (sim.data.qpos, sim.data.qvel)

    def finish(effort: Any) -> Any:
        state = np.concatenate(parts)
        values = state.tolist()
        terminated = not all(map(math.isfinite, values)) or abs(values[1]) > 0.2
        if sim.version == 4:
            return state, 1.0, terminated, {}
        return state, int(not terminated), terminated, {"reward_survive": int(not terminated)}

    return finish


def inverted_double_pendulum(sim: Simulation) -> Step:
    cart, angles, qvel, tip = sim.data.qpos[:1], sim.data.qpos[1:], sim.data.qvel, sim.data.site_xpos[0]
    forces = sim.data.qfrc_constraint[: None if sim.version == 4 else 1]

    def finish(effort: Any) -> Any:
        speeds_and_forces = np.concatenate((qvel, forces)).clip(-10.0, 10.0)
        state = np.concatenate((cart, np.sin(angles), np.cos(angles), speeds_and_forces))
        terminated = bool(tip[2] <= 1)
        distance = 0.01 * tip[0] ** 2 + (tip[2] - 2) ** 2
        speed = 1e-3 * qvel[1] ** 2 + 5e-3 * qvel[2] ** 2
        if sim.version == 4:
            return state, 10 - distance - speed, terminated, {}
        survival = sim.env._healthy_reward * int(not terminated)
        info = {"reward_survive": survival, "distance_penalty": -distance, "velocity_penalty": -speed}
        return state, survival - distance - speed, terminated, info

    return finish


def reacher(sim: Simulation) -> Step:
    env, angles, rest = sim.env, sim.data.qpos[:2], (sim.data.qpos[2:], sim.data.qvel[:2])
    tip, target = map(env.get_body_com, ("fingertip", "target"))
    if sim.version == 4:  # it rewards the distance before the step
        sim.note = lambda: length(tip - target)

    def finish(effort: Any) -> Any:
        offset = tip - target
        if sim.version == 4:
            distance, control = -sim.before, -effort
        else:
            distance, control = (
                -length(offset) * env._reward_dist_weight,
                -effort * env._reward_control_weight,
            )
            offset = offset[:2]
        state = np.concatenate((np.cos(angles), np.sin(angles), *rest, offset))
        return state, distance + control, False, {"reward_dist": distance, "reward_ctrl": control}

    return finish


def pusher(sim: Simulation) -> Step:
    """Only v5, since Pusher-v4 needs MuJoCo 2."""
    env = sim.env
    tip, cylinder, goal = map(env.get_body_com, ("tips_arm", "object", "goal"))
    parts = (sim.data.qpos[:7], sim.data.qvel[:7], tip, cylinder, goal)

    def finish(effort: Any) -> Any:
        near = -length(cylinder - tip) * env._reward_near_weight
        distance = -length(cylinder - goal) * env._reward_dist_weight
        control = -effort * env._reward_control_weight
        info = {"reward_dist": distance, "reward_ctrl": control, "reward_near": near}
        return np.concatenate(parts), distance + control + near, False, info

    return finish
