"""A pool as a Stable-Baselines3 ``VecEnv``. ``to_sb3`` and ``SubprocVecEnv`` both give one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.adapters.agent_rows import ABSENT, AgentRows
from deeprl_tasks.adapters.inspection import (
    action_space_of,
    has_attribute,
    is_wrapped,
    keeps_methods,
    observation_space_of,
    traits_of,
    vector_reward_error,
    with_attribute_errors,
)
from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.agents.layout import SAT_OUT
from deeprl_tasks.pool.worker.rollout.driver import mask_from_method
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space, copy_of

if TYPE_CHECKING:
    VecEnv: Any
    Monitor: Any
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv
    Monitor = require("stable_baselines3.common.monitor", "sb3").Monitor

VecStep = tuple[Any, NDArray[Any], NDArray[np.bool_], Sequence[Info]]


def to_sb3(tasks: ParallelizedTask, *, render_mode: str | None = None) -> Any:
    """The pool as a ``VecEnv``, which has it as ``tasks``. It needs no ``Monitor`` or ``VecMonitor``.

    A multi-agent pool has a row for each agent. ``render_mode="rgb_array"`` is for ``render`` and
    ``VecVideoRecorder``.
    """
    if not isinstance(tasks, ParallelizedTask):
        raise TypeError(
            f"Expected a ParallelizedTask, but found {tasks!r}. For one task, give SB3 to_gymnasium(task)."
        )
    return (_AgentsVecEnv if tasks.agents else _TasksVecEnv)(tasks, render_mode)


class PoolVecEnv(VecEnv):  # type: ignore[misc]
    """A pool behind Stable-Baselines3's ``VecEnv`` interface. A subclass says what a step gives."""

    #: Calls a method of the pool, and raises its errors as this interface's users expect them.
    _run: Callable[..., Any] = staticmethod(with_attribute_errors)
    #: Whether ``reset`` also starts a new game after a lost life.
    _starts_new_games = True

    @property
    def reset_infos(self) -> Sequence[Info]:
        """Read from the pool, so that they are right after a load too."""
        return self._reset_infos()

    @reset_infos.setter
    def reset_infos(self, _infos: Sequence[Info]) -> None:
        """Ignore the empty ones that ``VecEnv.__init__`` assigns."""

    def reset(self) -> Any:
        """Uses what ``seed`` and ``set_options`` were given, once."""
        return copy_of(self._reset_tasks(self._seeds, self._options))

    def step(self, actions: Any) -> VecStep:
        if self._steps_in_one_call:
            return self._kept(self._run(self.tasks.step, self._actions(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._run(self.tasks.send, self._actions(actions))
        self.waiting = True

    def step_wait(self) -> VecStep:
        if not self.waiting:
            raise NotReady("Nothing is pending. Call step_async() before step_wait().")
        self.waiting = False
        return self._kept(self._run(self.tasks.recv)[1])

    def close(self) -> None:
        self.closed = True
        self._run(self.tasks.close)

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._run(self.tasks.apply, partial(has_attribute, attr_name)))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._ask(partial(self.tasks.get_attr, attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._ask(partial(self.tasks.set_attr, attr_name, value), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._ask(
            lambda ids: self.tasks.start_call(method_name, method_args, method_kwargs, ids)(), indices
        )

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._ask(partial(self.tasks.apply, partial(is_wrapped, wrapper_class)), indices)

    def _adopt(self, tasks: ParallelizedTask) -> None:
        #: The pool, for ``save``, ``load``, ``episode_results`` and the like.
        self.tasks = tasks
        self.waiting = self.closed = False
        self._steps_in_one_call = keeps_methods(self, PoolVecEnv, "step_async", "step_wait")
        tasks.autoreset = True
        super().__init__(*self._count_and_spaces())

    def _count_and_spaces(self) -> tuple[int, Space, Space]:
        return len(self.tasks), observation_space_of(self.tasks), action_space_of(self.tasks)

    def _ids(self, indices: Any) -> list[int]:
        """Stable-Baselines3's ``indices`` are None, an int or several, and may be negative."""
        everyone = range(self.num_envs)
        listed = (
            everyone if indices is None else [indices] if isinstance(indices, int | np.integer) else indices
        )
        return [everyone[index] for index in listed]

    def _ask(self, ask_tasks: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        ids = self._ids(indices)
        # The pool takes each task at most once in a request.
        groups = [ids] if len(set(ids)) == len(ids) else [[each] for each in ids]
        return [answer for group in groups for answer in self._run(ask_tasks, group)]

    def _reset_infos(self) -> Sequence[Info]:
        return self.tasks.reset_infos

    def _reset_tasks(self, seeds: list[int | None], options: list[dict[str, Any]]) -> Any:
        each = [each or None for each in options]
        states = self._run(self.tasks.reset, seed=seeds, options=each, new_game=self._starts_new_games)
        self._reset_seeds()
        self._reset_options()
        if given := [task for task, each in enumerate(options) if each]:
            self.tasks.set_options(None, given)
        return states

    def _actions(self, actions: Any) -> Any:
        return actions

    def _kept(self, result: StepResult) -> VecStep:
        """Stable-Baselines3 keeps results across steps, and a pool with copy=False overwrites them."""
        if self.tasks.copy:
            return self._result(result)
        return self._result((copy_of(result[0]), result[1].copy(), result[2].copy(), result[3]))

    @abstractmethod
    def _result(self, result: StepResult) -> VecStep: ...


class _TasksVecEnv(PoolVecEnv):
    """Under the pool's own rules: it reports episodes as ``Monitor`` does, and needs no render mode."""

    def __init__(self, tasks: ParallelizedTask, render_mode: str | None) -> None:
        traits = tasks.apply(traits_of, 0)[0].rendering(render_mode)
        self.render_mode = traits.render_mode
        self._adopt(tasks)
        self.metadata = traits.metadata

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self.render_mode] * len(self._ids(indices))
        return super().get_attr(attr_name, indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Stable-Baselines3 trusts the episodes in the infos only if there is a ``Monitor``."""
        if wrapper_class is Monitor:
            return [True] * len(self._ids(indices))
        return super().env_is_wrapped(wrapper_class, indices)

    def _result(self, result: StepResult) -> VecStep:
        states, rewards, dones, lazy_infos = result
        if rewards.ndim > 1:
            raise vector_reward_error("Stable-Baselines3", self.tasks)
        infos = list(lazy_infos)
        for info, done in zip(infos, dones.tolist(), strict=True):
            if done:
                del info["reset_info"]
            else:
                info[TRUNCATED] = False
        return states, rewards.astype(np.float32), dones, infos


class _AgentsVecEnv(_TasksVecEnv):
    """A multi-agent pool, with a row for each agent. The rows of one task have the same attributes."""

    def __init__(self, tasks: ParallelizedTask, render_mode: str | None) -> None:
        self._rows = AgentRows(tasks)
        super().__init__(tasks, render_mode)
        self._has_mask_method = super().has_attr(masks.METHOD)

    def has_attr(self, attr_name: str) -> bool:
        return (attr_name == masks.METHOD and self._mask_size() > 0) or super().has_attr(attr_name)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        """``action_masks`` gives each row its own agent's mask. Without one, all actions are allowed."""
        if method_name != masks.METHOD or not (size := self._mask_size()):
            return super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        given = self.tasks.apply(mask_from_method) if self._has_mask_method else [None] * len(self.tasks)
        found, absent = self._rows.action_masks(given), self._rows.absent()
        return [
            np.ones(size, bool) if absent[row] or not np.any(found[row]) else found[row]
            for row in self._ids(indices)
        ]

    def _mask_size(self) -> int:
        space = self.action_space
        if isinstance(space, spaces.MultiBinary):
            return 2 * spaces.flatdim(space)
        return spaces.flatdim(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else 0

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Task ``i`` gets the seed ``seed + i`` at the next reset."""
        self._seeds: list[int | None] = self._rows.for_each_row(super().seed(seed)[: len(self.tasks)])
        return self._seeds

    def reset(self) -> Any:
        rows = self._rows
        return rows.states(
            self._reset_tasks(rows.for_each_task(self._seeds), rows.for_each_task(self._options))
        )

    def _reset_infos(self) -> list[Info]:
        return self._rows.reset_infos()

    def _count_and_spaces(self) -> tuple[int, Space, Space]:
        return len(self._rows), self._rows.observation_space, self._rows.action_space

    def _ask(self, ask_tasks: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        """Each task is asked once, however many of its rows are chosen."""
        tasks = list(map(self._rows.task_of, self._ids(indices)))
        distinct = list(dict.fromkeys(tasks))
        answers = dict(zip(distinct, self._run(ask_tasks, distinct), strict=True))
        return [answers[task] for task in tasks]

    def _actions(self, actions: Any) -> Any:
        self._absent_before = self._rows.absent()
        return self._rows.actions(actions)

    def _result(self, result: StepResult) -> VecStep:
        (states, rewards, _, task_infos), rows, absent = result, self._rows, self._absent_before
        steps = [step for task, info in enumerate(task_infos) for step in rows.steps(task, info, absent)]
        for step in steps:
            step.info.update({ABSENT: step.absent, TRUNCATED: step.truncated})
            if step.done:
                step.info["terminal_observation"] = step.last_state
        dones, infos = np.array([step.done for step in steps]), [step.info for step in steps]
        for task, info in enumerate(task_infos):
            # `evaluate_policy` waits for every row's episodes. One that sat out gets the others' mean return.
            for agent in info.get(SAT_OUT, ()):
                mean = info["episode"]["r"] / (len(rows.agents) - len(info[SAT_OUT]))
                row = rows.rows_of(task)[rows.agents.index(agent)]
                infos[row]["episode"] = {"r": mean, "l": info["episode"]["l"]}
        return rows.states(states), rewards.astype(np.float32).ravel(), dones, infos
