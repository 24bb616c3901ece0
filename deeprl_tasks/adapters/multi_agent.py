"""What the multi-agent adapters share."""

from typing import Any

from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.tasks.agents import ByAgent
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.gym.pettingzoo import PettingZooTask
from deeprl_tasks.tasks.multi import MultiTask


class MultiTaskEnv:
    """The base of each env over a ``MultiTask``: it has the agents' spaces, renders and closes."""

    metadata = {"name": "deeprl_tasks", "render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode: str | None = "rgb_array"

    def __init__(self, multi: MultiTask) -> None:
        self.observation_spaces, self.action_spaces = _spaces_of(multi)
        self.possible_agents, self.agents = list(multi.tasks), list(multi.tasks)
        self._multi = multi
        super().__init__()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        states = self._multi.reset(seed=seed, options=options)
        self.agents = list(states)
        return states, self._multi.reset_info

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """The states, rewards, terminations, truncations and infos of the agents that were playing."""
        states, rewards, dones, infos = self._multi.step(actions)
        self.agents = list(self._multi.agents)
        truncated = {label: dones[label] and bool(infos[label][TRUNCATED]) for label in states}
        terminated = {label: dones[label] and not truncated[label] for label in states}
        for info in infos.values():
            if reported_episode(info):
                # Without the clock time, two runs with one seed have equal infos, as PettingZoo requires.
                info["episode"] = {key: value for key, value in info["episode"].items() if key != "t"}
        return states, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return self._multi.render()

    def close(self) -> None:
        self._multi.close()


def _spaces_of(multi: MultiTask) -> tuple[ByAgent, ByAgent]:
    if isinstance(multi, PettingZooTask):
        raise TypeError(
            f"Expected a MultiTask, but {multi.name} is a PettingZoo env already. Use its `env`, "
            "for which RLlib has wrappers of its own."
        )
    if not isinstance(multi, MultiTask):
        raise TypeError(
            f"Expected a MultiTask, but found {multi!r}. Build one: MultiTask({{label: task_fn}})."
        )
    for label, task in multi.tasks.items():
        if task.observation_space is None or task.action_space is None:
            raise TypeError(
                f"This interface needs every agent's spaces, but {label!r} lacks one. "
                f"Set `observation_space` and `action_space` in {type(task).__name__}."
            )
    return dict(multi.observation_space.spaces), dict(multi.action_space.spaces)
