"""Gymnasium's classic control problems."""

from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.gym.ids import ids_in, package_of
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.state.formats import saved_as


@saved_as("ClassicalControl")
class ClassicalControl(GymTask):
    """One of Gymnasium's classic control envs, such as CartPole, MountainCar or Acrobot.

    ``max_steps`` replaces the env's own time limit, and None keeps it. So "CartPole-v1" has 200 steps here by
    default, where ``make`` gives it 500. ``make_kwargs`` go to ``gymnasium.make``.
    """

    _offers_engine = True

    def __init__(
        self,
        name: str = "CartPole-v0",
        max_steps: int | None = 200,
        log_dir: LogDir = None,
        **make_kwargs: Any,
    ) -> None:
        if max_steps is not None:
            make_kwargs.setdefault("max_episode_steps", whole_number("max_steps", max_steps, minimum=1))
        super().__init__(name, log_dir, **make_kwargs)


@saved_as("Pendulum")
class Pendulum(GymTask):
    """Pendulum-v1 with actions in [-1, 1], which are doubled and clipped to the env's [-2, 2]."""

    _offers_engine = True
    _doubles_actions = True

    def __init__(self, log_dir: LogDir = None, **make_kwargs: Any) -> None:
        super().__init__("Pendulum-v1", log_dir, **make_kwargs)
        self.action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)

    def _advance(self, action: Any) -> tuple[Any, ...]:
        return super()._advance(np.clip(2 * action, -2, 2))


def _build(name: str, log_dir: LogDir, max_steps: int | None = None, **options: Any) -> ClassicalControl:
    return ClassicalControl(name, max_steps, log_dir, **options)


FAMILY = Family(
    title="Classic control",
    names=lambda: ids_in("classic_control"),
    claims=lambda name: package_of(name) == "classic_control",
    build=_build,
)
