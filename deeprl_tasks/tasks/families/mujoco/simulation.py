"""One env as the engine sees it, and the parts of a step that several envs share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.gym.stack import Step


class Simulation:
    """What the engine needs of ``env``. It is made anew after every command that may change the env."""

    #: Ends a step that has been simulated. It gets the sum of the squares of the action, called the effort.
    finish: Step

    def __init__(self, env: Any, version: int) -> None:
        self.env, self.version = env, version
        self.model, self.data, self.controls = env.model, env.data, env.data.ctrl
        self.frame_skip, self.dt = env.frame_skip, env.dt
        #: The engine calls `note` before it simulates a step, and keeps the result in `before`.
        self.note: Callable[[], Any] = lambda: None
        self.before: Any = None
        #: Whether `finish` reads ``data.cfrc_ext``. If not, the engine computes it only for a command.
        self.reads_forces = self.lacks_forces = False
        self._health: Any = None
        self._survival: Any = None

    def positions(self, hidden: int) -> Any:
        """A view of the positions in the env's state. An option leaves out the first ``hidden``."""
        return self.data.qpos[hidden if self.env._exclude_current_positions_from_observation else 0 :]

    def survival_reward(self, healthy: Any) -> Any:
        # Worked out only when the health changes, because arithmetic on numpy's bools is slow.
        if healthy is not self._health:
            self._health, self._survival = healthy, self._survival_reward(healthy)
        return self._survival

    def _survival_reward(self, healthy: Any) -> Any:
        if self.version == 4:
            return float(healthy or self.env._terminate_when_unhealthy) * self.env._healthy_reward
        return healthy * self.env._healthy_reward

    def motion_info(self, centre: Any, place: Any) -> dict[str, Any]:
        """The info of a robot that is at ``place``, and whose centre has moved here from `before`."""
        return {
            "x_position": place[0],
            "y_position": place[1],
            "distance_from_origin": length(place),
            "x_velocity": (centre[0] - self.before[0]) / self.dt,
            "y_velocity": (centre[1] - self.before[1]) / self.dt,
        }


def sum_of_squares(values: NDArray[Any]) -> Any:
    """``np.sum(np.square(values))``, without its costly layers of Python."""
    return np.add.reduce(values * values, None)


def length(vector: NDArray[np.float64]) -> Any:
    """``np.linalg.norm(vector)``, without its costly layers of Python."""
    return np.sqrt(vector.dot(vector))
