"""Gymnasium's ``AsyncVectorEnv`` and ``make_vec``."""

import copy
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space, clear_mpi_env_vars, iterate
from numpy.typing import NDArray

from deeprl_tasks.adapters.drop_in.pool import DropInPool, keeps_methods, with_own_errors
from deeprl_tasks.adapters.drop_in.task import ENDING, ending_in
from deeprl_tasks.adapters.gymnasium.arguments import masked_rows, seeds_from
from deeprl_tasks.adapters.gymnasium.infos import batched
from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.pool.caller.scheduler import StepResult
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.actions import Actions, take
from deeprl_tasks.pool.protocol.messages import Reset
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym.ids import find_spec
from deeprl_tasks.tasks.gym.spaces import equal_spaces

_Step: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]

_SAME_STEP = AutoresetMode.SAME_STEP


class _Pending(NamedTuple):
    """A call that has been started."""

    name: str
    finish: Callable[[], Any]
    #: Whether a wait for it has timed out. The next call then drops its result.
    overdue: bool = False


class AsyncVectorEnv(VectorEnv[Any, Any, Any]):
    """``gymnasium.vector.AsyncVectorEnv`` on a pool. ``docs/moving.rst`` lists the differences.

    ``pool_keywords`` are those of ``ParallelizedTask``, such as ``log_dir`` and ``on_failure``.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Any = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **pool_keywords: Any,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "A custom worker= cannot run here, since a process steps several envs in a loop of its own. "
                "Move its logic into a wrapper, or keep gymnasium.vector.AsyncVectorEnv."
            )
        _check_observation_mode(observation_mode)
        self.env_fns, self.shared_memory, self.copy, self.context = env_fns, shared_memory, copy, context
        self.daemon, self.worker, self.observation_mode = daemon, worker, observation_mode
        self.autoreset_mode, self.max_concurrency = AutoresetMode(autoreset_mode), max_concurrency
        self._pending: _Pending | None = None
        self._in_one_call = keeps_methods(self, AsyncVectorEnv, "step_async", "step_wait")
        keywords = {"start_method": context, "copy": copy, **_limited(max_concurrency), **pool_keywords}
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        with clear_mpi_env_vars():
            self._pool = pool = with_own_errors(DropInPool, env_fns, False, same_step, keywords)
        self.num_envs = len(pool)
        try:
            self._set_spaces(observation_mode)
            self.metadata = {**pool.get_attr("metadata", 0)[0], "autoreset_mode": self.autoreset_mode}
            self.render_mode = pool.get_attr("render_mode", 0)[0]
        except BaseException:
            pool.close()
            raise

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

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a reset. An int ``seed`` gives env ``i`` the seed ``seed + i``."""
        self._make_way("reset_async")
        seeds, rows = seeds_from(seed, self.num_envs), list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            options = dict(options)  # a copy, since wrappers read reset_mask from the original later
            rows = masked_rows(options.pop("reset_mask"), self.num_envs)
        keywords = [{"seed": seeds[row], "options": options} for row in rows]
        request = with_own_errors(self._pool.start_reset, rows, keywords)
        self._pending = _Pending("reset", partial(self._finish_reset, request))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        result: tuple[Any, Info] = self._wait("reset", timeout)
        return result

    def step(self, actions: Any) -> _Step:
        if self._in_one_call and not (self._pending or self.closed or self._finished()):
            return self._step_result(with_own_errors(self._pool.take_step, self._actions(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step. With ``NEXT_STEP``, the envs that have finished are reset instead."""
        self._make_way("step_async")
        pool, listed = self._pool, self._actions(actions)
        finished = self._finished()
        if self.autoreset_mode is AutoresetMode.DISABLED and finished:
            pool.step_past_ends()
            finished = []
        if not finished:
            with_own_errors(pool.start_step, listed)
            self._pending = _Pending("step", lambda: self._step_result(pool.finish_step()))
            return
        playing = sorted(set(range(self.num_envs)).difference(finished))
        if playing:
            with_own_errors(pool.start_step, take(listed, playing), playing)
        reset = with_own_errors(pool.start_reset, finished)
        self._pending = _Pending("step", partial(self._finish_step_and_reset, playing, reset))

    def step_wait(self, timeout: float | None = None) -> _Step:
        result: _Step = self._wait("step", timeout)
        return result

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env. An attribute that is no method is read."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._make_way("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call() cannot be used for {name!r}. Use the vector env's own {name}().")
        request = self._pool.start_call(name, args, kwargs)
        self._pending = _Pending("call", partial(self._pool.finish_call, request))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._wait("call", timeout))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as ``call``."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has one value for each env; anything else is for all."""
        self._make_way("set_attr")
        if not isinstance(values, list | tuple):
            with_own_errors(self._pool.set_attr, name, values)
            return
        if len(values) != self.num_envs:
            raise ValueError(f"Expected {self.num_envs} values, one per env, but found {len(values)}.")
        for row, value in enumerate(values):
            with_own_errors(self._pool.set_attr, name, value, row)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """The workers are killed with ``terminate``, or if a pending call outlasts ``timeout``."""
        pending, self._pending, self.closed = self._pending, None, True
        if pending and timeout is not None and not terminate:
            with suppress(Exception):
                terminate = not self._pool.finishes_within(timeout)
        with_own_errors(self._pool.terminate if terminate else self._pool.close)

    def __del__(self) -> None:
        """Do nothing. The pool closes itself when nothing refers to it any more."""

    def _set_spaces(self, mode: Any) -> None:
        observations: list[Any] = self._pool.each_observation_space
        self.single_action_space = self._pool.action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        single = self.single_observation_space = mode[1] if isinstance(mode, tuple) else observations[0]
        for row, (states, actions) in enumerate(zip(observations, self._pool.each_action_space, strict=True)):
            if not (equal_spaces if mode == "same" else is_space_dtype_shape_equiv)(single, states):
                raise RuntimeError(
                    f"Expected the observation space {single}, but env {row} has {states}. "
                    "If only the bounds differ, pass observation_mode='different'."
                )
            if not equal_spaces(actions, self.single_action_space):
                raise RuntimeError(
                    f"Expected the action space {self.single_action_space}, but env {row} has {actions}. "
                    "Wrap the envs so that they agree."
                )
        if isinstance(mode, tuple):
            self.observation_space = mode[0]
        elif mode == "same":
            self.observation_space = batch_space(single, self.num_envs)
        else:
            self.observation_space = batch_differing_spaces(observations)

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
        if timeout is not None and not with_own_errors(self._pool.finishes_within, timeout):
            self._pending = pending._replace(overdue=True)
            raise multiprocessing.TimeoutError(f"{name}_wait() has timed out after {timeout} s.")
        return with_own_errors(pending.finish)

    def _actions(self, actions: Any) -> Actions:
        plain = type(actions) is np.ndarray
        return self._pool.actions_for(
            actions if plain else iterate(self.action_space, actions), self.num_envs
        )

    def _finished(self) -> list[int]:
        return [] if self.autoreset_mode is _SAME_STEP else self._pool.finished

    def _finish_reset(self, request: Reset) -> tuple[Any, Info]:
        self._pool.finish_reset(request)
        return self._pool.present_states(), batched(self._reset_infos(request), self.num_envs)

    def _reset_infos(self, request: Reset) -> list[tuple[int, Info]]:
        infos = self._pool.reset_infos
        return [(row, infos[row]) for row in request.tasks]

    def _step_result(self, result: StepResult) -> _Step:
        states, rewards, dones, infos = result
        return states, rewards.copy(), *self._ends_and_infos(enumerate(infos), dones)

    def _finish_step_and_reset(self, playing: list[int], reset: Reset) -> _Step:
        self._pool.finish_reset(reset)
        rewards, dones = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        infos = self._reset_infos(reset)
        if playing:
            _, given, dones[playing], listed = self._pool.finish_step()
            rewards = np.zeros((self.num_envs, *given.shape[1:]))
            rewards[playing] = given
            infos = sorted([*infos, *zip(playing, listed, strict=True)], key=lambda pair: pair[0])
        return self._pool.present_states(), rewards, *self._ends_and_infos(infos, dones)

    def _ends_and_infos(
        self, infos: Iterable[tuple[int, Info]], dones: NDArray[np.bool_]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Info]:
        terminated, truncated = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        own = []
        for row, info in infos:
            if info and (dones[row] or ENDING in info):
                ending = ending_in(info)
                terminated[row], truncated[row] = ending.terminated, ending.truncated
                if self.autoreset_mode is AutoresetMode.SAME_STEP:
                    info = {"final_info": ending.info, "final_obs": ending.observation, **info["reset_info"]}
                else:
                    info = ending.info
            if info:
                own.append((row, info))
        return terminated, truncated, batched(own, self.num_envs) if own else {}


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """``gymnasium.make_vec``, giving our ``AsyncVectorEnv``. The pool's keywords go in ``vector_kwargs``.

    With the mode "sync" the envs run in this process. "vector_entry_point" is left to Gymnasium.
    """
    if isinstance(id, EnvSpec):
        # The spec of a vector env holds the arguments that made it.
        id = copy.deepcopy(id)
        saved, id.kwargs = id.kwargs, {}
        num_envs, wrappers = saved.pop("num_envs", num_envs), saved.pop("wrappers", wrappers)
        vectorization_mode = saved.pop("vectorization_mode", vectorization_mode)
        vector_kwargs, kwargs = saved.pop("vector_kwargs", vector_kwargs), saved | kwargs
    mode = getattr(vectorization_mode, "value", vectorization_mode) or "async"
    one_of("vectorization_mode", mode, ("async", "sync", "vector_entry_point"))
    if mode == "vector_entry_point":
        return gymnasium.make_vec(id, num_envs, mode, vector_kwargs, wrappers, **kwargs)
    env_fns = [partial(_make_wrapped, id, kwargs, wrappers or ())] * whole_number("num_envs", num_envs, 1)
    placement: dict[str, Any] = {"processes": 0} if mode == "sync" else {}
    envs = AsyncVectorEnv(env_fns, **placement | (vector_kwargs or {}))
    spec = id if isinstance(id, EnvSpec) else find_spec(id.rpartition(":")[2])
    if spec is not None:
        optional = {
            "num_envs": num_envs != 1 and num_envs,
            "vector_kwargs": vector_kwargs,
            "wrappers": wrappers,
        }
        envs.spec = copy.deepcopy(spec)
        envs.spec.kwargs |= kwargs | {name: value for name, value in optional.items() if value}
        envs.spec.kwargs["vectorization_mode"] = mode
    return envs


def _make_wrapped(id: str | EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Callable[[Any], Any]]) -> Any:
    env = gymnasium.make(id, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _check_observation_mode(mode: Any) -> None:
    if not isinstance(mode, tuple):
        one_of("observation_mode", mode, ("same", "different"))
    elif len(mode) != 2 or not all(isinstance(each, Space) for each in mode):
        raise TypeError(f"Expected the batch's space and one env's as observation_mode, but found {mode!r}.")


def _limited(max_concurrency: Any) -> dict[str, int]:
    """The pool's keywords for it. A process runs one env at a time."""
    if max_concurrency is None:
        return {}
    if not isinstance(max_concurrency, int | np.integer) or max_concurrency < 1:
        raise ValueError(f"max_concurrency must be None or at least 1, but is {max_concurrency!r}.")
    return {"processes": int(max_concurrency)} if max_concurrency < usable_cores() else {}
