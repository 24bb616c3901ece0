"""The task in a world's process, and the extension's calls to it.

The extension is what dm_env_rpc lacks, as MessagePack maps such as ``{"call": "render"}``.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.server.offers import Rules, check_options, checked_seed
from deeprl_tasks.server.responses import Refusal
from deeprl_tasks.server.videos import Videos
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import Transition, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import described, gymnasium_space
from deeprl_tasks.tasks.registry import families, make
from deeprl_tasks.tasks.rpc.protocol import codes


class ServedTask:
    """Builds a world's task, keeps its latest state and its videos, and answers the extension's calls."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any],
        offers: Mapping[str, Mapping[str, Rules]],
        folder: str,
        video_bytes: int,
        message_bytes: int,
        seed: int | None = None,
        log_dir: str | None = None,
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
        self.observation_space = gymnasium_space(task.observation_space)
        self.action_space = gymnasium_space(task.action_space)
        self._reset_rules = offers[name]["reset_options"] if offers else {}
        self._message_bytes = message_bytes
        self._videos = videos = Videos(task, folder, video_bytes)
        #: The latest state, once there is one, and whether the episode that it belongs to goes on.
        self.state: Any = None
        self.running = False
        self._name = name
        self._calls: dict[str, Callable[..., Any]] = {
            "list": lambda: offers,
            "describe": self.describe,
            "reset": self.reset,
            "step": self._step,
            "goal": self.goal,
            "sample_action": task.sample_action,
            "render": lambda: task.render(),
            "results": self._results,
            "record": videos.record,
            "stop_recording": videos.stop,
            "videos": videos.finished,
            "read_video": videos.read,
            "delete_video": videos.delete,
        }

    def check_reset(self, seed: Any, options: Any) -> None:
        checked_seed(seed)
        if not isinstance(options, dict | None):
            raise TypeError(f"Expected a map as the reset options, but found {options!r:.80}.")
        check_options(options or {}, self._reset_rules, "reset option")

    def reset(self, seed: Any = None, options: Any = None, new_game: Any = False) -> list[Any]:
        self.check_reset(seed, options)
        if new_game:
            self.task.abandon_game()
        self.running = False
        self.state = reset_task(self.task, seed, options)
        self.running = True
        return [self.state, self.task.reset_info]

    def step(self, action: Any) -> Transition:
        self._videos.check_limit()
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

    def answer(self, arguments: Any) -> Any:
        """The result of one of the extension's calls."""
        name = arguments.pop("call", None) if type(arguments) is dict else None
        if type(name) is not str or name not in self._calls:
            expected = f"a map whose 'call' is one of {', '.join(self._calls)}"
            raise Refusal(codes.UNIMPLEMENTED, f"Expected {expected}, but found the call {name!r:.80}.")
        return self._calls[name](**arguments)

    def describe(self) -> dict[str, Any]:
        task = self.task
        return {
            "name": task.name,
            # None for a user's function, which may return one of our classes but not take its options.
            "class": type(task).__name__ if any(each.claims(self._name) for each in families()) else None,
            "observation_space": described(self.observation_space),
            "action_space": described(self.action_space),
            "state_dim": task.state_dim,
            "action_dim": task.action_dim,
            "max_steps": task.max_steps,
            "max_message_bytes": self._message_bytes,
        }

    def _step(self, action: Any) -> list[Any]:
        """Unlike the protocol's step, this takes unclipped floats of any precision, as a local task does."""
        if self.state is None:
            raise Refusal(codes.FAILED_PRECONDITION, "No episode is under way. Call reset() before step().")
        space = self.action_space
        if not _has_form(space, action):
            raise ValueError(f"Expected an action in {space}, but found {action!r:.200}.")
        state, reward, done, info = self.step(action)
        return [state, float(reward), bool(done), info, bool(done) and self.task.game_continues]

    def _results(self) -> dict[str, Any]:
        results = self.task.episode_results()
        columns = {name: getattr(results, name).tolist() for name in ("returns", "lengths", "times")}
        return {**columns, "average_return": results.mean_return}


def _has_form(space: Any, action: Any) -> bool:
    """Whether an env can expect such an action. Only floats may be out of bounds."""
    if type(action) is int and type(space) is spaces.Discrete:
        return 0 <= action - int(space.start) < int(space.n)
    if isinstance(space, spaces.Dict):
        return (
            isinstance(action, Mapping)
            and action.keys() == space.spaces.keys()
            and all(_has_form(space[key], part) for key, part in action.items())
        )
    if isinstance(space, spaces.Tuple):
        same_length = isinstance(action, tuple | list | np.ndarray) and len(action) == len(space)
        return same_length and all(map(_has_form, space, action))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        array = np.asarray(action)
        fits = array.shape == space.shape or (array.size == 1 and space.shape in ((), (1,)))
        if not fits or array.dtype.kind not in "biuf":
            return False
        if isinstance(space, spaces.Box):
            return True
        return bool((array % 1 == 0).all()) and array.astype(space.dtype).reshape(space.shape) in space
    return space is None or action in space
