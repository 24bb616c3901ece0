"""The rules of the robots that move in three dimensions: Ant, Humanoid and HumanoidStandup."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.mujoco.simulation import Simulation, sum_of_squares
from deeprl_tasks.tasks.gym.stack import Step

# What a humanoid's state has after its positions and velocities, and the rows of each that v5 leaves out.
_HUMANOID_FIELDS = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}


def ant(sim: Simulation) -> Step:
    env, data, is_v4 = sim.env, sim.data, sim.version == 4
    qpos, qvel, all_forces, parts = data.qpos, data.qvel, data.cfrc_ext, (sim.positions(2), data.qvel)
    torso = data.body("torso" if is_v4 else env._main_body).xpos[:2]
    place = torso if is_v4 else qpos[:2]
    shows_forces = env._use_contact_forces if is_v4 else env._include_cfrc_ext_in_observation
    sim.note, sim.reads_forces = torso.tolist, True

    def finish(effort: Any) -> Any:
        motion, (lowest, highest) = sim.motion_info(torso, place), env._healthy_z_range
        finite = math.isfinite(sum(qpos.tolist()) + sum(qvel.tolist()))
        healthy = lowest <= qpos[2] <= highest if finite else env.is_healthy
        survival, cost = sim.survival_reward(healthy), env._ctrl_cost_weight * effort
        forces = all_forces.clip(*env._contact_force_range)
        contact = env._contact_cost_weight * sum_of_squares(forces)
        if is_v4:
            forward = motion["x_velocity"]
            info = {"reward_forward": forward, "reward_ctrl": -(contact if shows_forces else cost)}
            info |= {"reward_survive": survival, **motion, "forward_reward": forward}
        else:
            forward, forces = motion["x_velocity"] * env._forward_reward_weight, forces[1:]
            info = {**motion, "reward_forward": forward, "reward_ctrl": -cost}
            info |= {"reward_contact": -contact, "reward_survive": survival}
        reward = forward + survival - (cost if is_v4 and not shows_forces else cost + contact)
        state = np.concatenate((*parts, forces.ravel()) if shows_forces else parts)
        return state, reward, not healthy and env._terminate_when_unhealthy, info

    return finish


def humanoid(sim: Simulation) -> Step:
    env, qpos, xy, forces = sim.env, sim.data.qpos, sim.data.qpos[:2], sim.data.cfrc_ext
    parts, lengths, speeds = (
        _humanoid_state(sim, sim.positions(2)),
        sim.data.ten_length,
        sim.data.ten_velocity,
    )
    # Gymnasium's own function, since its versions add up the masses in different orders.
    mass_center = partial(vars(inspect.getmodule(type(env)))["mass_center"], sim.model, sim.data)
    centre, time, sim.reads_forces = None, 0.0, True
    # A step starts where the last one ended, unless a reset has put the time back to zero.
    sim.note = lambda: centre if time and time == sim.data.time else mass_center()

    def finish(effort: Any) -> Any:
        nonlocal centre, time
        centre, time, (lowest, highest) = mass_center(), sim.data.time, env._healthy_z_range
        motion, healthy = (
            sim.motion_info(centre, centre if sim.version == 4 else xy),
            lowest < qpos[2] < highest,
        )
        survival, forward = sim.survival_reward(healthy), env._forward_reward_weight * motion["x_velocity"]
        costs = cost = env._ctrl_cost_weight * sum_of_squares(sim.controls)
        if sim.version == 4:
            info = {"reward_linvel": forward, "reward_quadctrl": -cost, "reward_alive": survival}
            info |= {**motion, "forward_reward": forward}
        else:
            contact = _clipped(env._contact_cost_weight * sum_of_squares(forces), *env._contact_cost_range)
            costs = cost + contact
            info = {"x_position": xy[0], "y_position": xy[1]}
            info |= {"tendon_length": lengths.copy(), "tendon_velocity": speeds.copy(), **motion}
            info |= {"reward_survive": survival, "reward_forward": forward}
            info |= {"reward_ctrl": -cost, "reward_contact": -contact}
        terminated = not healthy and env._terminate_when_unhealthy
        return np.concatenate(parts), forward + survival - costs, terminated, info

    return finish


def humanoid_standup(sim: Simulation) -> Step:
    env, data, timestep = sim.env, sim.data, sim.model.opt.timestep
    qpos, forces, lengths, speeds = data.qpos, data.cfrc_ext, data.ten_length, data.ten_velocity
    parts = _humanoid_state(sim, qpos[2:] if sim.version == 4 else sim.positions(2))
    sim.reads_forces = True

    def finish(effort: Any) -> Any:
        rise, controls, impacts = qpos[2] / timestep, sum_of_squares(sim.controls), sum_of_squares(forces)
        if sim.version == 4:
            info, cost, impact = {}, 0.1 * controls, min(0.5e-6 * impacts, 10)
        else:
            cost = env._ctrl_cost_weight * controls
            impact = _clipped(env._impact_cost_weight * impacts, *env._impact_cost_range)
            info = {"x_position": qpos[0], "y_position": qpos[1]}
            info |= {"z_distance_from_origin": qpos[2] - env.init_qpos[2]}
            info |= {"tendon_length": lengths.copy(), "tendon_velocity": speeds.copy()}
        info |= {"reward_linup": rise, "reward_quadctrl": -cost, "reward_impact": -impact}
        return np.concatenate(parts), rise - cost - impact + 1, False, info

    return finish


def _humanoid_state(sim: Simulation, positions: Any) -> list[Any]:
    """Views of the parts of a humanoid's state."""
    return [positions, sim.data.qvel] + [
        getattr(sim.data, field)[0 if sim.version == 4 else hidden :].ravel()
        for field, hidden in _HUMANOID_FIELDS.items()
        if sim.version == 4 or getattr(sim.env, f"_include_{field}_in_observation") is True
    ]


def _clipped(cost: Any, low: Any, high: Any) -> Any:
    """``np.clip``, which is slow for one number and seldom has anything to do."""
    return cost if type(low) is type(high) is float and low < cost < high else np.clip(cost, low, high)
