"""What the multi-agent adapters share."""

from collections.abc import Mapping
from typing import Any

from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.multi import ByLabel, MultiTask


def spaces_of(multi: MultiTask) -> tuple[ByLabel, ByLabel]:
    """Each agent's observation space, and each agent's action space."""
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


def step(multi: MultiTask, actions: Mapping[Any, Any]) -> tuple[ByLabel, ByLabel, ByLabel, ByLabel, ByLabel]:
    """The states, rewards, terminations, truncations and infos of the agents that were playing."""
    states, rewards, dones, infos = multi.step(actions)
    truncated = {label: dones[label] and bool(infos[label][TRUNCATED]) for label in states}
    terminated = {label: dones[label] and not truncated[label] for label in states}
    for info in infos.values():
        if reported_episode(info):
            # Without the clock time, two runs with one seed have equal infos, as PettingZoo requires.
            info["episode"] = {key: value for key, value in info["episode"].items() if key != "t"}
    return states, rewards, terminated, truncated, infos
