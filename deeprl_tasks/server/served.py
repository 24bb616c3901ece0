"""The task in a world's process, with what the protocol's requests and the extension's calls share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deeprl_tasks.server.offers import Rules, check_options, checked_seed
from deeprl_tasks.server.videos import Videos
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import Transition, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.registry import families, make


class ServedTask:
    """Builds a world's task, and keeps its latest state, its videos and its rules for options."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any],
        seed: int | None,
        log_dir: str | None,
        offers: Mapping[str, Mapping[str, Rules]],
        folder: str,
        video_bytes: int,
        message_bytes: int,
    ) -> None:
        self.task = task = make(name, log_dir, **options)
        if isinstance(task, MultiAgentTask):
            task.close()
            raise TypeError(
                f"{name} has several agents, but the server takes only tasks with one. Play it in a local "
                "pool, or on other machines with backend='ray'."
            )
        if seed is not None:
            task.seed(seed)
        # None for a user's function, which may return one of our classes but not take its options.
        self.family_class = type(task).__name__ if any(f.claims(name) for f in families()) else None
        self.observation_space = gymnasium_space(task.observation_space)
        self.action_space = gymnasium_space(task.action_space)
        self.offers, self.message_bytes = offers, message_bytes
        self.videos = Videos(task, folder, video_bytes)
        #: The latest state, once there is one, and whether the episode that it belongs to goes on.
        self.state: Any = None
        self.running = False
        self._name = name

    def check_reset(self, seed: Any, options: Any) -> None:
        checked_seed(seed)
        if not isinstance(options, dict | None):
            raise TypeError(f"Expected a map as the reset options, but found {options!r:.80}.")
        check_options(options or {}, self.offers[self._name]["reset_options"], "reset option")

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        self.running = False
        self.state = reset_task(self.task, seed, options)
        self.running = True

    def step(self, action: Any) -> Transition:
        self.videos.check_limit()
        transition = self.task.step(action)
        self.state, self.running = transition[0], not transition[2]
        if isinstance(transition[1], np.ndarray) and transition[1].size > 1:
            raise TypeError(
                f"{self._name} gives rewards with {transition[1].size} parts, but the server sends one "
                "number. Serve a function that wraps it in MO-Gymnasium's LinearReward."
            )
        return transition

    def goal(self) -> Any:
        """The ``goal`` attribute of the task or its env, else the state's ``desired_goal``, else None."""
        for owner in (self.task, *envs.layers(self.task.env)):
            if hasattr(owner, "goal"):
                return owner.goal
        return self.state.get("desired_goal") if isinstance(self.state, Mapping) else None
