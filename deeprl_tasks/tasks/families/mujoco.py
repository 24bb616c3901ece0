"""Gymnasium's MuJoCo envs."""

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import SIMULATORS, ids_in, package_of
from deeprl_tasks.tasks.gym.task import GymTask

FAMILY = Family(
    title="MuJoCo",
    names=lambda: ids_in("mujoco"),
    claims=lambda name: package_of(name) == "mujoco",
    build=GymTask,
    missing=lambda: missing_command("mujoco", *SIMULATORS["mujoco"]),
)
