"""A pool as a ``gymnasium.vector.VectorEnv``. ``to_gymnasium`` and ``AsyncVectorEnv`` both give one."""

import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from deeprl_tasks.adapters.gymnasium.infos import GAME, batched, drop_episode
from deeprl_tasks.adapters.inspection import Traits, keeps_methods, traits_of, with_attribute_errors
from deeprl_tasks.adapters.rows import Rows
from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.errors import NotReady
from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.batches import with_rows
from deeprl_tasks.pool.protocol.infos import Ending, Infos
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym.spaces import Space, copy_of

VectorStep: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]
Seeds: TypeAlias = int | Sequence[int | None] | None


class _Pending(NamedTuple):
    """A call that has been started."""

    name: str
    finish: Callable[[], Any]
    #: Whether a wait for it has timed out. The next call then drops its result.
    overdue: bool = False


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """The ``rows`` of a pool as a ``VectorEnv``. It sets the pool's mode, and closes it in ``close``.

    It keeps nothing about the episodes under way, so it goes on exactly from a snapshot of the pool.
    """

    #: Calls a method of the pool, and raises its errors as this interface's users expect them.
    _run: Callable[..., Any] = staticmethod(with_attribute_errors)
    _pending: _Pending | None = None
    #: Of each task. None for ``AsyncVectorEnv``, which passes on options and infos just as they are.
    _traits: list[Traits] | None = None

    def __init__(self, rows: Rows, autoreset_mode: AutoresetMode, render_mode: str | None) -> None:
        self._traits = rows.tasks.apply(traits_of)
        first = self._traits[0].rendering(render_mode)
        self._adopt(rows, autoreset_mode, first.metadata, first.render_mode)
        self._set_spaces(*rows.spaces())

    @property
    def tasks(self) -> ParallelizedTask:
        """The pool, for ``save``, ``load``, ``episode_results`` and the like."""
        if self._pending:
            self._make_way("tasks")
        return self._pool

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset. An int ``seed`` gives env ``i`` the seed ``seed + i``. ``options`` are used once."""
        self._make_way("reset_async")
        rows = None
        if options is not None and "reset_mask" in options:
            options = dict(options)  # a copy, since wrappers read reset_mask from the original later
            rows = _masked_rows(options.pop("reset_mask"), self.num_envs)
        self._pending = _Pending("reset", self._run(self._start_reset, rows, seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        return self._wait("reset", timeout)  # type: ignore[no-any-return]

    def step(self, actions: Any) -> VectorStep:
        if self._steps_in_one_call and not (self._pending or self.closed):
            return self._result(*self._run(self._pool.step, self._actions(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._make_way("step_async")
        self._run(self._pool.send, self._actions(actions))
        self._pending = _Pending("step", lambda: self._result(*self._pool.recv()[1]))

    def step_wait(self, timeout: float | None = None) -> VectorStep:
        return self._wait("step", timeout)  # type: ignore[no-any-return]

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env. An attribute that is no method is read."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._make_way("call_async")
        self._pending = _Pending("call", self._pool.start_call(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._rows.for_each_row(self._wait("call", timeout)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as ``call``, as it is in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has one value for each row; anything else is for all."""
        self._make_way("set_attr")
        if not isinstance(values, list | tuple):
            self._run(self._pool.set_attr, name, values)
        elif len(values) != self.num_envs:
            raise ValueError(f"Expected {self.num_envs} values, one per row, but found {len(values)}.")
        else:
            for task, value in enumerate(self._rows.for_each_task(values)):
                self._run(self._pool.set_attr, name, value, task)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """The workers are killed with ``terminate``, or if a pending call outlasts ``timeout``."""
        pending, self._pending, self.closed = self._pending, None, True
        try:
            if pending and not pending.overdue:
                gymnasium.logger.warn(f"`close` was called while a {pending.name} was pending.")
            if pending and timeout is not None and not terminate:
                with suppress(Exception):
                    terminate = not self._pool.finishes_within(timeout)
        finally:
            self._run(self._pool.terminate if terminate else self._pool.close)

    def __del__(self) -> None:
        """Do nothing. Gymnasium 1.2 would close the pool here, though the caller may still use it."""

    def _adopt(self, rows: Rows, mode: AutoresetMode, metadata: Any, render_mode: str | None) -> None:
        self._rows, self._pool, self.num_envs = rows, rows.tasks, len(rows)
        self.metadata, self.render_mode = {**metadata, "autoreset_mode": mode}, render_mode
        self.autoreset_mode = self._pool.autoreset_mode = mode
        self._steps_in_one_call = keeps_methods(self, PoolVectorEnv, "step_async", "step_wait")
        self._copies_states = not self._pool.copy

    def _set_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, self.num_envs)
        self.action_space = batch_space(action_space, self.num_envs)

    def _make_way(self, method: str) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"`{method}` cannot be used after close(). Make a new vector env.")
        if pending := self._pending:
            if not pending.overdue:
                message = f"`{method}` must wait for the pending {pending.name}. Call {pending.name}_wait()."
                raise AlreadyPendingCallError(message, pending.name)
            self._wait(pending.name, None)

    def _wait(self, name: str, timeout: float | None) -> Any:
        if self.closed:
            self._make_way(f"{name}_wait")
        pending = self._pending
        if pending is None or pending.name != name:
            raise NoAsyncCallError(f"No {name} is pending. Call {name}_async() before {name}_wait().", name)
        self._pending = None
        if timeout is not None and not self._run(self._pool.finishes_within, timeout):
            self._pending = pending._replace(overdue=True)
            raise multiprocessing.TimeoutError(f"{name}_wait() has timed out after {timeout} s.")
        return self._run(pending.finish)

    def _start_reset(
        self, rows: list[int] | None, seed: Seeds, options: Any
    ) -> Callable[[], tuple[Any, Info]]:
        """Start to reset the envs in ``rows``, or all if None. Returns what waits for the result."""
        pool = self._pool
        tasks = range(len(pool)) if rows is None else self._rows.tasks_to_reset(rows)
        seeds, before = self._seeds(seed), None
        if len(tasks) < len(pool) and (before := pool.latest_states()) is None:
            raise NotReady(
                "A reset with a reset_mask keeps the other tasks' states. Reset all of them first."
            )
        options, new_game = (options or None, rows is None) if self._traits else (options, False)
        wait = pool.start_reset(
            tasks, seed=[seeds[task] for task in tasks], options=options, new_game=new_game
        )

        def finish() -> tuple[Any, Info]:
            states = wait()
            if options is not None:
                pool.set_options(None, tasks)
            if before is not None:
                states = with_rows(Layout(pool.observation_space), before, list(tasks), states)
            chosen = set(rows or range(self.num_envs))
            infos = [info if row in chosen else {} for row, info in enumerate(self._reset_infos())]
            return self._rows.states(states), batched(infos)

        return finish

    def _seeds(self, seed: Any) -> Sequence[int | None]:
        """Each task's. An int gives task ``i`` the seed ``seed + i``, and a list has one for each row."""
        if seed is None:
            return [None] * len(self._pool)
        if not isinstance(seed, Sequence | np.ndarray):
            return [whole_number("seed", seed) + task for task in range(len(self._pool))]
        if len(seed) != self.num_envs:
            raise ValueError(f"Expected an int or {self.num_envs} seeds, one per row, but found {len(seed)}.")
        return self._rows.for_each_task(list(seed))

    def _reset_infos(self) -> list[Info]:
        infos = self._pool.reset_infos
        return list(map(drop_episode, infos, self._traits)) if self._traits else infos

    def _actions(self, actions: Any) -> Any:
        return self._rows.actions(actions)

    def _result(self, states: Any, rewards: Any, dones: Any, infos: Infos) -> VectorStep:
        endings = infos.endings()
        own = infos.own() or ([{} for _ in range(self.num_envs)] if endings else [])
        if own and self._traits:
            _keep_episodes_apart(own, endings, self._traits)
        for ending in endings:
            if ending.reset_info is not None:
                last = {"final_info": own[ending.position], "final_obs": ending.last_state}
                own[ending.position] = last | ending.reset_info
        states = copy_of(states) if self._copies_states else states
        return states, rewards.copy(), infos.terminated, infos.truncated, batched(own) if own else {}


def _keep_episodes_apart(infos: list[Info], endings: list[Ending], traits: list[Traits]) -> None:
    """Apply ``drop_episode`` to a step's infos and to those of its resets, with the pool's own records."""
    for ending in endings:
        if ending.episode:
            add_episode(infos[ending.position], ending.episode)
    for task, info in enumerate(infos):
        if "episode" in info:
            drop_episode(info, traits[task])
    for ending in endings:
        # If the game ended in the reset after a lost life, it must count once.
        if ending.reset_info and GAME in drop_episode(ending.reset_info, traits[ending.position]):
            infos[ending.position].pop(GAME, None)


def _masked_rows(mask: Any, count: int) -> list[int]:
    if not (isinstance(mask, np.ndarray) and mask.dtype == bool):
        raise TypeError(f"reset_mask must be a numpy array of bools, but is {mask!r}.")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"reset_mask must have {count} bools, one or more of them True, but is {mask}.")
    return [row for row in range(count) if mask[row]]
