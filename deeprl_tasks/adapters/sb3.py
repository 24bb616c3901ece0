"""A pool as a Stable-Baselines3 ``VecEnv``. ``to_sb3`` and ``SubprocVecEnv`` both give one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from deeprl_tasks.adapters import inspection
from deeprl_tasks.adapters.rows import ABSENT, AgentRows, Rows
from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.agents.layout import SAT_OUT
from deeprl_tasks.pool.protocol.infos import Infos
from deeprl_tasks.pool.worker.rollout.driver import mask_from_method
from deeprl_tasks.tasks.base import TRUNCATED, Info, derived
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.tasks.gym.spaces import Space, copy_of

VecEnv: Any = require("stable_baselines3.common.vec_env", "sb3").VecEnv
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
    if tasks.agents:
        return _AgentsVecEnv(AgentRows(tasks), render_mode)
    return _TasksVecEnv(Rows(tasks), render_mode)


class PoolVecEnv(VecEnv):  # type: ignore[misc]
    """A pool behind Stable-Baselines3's ``VecEnv`` interface. A subclass says what a step gives."""

    #: Calls a method of the pool, and raises its errors as this interface's users expect them.
    _run: Callable[..., Any] = staticmethod(inspection.with_attribute_errors)
    #: Whether ``reset`` also starts a new game after a lost life.
    _starts_new_games = True

    def __init__(self, rows: Rows) -> None:
        #: The pool, for ``save``, ``load``, ``episode_results`` and the like.
        self.tasks, self._rows = rows.tasks, rows
        self.waiting = self.closed = False
        self._steps_in_one_call = inspection.keeps_methods(self, PoolVecEnv, "step_async", "step_wait")
        self.tasks.autoreset = True
        super().__init__(len(rows), *rows.spaces())
        delattr(self, "reset_infos")  # the empty ones that `VecEnv` assigns

    @derived
    def reset_infos(self) -> Sequence[Info]:
        """Read from the pool, so that they are right after a load too."""
        return self._rows.reset_infos()

    def reset(self) -> Any:
        """Uses what ``seed`` and ``set_options`` were given, once."""
        seeds = self._rows.for_each_task(self._seeds)
        options = [each or None for each in self._rows.for_each_task(self._options)]
        states = self._run(self.tasks.reset, seed=seeds, options=options, new_game=self._starts_new_games)
        self._reset_seeds()
        self._reset_options()
        if given := [task for task, each in enumerate(options) if each]:
            self.tasks.set_options(None, given)
        return self._rows.states(states)

    def step(self, actions: Any) -> VecStep:
        if self._steps_in_one_call:
            return self._kept(*self._run(self.tasks.step, self._rows.actions(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._run(self.tasks.send, self._rows.actions(actions))
        self.waiting = True

    def step_wait(self) -> VecStep:
        if not self.waiting:
            raise NotReady("Nothing is pending. Call step_async() before step_wait().")
        self.waiting = False
        return self._kept(*self._run(self.tasks.recv)[1])

    def close(self) -> None:
        self.closed = True
        self._run(self.tasks.close)

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._run(self.tasks.apply, partial(inspection.has_attribute, attr_name)))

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
        return self._ask(partial(self.tasks.apply, partial(inspection.is_wrapped, wrapper_class)), indices)

    def _ids(self, indices: Any) -> list[int]:
        """Stable-Baselines3's ``indices`` are None, an int or several, and may be negative."""
        listed = self._get_indices(int(indices) if isinstance(indices, np.integer) else indices)
        return [range(self.num_envs)[index] for index in listed]

    def _ask(self, ask_tasks: Callable[[list[int]], list[Any]], indices: Any) -> list[Any]:
        """A task is asked once, however many of its rows are chosen, and again for a row that comes twice."""
        rows = self._ids(indices)
        if len(set(rows)) < len(rows):
            return [answer for row in rows for answer in self._ask(ask_tasks, row)]
        tasks = [row // self._rows.width for row in rows]
        distinct = list(dict.fromkeys(tasks))
        answers = dict(zip(distinct, self._run(ask_tasks, distinct), strict=True))
        return [answers[task] for task in tasks]

    def _kept(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VecStep:
        """Stable-Baselines3 keeps results across steps, and a pool with copy=False overwrites them."""
        if self.tasks.copy:
            return self._result(states, rewards, dones, infos)
        return self._result(copy_of(states), rewards.copy(), dones.copy(), infos)

    @abstractmethod
    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VecStep: ...


class _TasksVecEnv(PoolVecEnv):
    """Under the pool's own rules: it reports episodes as ``Monitor`` does, and needs no render mode."""

    def __init__(self, rows: Rows, render_mode: str | None) -> None:
        traits = rows.tasks.apply(inspection.traits_of, 0)[0].rendering(render_mode)
        self.render_mode = traits.render_mode
        super().__init__(rows)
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

    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VecStep:
        if rewards.ndim > 1:
            raise inspection.vector_reward_error("Stable-Baselines3", self.tasks)
        for info, done in zip(infos, dones.tolist(), strict=True):
            if done:
                del info["reset_info"]
            else:
                info[TRUNCATED] = False
        return states, rewards.astype(np.float32), dones, list(infos)


class _AgentsVecEnv(_TasksVecEnv):
    """A multi-agent pool, with a row for each agent."""

    _rows: AgentRows

    def __init__(self, rows: AgentRows, render_mode: str | None) -> None:
        super().__init__(rows, render_mode)
        self._has_mask_method = super().has_attr(masks.METHOD)
        self._mask_size = _mask_size(self.action_space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Task ``i`` gets the seed ``seed + i`` at the next reset."""
        self._seeds: list[int | None] = self._rows.for_each_row(super().seed(seed)[: len(self.tasks)])
        return self._seeds

    def has_attr(self, attr_name: str) -> bool:
        return (attr_name == masks.METHOD and self._mask_size > 0) or super().has_attr(attr_name)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        """``action_masks`` gives each row its own agent's mask. Without one, all actions are allowed."""
        if method_name != masks.METHOD or not self._mask_size:
            return super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        given = self.tasks.apply(mask_from_method) if self._has_mask_method else [None] * len(self.tasks)
        found, absent = self._rows.action_masks(given), self._rows.absent()
        return [
            np.ones(self._mask_size, bool) if absent[row] or not np.any(found[row]) else found[row]
            for row in self._ids(indices)
        ]

    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VecStep:
        rows = self._rows
        steps = rows.steps(infos, rows.absent_before)
        for step in steps:
            step.info.update({ABSENT: step.absent, TRUNCATED: step.truncated})
            if step.done:
                step.info["terminal_observation"] = step.last_state
        dones, own = np.array([step.done for step in steps]), [step.info for step in steps]
        for task, info in enumerate(infos):
            # `evaluate_policy` waits for every row's episodes. One that sat out gets the others' mean return.
            for agent in info.get(SAT_OUT, ()):
                mean = info["episode"]["r"] / (rows.width - len(info[SAT_OUT]))
                row = task * rows.width + rows.agents.index(agent)
                own[row]["episode"] = {"r": mean, "l": info["episode"]["l"]}
        return rows.states(states), rewards.astype(np.float32).ravel(), dones, own


def _mask_size(space: Space) -> int:
    """The length of sb3-contrib's mask for ``space``, or 0 if it has none."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)
    return spaces.flatdim(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else 0
