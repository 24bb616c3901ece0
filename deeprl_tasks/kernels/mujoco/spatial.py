"""The rules of the robots that move in three dimensions: Ant, Humanoid and HumanoidStandup."""

import sys
from math import inf
from typing import Any

import numpy as np

from deeprl_tasks.kernels.mujoco._compiled import clipped, joined, sum_of_squares, surely_within
from deeprl_tasks.kernels.mujoco.simulation import Result, Simulation, motion_info

_COSTS_AND_HEALTH = ("dt", "control_cost", "contact_cost", "healthy_reward", "is_healthy", "terminated")
# What a humanoid's state has after its positions and velocities, and the rows of each that v5 leaves out.
_HUMANOID_FIELDS = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}


class _Ant(Simulation):
    replaces = (*_COSTS_AND_HEALTH, "contact_forces", "get_body_com", "state_vector")

    def make_views(self, data: Any) -> None:
        self.xy, self.pose, self.forces = data.qpos[:2], data.qpos[2:], data.cfrc_ext

    def play(self, action: Any) -> Result:
        env, qpos = self.env, self.qpos
        torso = self.data.body("torso" if self.is_v4 else env._main_body).xpos[:2]
        before, dt = torso.tolist(), self.advance()
        motion = motion_info(torso if self.is_v4 else self.xy, before, torso, dt)
        lowest, highest = env._healthy_z_range
        is_finite = surely_within(qpos, -inf, inf) and surely_within(self.qvel, -inf, inf)
        survival, terminated = self.survival(lowest <= qpos[2] <= highest if is_finite else np.False_)
        costs = cost = env._ctrl_cost_weight * sum_of_squares(action)
        parts = [self.pose if env._exclude_current_positions_from_observation else qpos, self.qvel]
        if not self.is_v4 or env._use_contact_forces:
            forces = clipped(self.forces, *env._contact_force_range)
            contact = env._contact_cost_weight * sum_of_squares(forces)
            costs = cost + contact
            if self.is_v4 or env._include_cfrc_ext_in_observation:
                parts.append(forces if self.is_v4 else forces[1:])
        if self.is_v4:
            forward = motion["x_velocity"]
            info = {"reward_forward": forward, "reward_ctrl": -(contact if env._use_contact_forces else cost)}
            info |= {"reward_survive": survival, **motion, "forward_reward": forward}
        else:
            forward = motion["x_velocity"] * env._forward_reward_weight
            info = {**motion, "reward_forward": forward, "reward_ctrl": -cost}
            info |= {"reward_contact": -contact, "reward_survive": survival}
        return joined(*parts), forward + survival - costs, terminated, False, info


class _HumanoidBody(Simulation):
    def make_views(self, data: Any) -> None:
        self.xy, self.pose, self.forces = data.qpos[:2], data.qpos[2:], data.cfrc_ext
        self.lengths, self.speeds = data.ten_length, data.ten_velocity
        self.fields = [
            (f"_include_{field}_in_observation", getattr(data, field)[0 if self.is_v4 else hidden :])
            for field, hidden in _HUMANOID_FIELDS.items()
        ]

    def state(self, hides_place: Any) -> Any:
        fields = [field for switch, field in self.fields if self.is_v4 or getattr(self.env, switch) is True]
        return joined(self.pose if hides_place else self.qpos, self.qvel, *fields)

    def tendon_info(self) -> dict[str, Any]:
        return {"tendon_length": self.lengths.copy(), "tendon_velocity": self.speeds.copy()}


class _Humanoid(_HumanoidBody):
    replaces = _COSTS_AND_HEALTH
    falls = True

    def make_views(self, data: Any) -> None:
        super().make_views(data)
        self.module = vars(sys.modules[type(self.env).__module__])
        self.masses, self.places = self.env.model.body_mass, data.xipos
        self.weighed: Any = None

    def play(self, action: Any) -> Result:
        env, xy = self.env, self.xy
        before, dt, after = self.centre_of_mass(), self.advance(), self.centre_of_mass()
        motion = motion_info(after if self.is_v4 else xy, before, after, dt)
        lowest, highest = env._healthy_z_range
        survival, terminated = self.survival(lowest < self.qpos[2] < highest)
        forward = env._forward_reward_weight * motion["x_velocity"]
        costs = cost = env._ctrl_cost_weight * sum_of_squares(self.ctrl)
        if self.is_v4:
            info = {"reward_linvel": forward, "reward_quadctrl": -cost, "reward_alive": survival}
            info |= {**motion, "forward_reward": forward}
        else:
            impacts = sum_of_squares(self.forces)
            contact = _bounded(env._contact_cost_weight * impacts, *env._contact_cost_range)
            costs = cost + contact
            info = {"x_position": xy[0], "y_position": xy[1], **self.tendon_info(), **motion}
            info |= {"reward_survive": survival, "reward_forward": forward}
            info |= {"reward_ctrl": -cost, "reward_contact": -contact}
        return self.observe(), forward + survival - costs, terminated, False, info

    def observe(self) -> Any:
        return self.state(self.env._exclude_current_positions_from_observation)

    def centre_of_mass(self) -> Any:
        """By Gymnasium's function, since its versions add in different orders. It is slow, so a step reuses
        the result of the last one if no body has moved or changed its mass since.
        """
        function = self.module["mass_center"]
        # Someone else's function may depend on anything.
        is_own = getattr(function, "__globals__", None) is self.module
        inputs = (self.masses.tobytes(), self.places.tobytes()) if is_own else None
        if inputs is None or inputs != self.weighed:
            self.weighed, self.centre = inputs, function(self.model, self.data)
        return self.centre


class _HumanoidStandup(_HumanoidBody):
    def play(self, action: Any) -> Result:
        self.advance()
        env, qpos = self.env, self.qpos
        rise = qpos[2] / self.options.timestep
        controls, impacts = sum_of_squares(self.ctrl), sum_of_squares(self.forces)
        if self.is_v4:
            info, cost, impact = {}, 0.1 * controls, min(0.5e-6 * impacts, 10)
        else:
            cost = env._ctrl_cost_weight * controls
            impact = _bounded(env._impact_cost_weight * impacts, *env._impact_cost_range)
            info = {"x_position": qpos[0], "y_position": qpos[1]}
            info |= {"z_distance_from_origin": qpos[2] - env.init_qpos[2], **self.tendon_info()}
        info |= {"reward_linup": rise, "reward_quadctrl": -cost, "reward_impact": -impact}
        state = self.state(self.is_v4 or env._exclude_current_positions_from_observation)
        return state, rise - cost - impact + 1, False, False, info


def _bounded(cost: Any, low: Any, high: Any) -> Any:
    """``np.clip``, which is slow for one number and seldom has anything to do."""
    return cost if type(low) is type(high) is float and low < cost < high else np.clip(cost, low, high)


ANT = _Ant.kernel()
HUMANOID = _Humanoid.kernel()
HUMANOID_STANDUP = _HumanoidStandup.kernel()
