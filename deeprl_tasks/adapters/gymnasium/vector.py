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

from deeprl_tasks.adapters.gymnasium.arguments import masked_rows, seeds_from
from deeprl_tasks.adapters.gymnasium.infos import GAME, batched, drop_episode
from deeprl_tasks.adapters.inspection import (
    action_space_of,
    keeps_methods,
    observation_space_of,
    traits_of,
    with_attribute_errors,
)
from deeprl_tasks.errors import NotReady
from deeprl_tasks.monitor.recorder import add_episode
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.batches import with_rows
from deeprl_tasks.pool.protocol.infos import Ending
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
    """The pool ``tasks`` as a ``VectorEnv``. It sets the pool's mode, and closes it in ``close``.

    It keeps nothing about the episodes under way, so it goes on exactly from a snapshot of the pool.
    """

    #: Calls a method of the pool, and raises its errors as this interface's users expect them.
    _run: Callable[..., Any] = staticmethod(with_attribute_errors)
    _pending: _Pending | None = None

    def __init__(
        self, tasks: ParallelizedTask, autoreset_mode: AutoresetMode, render_mode: str | None
    ) -> None:
        self._adopt(tasks, autoreset_mode)
        self._traits = tasks.apply(traits_of)
        first = self._traits[0].rendering(render_mode)
        self.metadata = {**first.metadata, "autoreset_mode": autoreset_mode}
        self.render_mode = first.render_mode
        self._set_spaces(observation_space_of(tasks), action_space_of(tasks), len(tasks))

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
            rows = masked_rows(options.pop("reset_mask"), self.num_envs)
        self._pending = _Pending("reset", self._run(self._start_reset, rows, seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        result: tuple[Any, Info] = self._wait("reset", timeout)
        return result

    def step(self, actions: Any) -> VectorStep:
        if self._steps_in_one_call and not (self._pending or self.closed):
            return self._result(self._run(self._pool.step, self._actions(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._make_way("step_async")
        self._run(self._pool.send, self._actions(actions))
        self._pending = _Pending("step", lambda: self._result(self._pool.recv()[1]))

    def step_wait(self, timeout: float | None = None) -> VectorStep:
        result: VectorStep = self._wait("step", timeout)
        return result

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env. An attribute that is no method is read."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._make_way("call_async")
        self._pending = _Pending("call", self._pool.start_call(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._wait("call", timeout))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as ``call``, as it is in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has one value for each env; anything else is for all."""
        self._make_way("set_attr")
        if not isinstance(values, list | tuple):
            self._run(self._pool.set_attr, name, values)
        elif len(values) != len(self._pool):
            raise ValueError(f"Expected {len(self._pool)} values, one per env, but found {len(values)}.")
        else:
            for row, value in enumerate(values):
                self._run(self._pool.set_attr, name, value, row)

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

    def _adopt(self, tasks: ParallelizedTask, autoreset_mode: AutoresetMode) -> None:
        self._pool, self.autoreset_mode = tasks, autoreset_mode
        self._steps_in_one_call = keeps_methods(self, PoolVectorEnv, "step_async", "step_wait")
        self._copies_states = not tasks.copy
        tasks.autoreset_mode = autoreset_mode

    def _set_spaces(self, observation_space: Space, action_space: Space, count: int) -> None:
        self.num_envs = count
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, count)
        self.action_space = batch_space(action_space, count)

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
        pool, tasks = self._pool, range(len(self._pool)) if rows is None else rows
        seeds, before = seeds_from(seed, len(pool)), None if len(tasks) == len(pool) else pool.latest_states()
        if before is None and len(tasks) < len(pool):
            raise NotReady(
                "A reset with a reset_mask keeps the other tasks' states. Reset all of them first."
            )
        keywords = self._reset_keywords(options, is_partial=rows is not None)
        finish_reset = pool.start_reset(tasks, seed=[seeds[task] for task in tasks], **keywords)

        def finish() -> tuple[Any, Info]:
            states = finish_reset()
            if keywords["options"] is not None:
                pool.set_options(None, tasks)
            if before is not None:
                states = with_rows(Layout(observation_space_of(pool)), before, list(tasks), states)
            reset, infos = set(tasks), pool.reset_infos
            own = [self._own_info(task, info) if task in reset else {} for task, info in enumerate(infos)]
            return copy_of(states), batched(own)

        return finish

    def _result(self, result: StepResult) -> VectorStep:
        states, rewards, _, infos = result
        own = infos.own()
        if endings := infos.endings():
            own = own or [{} for _ in range(self.num_envs)]
        own = own and self._own_infos(own, endings)
        for ending in endings:
            if own and ending.reset_info is not None:
                last = {"final_info": own[ending.position], "final_obs": ending.last_state}
                own[ending.position] = last | ending.reset_info
        states = copy_of(states) if self._copies_states else states
        return states, rewards.copy(), infos.terminated, infos.truncated, batched(own) if own else {}

    # The pool's own rules. `AsyncVectorEnv` has those of its namesake instead.

    def _actions(self, actions: Any) -> Any:
        return actions

    def _reset_keywords(self, options: Any, is_partial: bool) -> dict[str, Any]:
        return {"options": options or None, "new_game": not is_partial}

    def _own_info(self, task: int, info: Info) -> Info:
        return drop_episode(info, self._traits[task])

    def _own_infos(self, infos: list[Info], endings: list[Ending]) -> list[Info]:
        for ending in endings:
            if ending.episode:
                add_episode(infos[ending.position], ending.episode)
        own = [self._own_info(task, info) if "episode" in info else info for task, info in enumerate(infos)]
        for ending in endings:
            # If the game ended in the reset after a lost life, it must count once.
            if ending.reset_info and GAME in self._own_info(ending.position, ending.reset_info):
                own[ending.position].pop(GAME, None)
        return own
