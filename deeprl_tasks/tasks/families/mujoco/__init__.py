"""Gymnasium's MuJoCo envs. ``engine`` steps them in a pool, by the rules that ``known`` lists."""

from collections.abc import Sequence
from typing import Any

from deeprl_tasks.common.extras import missing_command
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.engine import Engine, Outputs
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import SIMULATORS, ids_in, package_of
from deeprl_tasks.tasks.gym.task import GymTask


def _engine(tasks: Sequence[Any], outputs: Outputs) -> Engine:
    # These import mujoco.
    from deeprl_tasks.tasks.families.mujoco.engine import MujocoEngine
    from deeprl_tasks.tasks.families.mujoco.trial import tried_simulation

    return MujocoEngine(tried_simulation, tasks, outputs)


def _build(name: str, log_dir: LogDir, **options: Any) -> GymTask:
    task = GymTask(name, log_dir, **options)
    task._engine = _engine
    return task


FAMILY = Family(
    title="MuJoCo",
    names=lambda: ids_in("mujoco"),
    claims=lambda name: package_of(name) == "mujoco",
    build=_build,
    missing=lambda: missing_command("mujoco", *SIMULATORS["mujoco"]),
)
