"""One task, seen through normalisers."""

from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.recorder import EPISODE_SUMS, POOLED, EpisodeRecorder, as_reward
from deeprl_tasks.monitor.writer import LogDir, log_folder
from deeprl_tasks.normalizers.normalization import Normalization
from deeprl_tasks.pool.protocol.layout import space_like
from deeprl_tasks.tasks.base import BaseTask, Info, Options, envs_of, reset_task
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.rewards import as_parts, reward_parts
from deeprl_tasks.tasks.state.formats import saved_as

_PART_RETURNS = "part_returns"


@saved_as("_Statistics")
class _Statistics:
    """The outermost layer of a normalised task's env, where a snapshot finds the normalisers' states.

    The task itself lies below, so that a pool's ``call`` and ``get_attr`` reach it and its own env.
    """

    def __init__(self, task: BaseTask, normalization: Normalization) -> None:
        self.env = task
        self.normalization = normalization
        self._updates = True
        #: Counts the raw rewards, since a counter outside would add up the normalised ones.
        self.recorder = EpisodeRecorder(task.name) if normalization.changes_rewards else None

    @property
    def update_running_mean(self) -> bool:
        """Whether the normalisers may learn. It has the name of the same switch on Gymnasium's wrappers."""
        return self._updates

    @update_running_mean.setter
    def update_running_mean(self, value: bool) -> None:
        self._updates = value
        self.normalization.hold(not value)

    def get_state(self) -> Any:
        parts = self.recorder.parts if self.recorder else None
        return self.normalization.get_state() + ([] if parts is None else [{_PART_RETURNS: parts.tolist()}])

    def set_state(self, state: Any) -> None:
        has_sums = bool(state) and _PART_RETURNS in state[-1]
        self.normalization.set_state(state[:-1] if has_sums else state)
        if self.recorder:
            self.recorder.parts = np.array(state[-1][_PART_RETURNS], np.float64) if has_sums else None


@saved_as("NormalizedTask")
class NormalizedTask(BaseTask):
    """``task`` with normalised states, goals and rewards. Closing this closes ``task``."""

    def __init__(self, task: BaseTask, normalization: Normalization) -> None:
        super().__init__()
        self.task, self._normalization = task, normalization
        self.env = _Statistics(task, normalization)
        self.name, self.waits, self.max_steps = task.name, task.waits, task.max_steps
        self.needs_process, self.seed_notice = task.needs_process, task.seed_notice
        self.action_space, self.action_dim = task.action_space, task.action_dim
        self._fit(gymnasium_space(task.observation_space))
        self._parts = reward_parts(task)
        if self._parts:
            self.reward_space = spaces.Box(-np.inf, np.inf, (self._parts,), np.float64)

    @property
    def goal(self) -> Any:
        """The ``goal`` attribute of the task or its env, normalised."""
        for layer in envs.layers(self.task):
            if hasattr(layer, "goal"):
                return self._normalization.goal(layer.goal, lambda: getattr(layer, "goal_space", None))  # noqa: B023
        raise AttributeError(f"Neither {self.name} nor its env has a `goal`.")

    @property
    def game_continues(self) -> bool:
        return self.task.game_continues

    def abandon_game(self) -> None:
        self.task.abandon_game()

    def seed(self, random_seed: int) -> None:
        self._next_seed = whole_number("seed", random_seed)
        self.task.seed(self._next_seed)

    def set_monitor(self, env: Any, log_dir: LogDir) -> Any:
        """Log the raw task's episodes. This task's own ``env`` is never stepped, so it gets no wrapper."""
        if self.env.recorder and self.env.recorder.in_pool and self.env.recorder.folder is None:
            # A second counter would get normalised sums from a snapshot that was taken without a log_dir.
            self.env.recorder.folder = log_folder(log_dir)
        elif self.task.env is not None:
            self.task.env = self.task.set_monitor(self.task.env, log_dir)
        elif log_dir is not None and POOLED.get() is None:
            self.env.recorder = EpisodeRecorder(self.name, log_dir)
        return env

    def sample_action(self) -> Any:
        return self.task.sample_action()

    def render(self) -> Any:
        return self.task.render()

    def close(self) -> None:
        self.task.close()

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        goes_on = seed is None and self.task.game_continues
        state = reset_task(self.task, seed, options)
        info = getattr(self.task, "reset_info", {})
        if self.env.recorder:
            self.env.recorder.count_reset(goes_on, info)
        self._normalization.rewards.begin()
        if self.observation_space is None:
            self._fit(space_like(state))
        return self._normalization.states(state), info

    def _envs(self) -> list[Any]:
        return envs_of(self.task)

    def _checked(self, action: Any) -> Any:
        return action  # the task's own `step` does that

    def _advance(self, action: Any) -> tuple[Any, Any, Any, Info]:
        state, reward, done, info = self.task.step(action)
        if recorder := self.env.recorder:
            raw = as_parts(reward, self._parts) if self._parts and np.size(reward) > 1 else as_reward(reward)
            recorder.add(raw)
            if done and not self.task.game_continues:
                sums, info = recorder.part_returns(), recorder.finish(info or {})
                if sums:  # or a pool would report the sums of the normalised parts
                    info[EPISODE_SUMS] = sums
            reward = self._normalization.rewards(np.array([[raw]]), np.array([[done]], bool))[0, 0]
        return self._normalization.states(state), reward, done, info

    def _fit(self, space: Any) -> None:
        self._normalization.fit(space)
        self.observation_space = self._normalization.space
        self.state_dim = self._normalization.dims(self.task.state_dim)


@saved_as("SavingNormalizedTask")
class SavingNormalizedTask(NormalizedTask):
    """A normalised task that also passes on ``get_state`` and ``set_state``, for a task that has them."""

    def get_state(self) -> Any:
        counters = self.env.recorder and (self.env.recorder.total, self.env.recorder.length)
        return self.task.get_state(), self.env.get_state(), counters

    def set_state(self, state: Any) -> None:
        own, statistics, counters = state
        self.task.set_state(own)
        self.env.set_state(statistics)
        if self.env.recorder:
            self.env.recorder.total, self.env.recorder.length = counters
