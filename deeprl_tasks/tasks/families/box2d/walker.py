"""BipedalWalker's step: Gymnasium's operations in Gymnasium's order, with less Python around them."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.families.box2d.stepper import Stepper, Transition, view_of
from deeprl_tasks.tasks.gym.stack import is_untouched

_RAY = "BipedalWalker.reset.<locals>.LidarCallback"
_write_state = struct.Struct("24f").pack_into


class Walker(Stepper):
    """Steps a ``BipedalWalker``, hardcore or not."""

    env_class = "gymnasium.envs.box2d.bipedal_walker.BipedalWalker"
    known_arguments = frozenset({"render_mode", "hardcore"})
    state_size = 24

    @classmethod
    def follows(cls, env: Any) -> bool:
        if env.hull is None:  # it has not been reset
            return True
        listener, lidar = env.world.contactListener, getattr(env, "lidar", ())
        return (
            env.prev_shaping is not None
            and len(lidar) == 10
            and type(listener) is cls.module().ContactDetector
            and is_untouched(listener, ("BeginContact", "EndContact"))
            and {"PreSolve", "PostSolve"}.isdisjoint([*vars(listener), *vars(type(listener))])
            and all(type(ray).__qualname__ == _RAY and "ReportFixture" not in vars(ray) for ray in lidar)
        )

    @staticmethod
    def trial_arguments(env: Any) -> dict[str, Any]:
        return {"hardcore": True}

    def _begin(self) -> None:
        from deeprl_tasks.tasks.families.box2d.walker_world import Contacts, Lidar  # imports Box2D

        env = self._env
        self._contacts, self._lidar = Contacts(env), Lidar(env.world, self._constants.LIDAR_RANGE)
        self._position, self._velocity = view_of(env.hull.position), view_of(env.hull.linearVelocity)

    def reset(self) -> NDArray[np.float32]:
        from deeprl_tasks.tasks.families.box2d.walker_world import WalkerWorld

        env = self._env
        # The old bodies go with their world. Without a terrain, the env does not destroy them one by one.
        env.world.contactListener, env.terrain = None, []
        env.world = WalkerWorld(tuple(env.world.gravity))
        state: NDArray[np.float32] = env.reset()[0]
        return state

    def _save(self) -> None:
        """Write back the scroll position and the ends of the lidar's rays, which only ``render`` reads."""
        env, constants, (x, y) = self._env, self._constants, self._position
        env.scroll = x - constants.VIEWPORT_W / constants.SCALE / 5
        for lidar, (dx, dy) in zip(env.lidar, self._lidar.rays, strict=True):
            lidar.fraction, lidar.p1, lidar.p2 = 1.0, env.hull.position, (x + dx, y + dy)
            env.world.RayCast(lidar, lidar.p1, lidar.p2)

    def step(self, action: Any) -> Transition:
        if self._env.world is not self._world:
            self._enter_world()
        env, constants = self._env, self._constants
        hull, joints, torque = env.hull, env.joints, constants.MOTORS_TORQUE
        scale, fps, hip, knee = constants.SCALE, constants.FPS, constants.SPEED_HIP, constants.SPEED_KNEE
        # These stay numpy scalars, because the action's precision carries over to torques and rewards.
        efforts = []
        for joint, speed, push in zip(joints, (hip, knee, hip, knee), action, strict=True):
            plain = float(push)
            joint.motorSpeed = speed * (1.0 if push > 0 else -1.0 if push < 0 else abs(plain))
            effort = type(push)(1) if abs(plain) >= 1 else abs(push)
            joint.maxMotorTorque = float(torque * effort)
            efforts.append(effort)

        self._contacts.step_world(1.0 / fps)

        (x, y), angle = self._position, hull.angle
        state = [
            angle,
            2.0 * hull.angularVelocity / fps,
            0.3 * self._velocity[0] * (constants.VIEWPORT_W / scale) / fps,
            0.3 * self._velocity[1] * (constants.VIEWPORT_H / scale) / fps,
        ]
        for upper, lower, foot in (joints[0], joints[1], env.legs[1]), (joints[2], joints[3], env.legs[3]):
            contact = 1.0 if foot.ground_contact else 0.0
            state += (upper.angle, upper.speed / hip, lower.angle + 1.0, lower.speed / knee, contact)
        _write_state(self._bytes, 0, *state, *self._lidar.measure(x, y))

        shaping = 130 * x / scale - 5.0 * abs(angle)
        reward, env.prev_shaping = shaping - env.prev_shaping, shaping
        for effort in efforts:
            reward -= 0.00035 * torque * effort
        if env.game_over or x < 0:
            return self._state, -100.0, True, {}
        finish = (constants.TERRAIN_LENGTH - constants.TERRAIN_GRASS) * constants.TERRAIN_STEP
        return self._state, float(reward), x > finish, {}
