"""The rewards and observations of the tasks whose own take a third of a step or more."""

from collections import OrderedDict
from math import inf
from typing import Any, ClassVar

import numpy as np
from dm_control.suite import cartpole, humanoid

from deeprl_tasks.kernels.dm_control.stand_ins import tolerance
from deeprl_tasks.kernels.methods import watch
from deeprl_tasks.kernels.mujoco._compiled import joined
from deeprl_tasks.kernels.mujoco.simulation import length

_AT_ZERO = (0.0, 0.0)


class _Rules:
    """Stands in for a task, while ``applies`` says so."""

    #: The methods of the physics whose work it does.
    readings: ClassVar[tuple[str, ...]]

    def __init__(self, task: Any, physics: Any) -> None:
        self.task, self.qvel, self.ctrl = task, physics.data.ptr.qvel, physics.data.ptr.ctrl
        self.own_task = watch(task, "get_reward", "get_observation")
        self.own_physics = watch(physics, "velocity", "control", *self.readings)

    def applies(self) -> Any:
        return self.own_task.applies and self.own_physics.applies and self.is_usual()

    def is_usual(self) -> Any:
        raise NotImplementedError


class _Humanoid(_Rules):
    """For the one that walks or runs."""

    readings = (
        *("torso_upright", "head_height", "center_of_mass_velocity", "torso_vertical_orientation"),
        *("joint_angles", "extremities"),
    )

    def __init__(self, task: Any, physics: Any) -> None:
        super().__init__(task, physics)
        named = physics.named.data
        self.angles, self.frame = physics.data.ptr.qpos[7:], named.xmat["torso"].reshape(3, 3)
        self.torso, self.head = named.xpos["torso"], named.xpos["head"]
        self.limbs = [named.xpos[name] for name in ("left_hand", "left_foot", "right_hand", "right_foot")]
        self.velocity = named.sensordata["torso_subtreelinvel"]

    def is_usual(self) -> Any:
        return self.task._move_speed and not self.task._pure_state

    def get_reward(self, physics: Any) -> Any:
        height, speed = humanoid._STAND_HEIGHT, self.task._move_speed
        standing = tolerance(self.head[2], (height, inf), height / 4)
        upright = tolerance(self.frame[2, 2], (0.9, inf), 1.9, "linear", 0)
        calm = tolerance(self.ctrl, _AT_ZERO, 1, "quadratic", 0).sum() / len(self.ctrl)
        moving = tolerance(length(self.velocity[:2]), (speed, inf), speed, "linear", 0)
        return (4 + calm) / 5 * (standing * upright) * ((5 * moving + 1) / 6)

    def get_observation(self, physics: Any) -> Any:
        return OrderedDict(
            joint_angles=self.angles.copy(),
            head_height=self.head[2],
            extremities=joined(*[(limb - self.torso).dot(self.frame) for limb in self.limbs]),
            torso_vertical=self.frame[2].copy(),
            com_velocity=self.velocity.copy(),
            velocity=self.qvel.copy(),
        )


class _Cartpole(_Rules):
    """For one pole and the smooth reward."""

    readings = ("cart_position", "angular_vel", "pole_angle_cosine", "bounded_position")

    def __init__(self, task: Any, physics: Any) -> None:
        super().__init__(task, physics)
        self.cart, self.spin = physics.named.data.qpos["slider"], self.qvel[1:]
        self.pole = physics.data.ptr.xmat[-1]
        self.has_one_pole = physics.model.nbody == 3 and len(self.spin) == 1

    def is_usual(self) -> Any:
        return self.has_one_pole and not self.task._sparse

    def get_reward(self, physics: Any) -> Any:
        centered = (1 + tolerance(self.cart[0], _AT_ZERO, 2)) / 2
        calm = (4 + tolerance(self.ctrl, _AT_ZERO, 1, "quadratic", 0).item(0)) / 5
        slow = (1 + tolerance(self.spin, _AT_ZERO, 5).item(0)) / 2
        return np.float64((self.pole.item(8) + 1) / 2 * calm * slow * centered)

    def get_observation(self, physics: Any) -> Any:
        position = np.array((self.cart.item(0), self.pole.item(8), self.pole.item(2)))
        return OrderedDict(position=position, velocity=self.qvel.copy())


RULES = {humanoid.Humanoid: _Humanoid, cartpole.Balance: _Cartpole}
