"""A pool as a Stable-Baselines3 ``VecEnv``."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.inspection import (
    action_space_of,
    attribute_errors,
    has_attribute,
    is_wrapped,
    observation_space_of,
    traits_of,
)
from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym.spaces import copy_of

if TYPE_CHECKING:
    VecEnv: Any
    Monitor: Any
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv
    Monitor = require("stable_baselines3.common.monitor", "sb3").Monitor


def to_sb3(tasks: ParallelizedTask, *, render_mode: str | None = None) -> Any:
    """The pool as a ``VecEnv``, which has it as ``tasks``. It needs no ``Monitor`` or ``VecMonitor``.

    ``render_mode="rgb_array"`` is for ``render`` and ``VecVideoRecorder``.
    """
    if not isinstance(tasks, ParallelizedTask):
        raise TypeError(
            f"Expected a ParallelizedTask, but found {tasks!r}. For one task, give SB3 to_gymnasium(task)."
        )
    return _PoolVecEnv(tasks, render_mode)


class _PoolVecEnv(VecEnv):  # type: ignore[misc]
    """A pool behind Stable-Baselines3's ``VecEnv`` interface."""

    def __init__(self, tasks: ParallelizedTask, render_mode: str | None) -> None:
        self.tasks = tasks
        traits = tasks.apply(traits_of, 0)[0].rendering(render_mode)
        self.render_mode = traits.render_mode
        super().__init__(len(tasks), observation_space_of(tasks), action_space_of(tasks))
        self.metadata = traits.metadata
        self._actions: Any = None
        tasks.autoreset = True

    @property
    def reset_infos(self) -> list[Info]:
        """Read from the pool, so that they are right after a load too."""
        return self.tasks.reset_infos

    @reset_infos.setter
    def reset_infos(self, _infos: list[Info]) -> None:
        """Ignore the empty ones that ``VecEnv.__init__`` assigns."""

    def reset(self) -> Any:
        """Uses what ``seed`` and ``set_options`` were given, once."""
        seeds, options = self._seeds, [each or None for each in self._options]
        states = self.tasks.reset(seed=seeds, options=options)
        self._reset_seeds()
        self._reset_options()
        if given := [task for task, each in enumerate(options) if each]:
            self.tasks.set_options(None, given)
        return copy_of(states)

    def step_async(self, actions: Any) -> None:
        # SB3 always waits at once, and the pool's `step` is faster than its `send` and `recv`.
        self._actions = actions

    def step_wait(self) -> tuple[Any, NDArray[np.float32], NDArray[np.bool_], list[Info]]:
        actions, self._actions = self._actions, None
        if actions is None:
            raise NotReady("Nothing is pending. Call step_async() before step_wait().")
        states, rewards, dones, lazy_infos = self.tasks.step(actions)
        infos = list(lazy_infos)
        for info, done in zip(infos, dones.tolist(), strict=True):
            if done:
                del info["reset_info"]
            else:
                info[TRUNCATED] = False
        # SB3 keeps these across steps, and a pool with copy=False would overwrite them.
        return copy_of(states), rewards.astype(np.float32), dones.copy(), infos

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
            return self.tasks.get_attr(attr_name, self._ids(indices))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.tasks.set_attr(attr_name, value, self._ids(indices))

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        with attribute_errors():
            return self.tasks.call(method_name, *args, ids=self._ids(indices), **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """The pool reports episodes as ``Monitor`` does, and SB3 trusts them only if this says so."""
        if wrapper_class is Monitor:
            return [True] * len(self._ids(indices))
        return self.tasks.apply(partial(is_wrapped, wrapper_class), self._ids(indices))

    def _ids(self, indices: Any) -> list[int]:
        return listed_indices(indices, len(self.tasks))


def listed_indices(indices: Any, count: int) -> list[int]:
    """Stable-Baselines3's ``indices``: None, an int or several, which may be negative."""
    everyone = range(count)
    if indices is None:
        return list(everyone)
    return [everyone[index] for index in ([indices] if isinstance(indices, int | np.integer) else indices)]
