"""The rules of the humanoid that walks or runs. Its own take a third of its step."""

from collections import OrderedDict
from math import inf
from typing import Any

from dm_control.suite import humanoid

from deeprl_tasks.kernels.dm_control.stand_ins import tolerance
from deeprl_tasks.kernels.methods import watch
from deeprl_tasks.kernels.mujoco._compiled import joined
from deeprl_tasks.kernels.mujoco.simulation import length

_READINGS = (
    *("torso_upright", "head_height", "center_of_mass_velocity", "torso_vertical_orientation"),
    *("joint_angles", "extremities", "velocity", "control"),
)


class Humanoid:
    """Stands in for the task, while ``applies`` says so."""

    def __init__(self, task: Any, physics: Any) -> None:
        self.task, data, named = task, physics.data.ptr, physics.named.data
        self.own_task, self.own_physics = (
            watch(task, "get_reward", "get_observation"),
            watch(physics, *_READINGS),
        )
        self.angles, self.qvel, self.ctrl = data.qpos[7:], data.qvel, data.ctrl
        self.torso, self.head, self.frame = (
            named.xpos["torso"],
            named.xpos["head"],
            named.xmat["torso"].reshape(3, 3),
        )
        self.limbs = [named.xpos[name] for name in ("left_hand", "left_foot", "right_hand", "right_foot")]
        self.velocity = named.sensordata["torso_subtreelinvel"]

    def applies(self) -> Any:
        task = self.task
        return (
            task._move_speed and not task._pure_state and self.own_task.applies and self.own_physics.applies
        )

    def get_reward(self, physics: Any) -> Any:
        height, speed = humanoid._STAND_HEIGHT, self.task._move_speed
        standing = tolerance(self.head[2], (height, inf), height / 4)
        upright = tolerance(self.frame[2, 2], (0.9, inf), 1.9, "linear", 0)
        calm = tolerance(self.ctrl, (0.0, 0.0), 1, "quadratic", 0).sum() / len(self.ctrl)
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
