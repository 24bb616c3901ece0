"""A MultiTask as a PettingZoo ``ParallelEnv``."""

from typing import Any

from deeprl_tasks.adapters import _agents
from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.multi import ByLabel, MultiTask

ParallelEnv: Any = require("pettingzoo", "pettingzoo").ParallelEnv


def to_pettingzoo(multi: MultiTask) -> Any:
    """``multi`` as a PettingZoo ``ParallelEnv``. Closing that closes ``multi``."""
    return _ParallelEnv(multi)


class _ParallelEnv(ParallelEnv):  # type: ignore[misc]
    metadata = {"name": "deeprl_tasks", "render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, multi: MultiTask) -> None:
        self.observation_spaces, self.action_spaces = _agents.spaces_of(multi)
        self.possible_agents = list(multi.tasks)
        self.agents = list(multi.agents)
        self._multi = multi

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByLabel, ByLabel]:
        states = self._multi.reset(seed=seed, options=options)
        self.agents = list(self._multi.agents)
        return states, self._multi.reset_info

    def step(self, actions: ByLabel) -> tuple[ByLabel, ByLabel, ByLabel, ByLabel, ByLabel]:
        result = _agents.step(self._multi, actions)
        self.agents = list(self._multi.agents)
        return result

    def render(self) -> Any:
        return self._multi.render()

    def close(self) -> None:
        self._multi.close()
