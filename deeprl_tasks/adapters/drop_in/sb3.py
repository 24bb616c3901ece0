"""Stable-Baselines3's ``SubprocVecEnv``."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.adapters.drop_in.pool import DropInPool, keeps_methods, with_own_errors
from deeprl_tasks.adapters.drop_in.task import ending_in, has_attribute, is_wrapped
from deeprl_tasks.adapters.sb3 import VecEnv, listed_indices
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym.spaces import copy_of

_Step = tuple[Any, NDArray[np.float64], NDArray[np.bool_], tuple[Info, ...]]


class SubprocVecEnv(VecEnv):  # type: ignore[misc]
    """Stable-Baselines3's ``SubprocVecEnv`` on a pool. ``docs/moving.rst`` lists the differences.

    ``pool_keywords`` are those of ``ParallelizedTask``, such as ``log_dir`` and ``on_failure``.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **pool_keywords: Any
    ) -> None:
        self.waiting = self.closed = False
        self._in_one_call = keeps_methods(self, SubprocVecEnv, "step_async", "step_wait")
        keywords = {"start_method": start_method, **pool_keywords}
        self._pool = pool = with_own_errors(DropInPool, env_fns, True, True, keywords)
        self._returns_views = not keywords.get("copy", True)
        try:
            super().__init__(len(pool), pool.observation_space, pool.action_space)
        except BaseException:
            pool.close()
            raise

    @property
    def tasks(self) -> ParallelizedTask:
        """The pool, for ``save``, ``load``, ``episode_results`` and the like."""
        return self._pool

    @property
    def reset_infos(self) -> tuple[Info, ...]:
        """Read from the pool, so that they are right after a load too."""
        return tuple(self._pool.reset_infos)

    @reset_infos.setter
    def reset_infos(self, _infos: Sequence[Info]) -> None:
        """Ignore the empty ones that ``VecEnv.__init__`` assigns."""

    def reset(self) -> Any:
        """Uses what ``seed`` and ``set_options`` were given, once."""
        keywords = [
            {"seed": seed, "options": options} if options else {"seed": seed}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        request = with_own_errors(self._pool.start_reset, range(self.num_envs), keywords)
        with_own_errors(self._pool.finish_reset, request)
        self._reset_seeds()
        self._reset_options()
        return self._pool.present_states()

    def step(self, actions: Any) -> _Step:
        pool = self._pool
        if self._in_one_call:
            return self._step_result(
                with_own_errors(pool.take_step, pool.actions_for(actions, self.num_envs))
            )
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._pool.start_step(self._pool.actions_for(actions, self.num_envs))
        self.waiting = True

    def step_wait(self) -> _Step:
        self.waiting = False
        return self._step_result(with_own_errors(self._pool.finish_step))

    def close(self) -> None:
        self.closed = True
        with_own_errors(self._pool.close)

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"Images need the render mode 'rgb_array', but it is {self.render_mode!r}.", stacklevel=2
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(with_own_errors(self._pool.apply, partial(has_attribute, attr_name)))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._on_each(partial(self._pool.get_attr, attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._on_each(partial(self._pool.set_attr, attr_name, value), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        def call(ids: list[int]) -> list[Any]:
            return self._pool.finish_call(self._pool.start_call(method_name, method_args, method_kwargs, ids))

        return self._on_each(call, indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._on_each(partial(self._pool.apply, partial(is_wrapped, wrapper_class)), indices)

    def _on_each(self, ask: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        ids = listed_indices(indices, self.num_envs)
        # The pool takes each task at most once in a request.
        groups = [ids] if len(set(ids)) == len(ids) else [[each] for each in ids]
        return [answer for group in groups for answer in with_own_errors(ask, group)]

    def _step_result(self, result: StepResult) -> _Step:
        states, rewards, dones, lazy_infos = result
        infos = list(lazy_infos)
        for row, done in enumerate(dones.tolist()):
            if done:
                ending = ending_in(infos[row])
                infos[row] = {
                    **ending.info,
                    TRUNCATED: ending.truncated and not ending.terminated,
                    "terminal_observation": ending.observation,
                }
            else:
                infos[row][TRUNCATED] = False
        if self._returns_views:  # Stable-Baselines3 keeps these across steps
            states, rewards, dones = copy_of(states), rewards.copy(), dones.copy()
        return states, rewards, dones, tuple(infos)
