"""A pool as a Stable-Baselines3 ``VecEnv``."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.agent_rows import ABSENT, AgentRows
from deeprl_tasks.adapters.inspection import (
    action_space_of,
    attribute_errors,
    has_attribute,
    is_wrapped,
    observation_space_of,
    traits_of,
    vector_reward_error,
)
from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym.spaces import Space, copy_of

if TYPE_CHECKING:
    VecEnv: Any
    Monitor: Any
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv
    Monitor = require("stable_baselines3.common.monitor", "sb3").Monitor

_Step = tuple[Any, NDArray[np.float32], NDArray[np.bool_], list[Info]]


def to_sb3(tasks: ParallelizedTask, *, render_mode: str | None = None) -> Any:
    """The pool as a ``VecEnv``, which has it as ``tasks``. It needs no ``Monitor`` or ``VecMonitor``.

    A multi-agent pool has a row for each agent. ``render_mode="rgb_array"`` is for ``render`` and
    ``VecVideoRecorder``.
    """
    if not isinstance(tasks, ParallelizedTask):
        raise TypeError(
            f"Expected a ParallelizedTask, but found {tasks!r}. For one task, give SB3 to_gymnasium(task)."
        )
    return (_AgentsVecEnv if tasks.agents else _PoolVecEnv)(tasks, render_mode)


class _PoolVecEnv(VecEnv):  # type: ignore[misc]
    """A pool behind Stable-Baselines3's ``VecEnv`` interface."""

    def __init__(self, tasks: ParallelizedTask, render_mode: str | None) -> None:
        self.tasks = tasks
        traits = tasks.apply(traits_of, 0)[0].rendering(render_mode)
        self.render_mode = traits.render_mode
        super().__init__(*self._count_and_spaces())
        self.metadata = traits.metadata
        self._actions: Any = None
        tasks.autoreset = True

    @property
    def reset_infos(self) -> list[Info]:
        """Read from the pool, so that they are right after a load too."""
        return self._reset_infos()

    @reset_infos.setter
    def reset_infos(self, _infos: list[Info]) -> None:
        """Ignore the empty ones that ``VecEnv.__init__`` assigns."""

    def reset(self) -> Any:
        """Uses what ``seed`` and ``set_options`` were given, once."""
        return copy_of(self._reset_tasks(self._seeds, self._options))

    def step_async(self, actions: Any) -> None:
        # SB3 always waits at once, and the pool's `step` is faster than its `send` and `recv`.
        self._actions = actions

    def step_wait(self) -> _Step:
        actions, self._actions = self._actions, None
        if actions is None:
            raise NotReady("Nothing is pending. Call step_async() before step_wait().")
        return self._step(actions)

    def close(self) -> None:
        self.tasks.close()

    def get_images(self) -> list[Any]:
        return self.tasks.render()

    def has_attr(self, attr_name: str) -> bool:
        return all(self.tasks.apply(partial(has_attribute, attr_name)))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self.render_mode] * len(self._ids(indices))
        with attribute_errors():
            return self._ask(partial(self.tasks.get_attr, attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._ask(partial(self.tasks.set_attr, attr_name, value), indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        with attribute_errors():
            return self._ask(lambda ids: self.tasks.call(method_name, *args, ids=ids, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """The pool reports episodes as ``Monitor`` does, and SB3 trusts them only if this says so."""
        if wrapper_class is Monitor:
            return [True] * len(self._ids(indices))
        return self._ask(partial(self.tasks.apply, partial(is_wrapped, wrapper_class)), indices)

    def _ids(self, indices: Any) -> list[int]:
        return listed_indices(indices, self.num_envs)

    def _reset_infos(self) -> list[Info]:
        return self.tasks.reset_infos

    def _count_and_spaces(self) -> tuple[int, Space, Space]:
        return len(self.tasks), observation_space_of(self.tasks), action_space_of(self.tasks)

    def _ask(self, ask_tasks: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        return ask_tasks(self._ids(indices))

    def _reset_tasks(self, seeds: list[int | None], options: list[dict[str, Any]]) -> Any:
        states = self.tasks.reset(seed=seeds, options=[each or None for each in options])
        self._reset_seeds()
        self._reset_options()
        if given := [task for task, each in enumerate(options) if each]:
            self.tasks.set_options(None, given)
        return states

    def _step(self, actions: Any) -> _Step:
        states, rewards, dones, lazy_infos = self.tasks.step(actions)
        if rewards.ndim > 1:
            raise vector_reward_error("Stable-Baselines3", self.tasks)
        infos = list(lazy_infos)
        for info, done in zip(infos, dones.tolist(), strict=True):
            if done:
                del info["reset_info"]
            else:
                info[TRUNCATED] = False
        # SB3 keeps these across steps, and a pool with copy=False would overwrite them.
        return copy_of(states), rewards.astype(np.float32), dones.copy(), infos


class _AgentsVecEnv(_PoolVecEnv):
    """A multi-agent pool, with a row for each agent. The rows of one task have the same attributes."""

    def __init__(self, tasks: ParallelizedTask, render_mode: str | None) -> None:
        self._rows = AgentRows(tasks)
        super().__init__(tasks, render_mode)

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Task ``i`` gets the seed ``seed + i`` at the next reset."""
        self._seeds: list[int | None] = self._rows.for_each_row(super().seed(seed)[: len(self.tasks)])
        return self._seeds

    def reset(self) -> Any:
        rows = self._rows
        return rows.states(
            self._reset_tasks(rows.for_each_task(self._seeds), rows.for_each_task(self._options))
        )

    def get_images(self) -> list[Any]:
        return self._rows.for_each_row(super().get_images())

    def _reset_infos(self) -> list[Info]:
        return self._rows.reset_infos()

    def _count_and_spaces(self) -> tuple[int, Space, Space]:
        return len(self._rows), self._rows.observation_space, self._rows.action_space

    def _ask(self, ask_tasks: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        """Each task is asked once, however many of its rows are chosen."""
        tasks = list(map(self._rows.task_of, self._ids(indices)))
        distinct = list(dict.fromkeys(tasks))
        answers = dict(zip(distinct, ask_tasks(distinct), strict=True))
        return [answers[task] for task in tasks]

    def _step(self, actions: Any) -> _Step:
        rows, absent = self._rows, self._rows.absent()
        states, rewards, _, task_infos = self.tasks.step(rows.actions(actions))
        steps = [step for task, info in enumerate(task_infos) for step in rows.steps(task, info, absent)]
        for step in steps:
            step.info.update({ABSENT: step.absent, TRUNCATED: step.truncated})
            if step.done:
                step.info["terminal_observation"] = step.last_state
        dones, infos = np.array([step.done for step in steps]), [step.info for step in steps]
        return rows.states(states), rewards.astype(np.float32).ravel(), dones, infos


def listed_indices(indices: Any, count: int) -> list[int]:
    """Stable-Baselines3's ``indices``: None, an int or several, which may be negative."""
    everyone = range(count)
    if indices is None:
        return list(everyone)
    return [everyone[index] for index in ([indices] if isinstance(indices, int | np.integer) else indices)]
