"""The rules of the machines on a fixed base: the two inverted pendulums, Reacher and Pusher."""

from math import inf
from typing import Any

import numpy as np

from deeprl_tasks.kernels.mujoco._compiled import clipped, joined, sum_of_squares, surely_within
from deeprl_tasks.kernels.mujoco.simulation import Result, Simulation, length


class _InvertedPendulum(Simulation):
    falls = True

    def play(self, action: Any) -> Result:
        self.advance()
        state = self.observe()
        terminated = not surely_within(state, -inf, inf) or abs(state.item(1)) > 0.2
        if self.is_v4:
            return state, 1.0, terminated, False, {}
        return state, int(not terminated), terminated, False, {"reward_survive": int(not terminated)}

    def observe(self) -> Any:
        return joined(self.qpos, self.qvel)

    def noise(self) -> tuple[Any, Any]:
        scale, uniform = 0.01 if self.is_v4 else self.env._reset_noise_scale, self.env.np_random.uniform
        return uniform(-scale, scale, len(self.qpos)), uniform(-scale, scale, len(self.qvel))


class _InvertedDoublePendulum(Simulation):
    falls = True

    def make_views(self, data: Any) -> None:
        self.cart, self.angles, self.tip = data.qpos[:1], data.qpos[1:], data.site_xpos[0]
        self.forces = data.qfrc_constraint[: None if self.is_v4 else 1]

    def play(self, action: Any) -> Result:
        self.advance()
        x, height = self.tip[0], self.tip[2]
        terminated = bool(height <= 1)
        distance = 0.01 * x**2 + (height - 2) ** 2
        speed = 1e-3 * self.qvel[1] ** 2 + 5e-3 * self.qvel[2] ** 2
        if self.is_v4:
            return self.observe(), 10 - distance - speed, terminated, False, {}
        survival = self.env._healthy_reward * int(not terminated)
        info = {"reward_survive": survival, "distance_penalty": -distance, "velocity_penalty": -speed}
        return self.observe(), survival - distance - speed, terminated, False, info

    def observe(self) -> Any:
        speeds_and_forces = clipped(joined(self.qvel, self.forces), -10.0, 10.0)
        return joined(self.cart, np.sin(self.angles), np.cos(self.angles), speeds_and_forces)

    def noise(self) -> tuple[Any, Any]:
        scale, random = 0.1 if self.is_v4 else self.env._reset_noise_scale, self.env.np_random
        return random.uniform(-scale, scale, len(self.qpos)), random.standard_normal(len(self.qvel)) * scale


class _Reacher(Simulation):
    replaces = ("get_body_com",)

    def make_views(self, data: Any) -> None:
        self.angles, self.rest = data.qpos[:2], (data.qpos[2:], data.qvel[:2])
        self.tip, self.target = data.body("fingertip").xpos, data.body("target").xpos

    def play(self, action: Any) -> Result:
        if self.is_v4:  # it rewards the distance before the step
            distance, control = -length(self.tip - self.target), -sum_of_squares(action)
        self.advance()
        offset = self.tip - self.target
        if not self.is_v4:
            distance = -length(offset) * self.env._reward_dist_weight
            control, offset = -sum_of_squares(action) * self.env._reward_control_weight, offset[:2]
        state = joined(np.cos(self.angles), np.sin(self.angles), *self.rest, offset)
        return state, distance + control, False, False, {"reward_dist": distance, "reward_ctrl": control}


class _Pusher(Simulation):
    """Only v5, since Pusher-v4 needs MuJoCo 2."""

    replaces = ("get_body_com",)

    def make_views(self, data: Any) -> None:
        self.arm = data.qpos[:7], data.qvel[:7]
        self.places = [data.body(name).xpos for name in ("tips_arm", "object", "goal")]

    def play(self, action: Any) -> Result:
        self.advance()
        env, (tip, cylinder, goal) = self.env, self.places
        near = -length(cylinder - tip) * env._reward_near_weight
        distance = -length(cylinder - goal) * env._reward_dist_weight
        control = -sum_of_squares(action) * env._reward_control_weight
        info = {"reward_dist": distance, "reward_ctrl": control, "reward_near": near}
        return joined(*self.arm, tip, cylinder, goal), distance + control + near, False, False, info


INVERTED_PENDULUM = _InvertedPendulum.kernel()
INVERTED_DOUBLE_PENDULUM = _InvertedDoublePendulum.kernel()
REACHER = _Reacher.kernel()
PUSHER = _Pusher.kernel()
