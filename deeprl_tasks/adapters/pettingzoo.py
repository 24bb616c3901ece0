"""A MultiTask as a PettingZoo ``ParallelEnv``."""

from typing import Any

from deeprl_tasks.adapters.multi_agent import MultiTaskEnv
from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.multi import MultiTask

ParallelEnv: Any = require("pettingzoo", "pettingzoo").ParallelEnv


def to_pettingzoo(multi: MultiTask) -> Any:
    """``multi`` as a PettingZoo ``ParallelEnv``. Closing that closes ``multi``."""
    return _ParallelEnv(multi)


class _ParallelEnv(MultiTaskEnv, ParallelEnv):  # type: ignore[misc]
    """A ``MultiTask`` with PettingZoo's methods for spaces."""

    def __init__(self, multi: MultiTask) -> None:
        super().__init__(multi)
        self.agents = list(multi.agents)

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]
