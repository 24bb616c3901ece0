"""Gymnasium's ``SyncVectorEnv``, ``AsyncVectorEnv`` and ``make_vec``."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, clear_mpi_env_vars, concatenate, iterate

from deeprl_tasks.adapters.drop_in.task import pool_of, with_own_errors
from deeprl_tasks.adapters.gymnasium.infos import batched
from deeprl_tasks.adapters.gymnasium.vector import PoolVectorEnv, VectorStep
from deeprl_tasks.adapters.rows import Rows
from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import accelerate
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym.ids import find_spec
from deeprl_tasks.tasks.gym.spaces import equal_spaces

_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
_CONTAINERS = (dict, np.ndarray)
# What `SyncVectorEnv` takes. Any other keyword is for a pool.
_SYNC_KEYWORDS = {"copy", "observation_mode", "autoreset_mode"}


class SyncVectorEnv(gymnasium.vector.SyncVectorEnv):
    """``gymnasium.vector.SyncVectorEnv`` with kernels on its envs, which run in this process."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        allow_drawing_without_display()
        super().__init__(*args, **kwargs)
        for env in self.envs:
            accelerate(env)

    def step(self, actions: Any) -> VectorStep:
        mode, finished = self.autoreset_mode, self._autoreset_envs.tolist()
        if mode is _DISABLED and any(finished):
            return super().step(actions)  # which refuses
        states: list[Any] = self._env_obs
        rewards, terminations, truncations = self._rewards, self._terminations, self._truncations
        infos = []
        reward: Any
        for row, (env, action) in enumerate(zip(self.envs, iterate(self.action_space, actions), strict=True)):
            if finished[row] and mode is not _SAME_STEP:
                (state, info), reward, terminated, truncated = env.reset(), 0.0, False, False
            else:
                state, reward, terminated, truncated, info = env.step(action)
            rewards[row], terminations[row], truncations[row] = reward, terminated, truncated
            info = _copied(info) if info else {}
            if (terminated or truncated) and mode is _SAME_STEP:
                ending = {"final_obs": state, "final_info": info}
                state, info = env.reset()
                info = ending | _copied(info)
            states[row] = state
            infos.append(info)
        self._autoreset_envs = terminations | truncations
        return self._stacked(states), rewards.copy(), terminations.copy(), truncations.copy(), batched(infos)

    def _stacked(self, states: list[Any]) -> Any:
        batch = self._observations
        if type(batch) is np.ndarray and (stacked := np.array(states)).shape == batch.shape:
            np.copyto(batch, stacked)
            return batch.copy() if self.copy else batch
        self._observations = concatenate(self.single_observation_space, states, batch)
        return copy.deepcopy(self._observations) if self.copy else self._observations


def _copied(info: Info) -> Info:
    """Infos are batched after all envs have stepped. A reset or another env may change them before that."""
    copied = dict(info)
    for key, value in info.items():
        if isinstance(value, _CONTAINERS):
            copied[key] = _copied(value) if isinstance(value, dict) else value.copy()
    return copied


