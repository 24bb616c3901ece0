"""The rules of the robots that move in a plane: HalfCheetah, Swimmer, Walker2d and Hopper."""

from typing import Any

from deeprl_tasks.kernels.mujoco._compiled import clipped, joined, sum_of_squares, surely_within
from deeprl_tasks.kernels.mujoco.simulation import Result, Simulation, motion_info


class _HalfCheetah(Simulation):
    replaces = ("dt", "control_cost")

    def make_views(self, data: Any) -> None:
        self.pose = data.qpos[1:]

    def play(self, action: Any) -> Result:
        env, qpos = self.env, self.qpos
        before, dt, x = qpos[0], self.advance(), qpos[0]
        velocity = (x - before) / dt
        forward, cost = env._forward_reward_weight * velocity, env._ctrl_cost_weight * sum_of_squares(action)
        forward_key = "reward_run" if self.is_v4 else "reward_forward"
        info = {"x_position": x, "x_velocity": velocity, forward_key: forward, "reward_ctrl": -cost}
        state = joined(self.pose if env._exclude_current_positions_from_observation else qpos, self.qvel)
        return state, forward - cost, False, False, info


class _Swimmer(Simulation):
    replaces = ("dt", "control_cost")

    def make_views(self, data: Any) -> None:
        self.xy, self.pose = data.qpos[:2], data.qpos[2:]

    def play(self, action: Any) -> Result:
        env, xy = self.env, self.xy
        before, dt = xy.tolist(), self.advance()
        motion = motion_info(xy, before, xy, dt)
        forward = env._forward_reward_weight * motion["x_velocity"]
        cost = env._ctrl_cost_weight * sum_of_squares(action)
        if self.is_v4:
            info = {"reward_fwd": forward, "reward_ctrl": -cost, **motion, "forward_reward": forward}
        else:
            info = {**motion, "reward_forward": forward, "reward_ctrl": -cost}
        state = joined(self.pose if env._exclude_current_positions_from_observation else self.qpos, self.qvel)
        return state, forward - cost, False, False, info


class _Walker(Simulation):
    replaces = ("dt", "control_cost", "healthy_reward", "is_healthy", "terminated", "state_vector")
    falls = True

    def make_views(self, data: Any) -> None:
        self.pose, self.joints = data.qpos[1:], data.qpos[2:]

    def play(self, action: Any) -> Result:
        env, qpos = self.env, self.qpos
        before, dt, x = qpos[0], self.advance(), qpos[0]
        velocity = (x - before) / dt
        forward, cost = env._forward_reward_weight * velocity, env._ctrl_cost_weight * sum_of_squares(action)
        survival, terminated = self.survival(self.is_healthy())
        if self.is_v4:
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
        return self.observe(), forward + survival - cost, terminated, False, info

    def observe(self) -> Any:
        positions = self.pose if self.env._exclude_current_positions_from_observation else self.qpos
        return joined(positions, clipped(self.qvel, -10.0, 10.0))

    def is_healthy(self) -> Any:
        (lowest, highest), (back, front) = self.env._healthy_z_range, self.env._healthy_angle_range
        return lowest < self.qpos[1] < highest and back < self.qpos[2] < front


class _Hopper(_Walker):
    def is_healthy(self) -> Any:
        low, high = self.env._healthy_state_range
        if surely_within(self.joints, low, high) and surely_within(self.qvel, low, high):
            return bool(_Walker.is_healthy(self))
        return self.env.is_healthy


HALF_CHEETAH = _HalfCheetah.kernel()
SWIMMER = _Swimmer.kernel()
WALKER2D = _Walker.kernel()
HOPPER = _Hopper.kernel()
