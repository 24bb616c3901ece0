"""The rules of the robots that move in a plane: HalfCheetah, Hopper, Walker2d and Swimmer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deeprl_tasks.tasks.families.mujoco.simulation import Simulation
from deeprl_tasks.tasks.gym.stack import Step

_TOP_SPEED = 10.0


def half_cheetah(sim: Simulation) -> Step:
    env, qpos, parts = sim.env, sim.data.qpos, (sim.positions(1), sim.data.qvel)
    forward_key = "reward_run" if sim.version == 4 else "reward_forward"
    sim.note = partial(qpos.item, 0)

    def finish(effort: Any) -> Any:
        x = qpos[0]
        velocity = (x - sim.before) / sim.dt
        forward, cost = env._forward_reward_weight * velocity, env._ctrl_cost_weight * effort
        info = {"x_position": x, "x_velocity": velocity, forward_key: forward, "reward_ctrl": -cost}
        return np.concatenate(parts), forward - cost, False, info

    return finish


def hopper(sim: Simulation) -> Step | None:
    qpos, joints, (low, high) = sim.data.qpos, sim.data.qpos[2:], sim.env._healthy_state_range
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        return None  # Python's floats compare differently with arrays and with narrower numbers

    def is_healthy(speeds: list[float]) -> bool:
        for value in joints.tolist() + speeds:
            if not low < value < high:
                return False
        return bool(_is_upright(sim.env, qpos))

    return _on_legs(sim, is_healthy)


def walker(sim: Simulation) -> Step:
    qpos = sim.data.qpos
    return _on_legs(sim, lambda speeds: _is_upright(sim.env, qpos))


def swimmer(sim: Simulation) -> Step:
    env, xy, parts = sim.env, sim.data.qpos[:2], (sim.positions(2), sim.data.qvel)
    sim.note = xy.tolist

    def finish(effort: Any) -> Any:
        motion = sim.motion_info(xy, xy)
        forward, cost = env._forward_reward_weight * motion["x_velocity"], env._ctrl_cost_weight * effort
        if sim.version == 4:
            info = {"reward_fwd": forward, "reward_ctrl": -cost, **motion, "forward_reward": forward}
        else:
            info = {**motion, "reward_forward": forward, "reward_ctrl": -cost}
        return np.concatenate(parts), forward - cost, False, info

    return finish


def _is_upright(env: Any, qpos: Any) -> Any:
    (lowest, highest), (back, front) = env._healthy_z_range, env._healthy_angle_range
    return lowest < qpos[1] < highest and back < qpos[2] < front


def _on_legs(sim: Simulation, is_healthy: Callable[[list[float]], Any]) -> Step:
    env, qpos, qvel, shown = sim.env, sim.data.qpos, sim.data.qvel, sim.positions(1)
    sim.note = partial(qpos.item, 0)

    def finish(effort: Any) -> Any:
        x, speeds = qpos[0], qvel.tolist()
        velocity, healthy = (x - sim.before) / sim.dt, is_healthy(speeds)
        forward, cost = env._forward_reward_weight * velocity, env._ctrl_cost_weight * effort
        survival = sim.survival_reward(healthy)
        if sim.version == 4:
            info = {"x_position": x, "x_velocity": velocity}
        else:
            info = {
                "x_position": x,
                "z_distance_from_origin": qpos[1] - env.init_qpos[1],
                "x_velocity": velocity,
                "reward_forward": forward,
                "reward_ctrl": -cost,
                "reward_survive": survival,
            }
        slow = max(map(abs, speeds)) <= _TOP_SPEED
        state = np.concatenate((shown, qvel if slow else qvel.clip(-_TOP_SPEED, _TOP_SPEED)))
        return state, forward + survival - cost, not healthy and env._terminate_when_unhealthy, info

    return finish