class AsyncVectorEnv(PoolVectorEnv):
    """``gymnasium.vector.AsyncVectorEnv`` on a pool. The manual lists the differences.

    ``pool_keywords`` are those of ``ParallelizedTask``, such as ``log_dir`` and ``on_failure``.
    """

    _run = staticmethod(with_own_errors)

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
        self.max_concurrency, autoreset_mode = max_concurrency, AutoresetMode(autoreset_mode)
        keywords = {"start_method": context, "copy": copy, **_limited(max_concurrency), **pool_keywords}
        with clear_mpi_env_vars():
            pool = pool_of(env_fns, False, keywords)
        try:
            (metadata,), (render_mode,) = pool.get_attr("metadata", 0), pool.get_attr("render_mode", 0)
            self._adopt(Rows(pool), autoreset_mode, metadata, render_mode)
            self._copies_states = False
            self._join_spaces(observation_mode)
        except BaseException:
            pool.close()
            raise

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if name in ("reset", "step", "close"):
            self._make_way("call_async")
            raise ValueError(f"call() cannot be used for {name!r}. Use the vector env's own {name}().")
        super().call_async(name, *args, **kwargs)

    def _join_spaces(self, mode: Any) -> None:
        observations, actions = map(self._pool.get_attr, ("observation_space", "action_space"))
        single = mode[1] if isinstance(mode, tuple) else observations[0]
        for row, (states, choices) in enumerate(zip(observations, actions, strict=True)):
            if not (equal_spaces if mode == "same" else is_space_dtype_shape_equiv)(single, states):
                raise RuntimeError(
                    f"Expected the observation space {single}, but env {row} has {states}. "
                    "If only the bounds differ, pass observation_mode='different'."
                )
            if not equal_spaces(choices, actions[0]):
                raise RuntimeError(
                    f"Expected the action space {actions[0]}, but env {row} has {choices}. "
                    "Wrap the envs so that they agree."
                )
        self._set_spaces(single, actions[0])
        if mode != "same":
            self.observation_space = (
                mode[0] if isinstance(mode, tuple) else batch_differing_spaces(observations)
            )

    def _actions(self, actions: Any) -> Any:
        has_rows = type(actions) is np.ndarray and self.action_space.shape  # a Tuple's parts come first
        return actions if has_rows else iterate(self.action_space, actions)


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """``gymnasium.make_vec``, giving our ``AsyncVectorEnv``. The pool's keywords go in ``vector_kwargs``.

    The mode "sync" gives our ``SyncVectorEnv``, or with such keywords a pool in this process.
    "vector_entry_point" is left to Gymnasium, and is the default for an id whose own package offers one, as
    ale-py does.
    """
    if isinstance(id, EnvSpec):
        # The spec of a vector env holds the arguments that made it.
        id = copy.deepcopy(id)
        saved, id.kwargs = id.kwargs, {}
        num_envs, wrappers = saved.pop("num_envs", num_envs), saved.pop("wrappers", wrappers)
        vectorization_mode = saved.pop("vectorization_mode", vectorization_mode)
        vector_kwargs, kwargs = saved.pop("vector_kwargs", vector_kwargs), saved | kwargs
    spec = id if isinstance(id, EnvSpec) else _spec_of(id)
    mode = getattr(vectorization_mode, "value", vectorization_mode)
    if not mode:
        mode = (
            "vector_entry_point" if _plays_another_game(spec) and not (wrappers or vector_kwargs) else "async"
        )
    one_of("vectorization_mode", mode, ("async", "sync", "vector_entry_point"))
    if mode == "vector_entry_point":
        return gymnasium.make_vec(id, num_envs, mode, vector_kwargs, wrappers, **kwargs)
    env_fns = [partial(_make_wrapped, id, kwargs, wrappers or ())] * whole_number("num_envs", num_envs, 1)
    keywords = vector_kwargs or {}
    envs: VectorEnv[Any, Any, Any]
    if mode == "sync" and keywords.keys() <= _SYNC_KEYWORDS:
        envs = SyncVectorEnv(env_fns, **keywords)
    else:
        placement: dict[str, Any] = {"processes": 0} if mode == "sync" else {}
        envs = AsyncVectorEnv(env_fns, **placement | keywords)
    if spec is not None:
        optional = {"num_envs": num_envs != 1 and num_envs, "vector_kwargs": keywords, "wrappers": wrappers}
        envs.spec = copy.deepcopy(spec)
        envs.spec.kwargs |= kwargs | {name: value for name, value in optional.items() if value}
        envs.spec.kwargs["vectorization_mode"] = mode
    return envs


def _spec_of(id: str) -> EnvSpec | None:
    module, _, name = id.rpartition(":")
    if module:
        import_module(module)
    return find_spec(name)


def _plays_another_game(spec: EnvSpec | None) -> bool:
    """Whether the id's vector entry point may differ from its env. ale-py's shrinks and stacks the frames."""
    entry_point = spec and spec.vector_entry_point
    return bool(entry_point) and not str(entry_point).startswith("gymnasium.")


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
