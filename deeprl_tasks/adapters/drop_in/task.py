"""The pool behind ``AsyncVectorEnv`` and ``SubprocVecEnv``, which treats envs as their namesakes do."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import gymnasium

from deeprl_tasks.common.extras import require
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.failures import UnpicklableError
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask, Options, PoolHooks
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.pettingzoo import is_pettingzoo_env
from deeprl_tasks.tasks.gym.task import GymTask, is_env
from deeprl_tasks.tasks.state.formats import saved_as

T = TypeVar("T")


def pool_of(env_fns: Iterable[Callable[[], Any]], sb3: bool, keywords: dict[str, Any]) -> ParallelizedTask:
    """One ``DropInTask`` for each of ``env_fns``. ``keywords`` are those of ``ParallelizedTask``."""
    functions = list(env_fns) if isinstance(env_fns, Iterable) else []
    if not functions or not all(map(callable, functions)):
        raise TypeError(f"Expected a list of functions that each build an env, but found {env_fns!r:.80}.")
    if "autoreset" in keywords:
        raise TypeError("This class decides when envs are reset. Drop autoreset=.")
    # The namesakes wait for ever, and an env may take long to write a video.
    keywords = {"close_timeout": 60.0, **keywords}
    builders = {id(each): EnvBuilder(each, sb3) for each in functions}
    task_fns = [builders[id(each)] for each in functions]
    return with_own_errors(ParallelizedTask, task_fns, len(task_fns), **keywords)


def with_own_errors(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``function``. If an env raises, raise its exception and not the pool's ``TaskError``."""
    try:
        return function(*args, **kwargs)
    except TaskError as error:
        own = error.__cause__
        if isinstance(own, UnpicklableError) and own.kind is not None:
            stand_in, own = own, own.kind.__new__(own.kind)
            own.args, own.__cause__ = stand_in.args, stand_in.__cause__
        if type(error) is not TaskError or not isinstance(own, Exception):
            raise
        note = "\n".join(filter(None, (error.summary, error.advice)))
    vars(own).setdefault("__notes__", []).append(note)  # `add_note` fails on a frozen dataclass
    raise own


class EnvBuilder:
    """A ``task_fn`` that calls ``env_fn`` with no arguments. ``sb3`` chooses whose rules apply."""

    def __init__(self, env_fn: Callable[[], Any], sb3: bool) -> None:
        self.env_fn, self.sb3 = env_fn, sb3

    def __call__(self) -> "DropInTask":
        env = self.env_fn()
        if not is_env(env):
            raise TypeError(f"Expected each of env_fns to return an env, but one returned {env!r}.")
        if is_pettingzoo_env(env) or isinstance(env, MultiAgentTask):
            env.close()
            adapter = "to_sb3" if self.sb3 else "to_gymnasium"
            raise TypeError(
                f"Expected each of env_fns to return an env with one agent, but {env} has several. Use "
                f"{adapter}(ParallelizedTask(env_fn, n)), which gives each agent a row."
            )
        if isinstance(env, BaseTask):
            env.close()
            raise TypeError(
                f"Expected each of env_fns to return a Gymnasium env, but found the task {env}. Use "
                "gymnasium.make, or to_gymnasium(ParallelizedTask(task_fn, n)), or likewise to_sb3."
            )
        if self.sb3 and not isinstance(env, gymnasium.Env):
            env = vars(require("stable_baselines3.common.vec_env.patch_gym", "sb3"))["_patch_env"](env)
        return DropInTask(env, self.sb3)


@saved_as("DropInTask")
class DropInTask(GymTask):
    """Steps and resets ``env`` through all its wrappers, and checks nothing."""

    def __init__(self, env: Any, sb3: bool) -> None:
        super().__init__(env)
        self.attribute_access = _EnvAttributes(env, sb3)
        self._sb3 = sb3
        # An unseeded env makes its generator on first use, but a snapshot needs it before the first reset.
        getattr(envs.innermost(env), "np_random", None)

    def pool_hooks(self) -> PoolHooks:
        return replace(
            super().pool_hooks(), reset=self._reset, automatic_reset=self._reset_plainly, as_given=True
        )

    def _checked(self, action: Any) -> Any:
        return action

    def _reset(self, seed: int | None, options: Options) -> Any:
        # Stable-Baselines3 passes options only if it has some.
        keywords = {} if self._sb3 and options is None else {"options": options}
        state, self.reset_info = self.env.reset(seed=seed, **keywords)
        return state

    def _reset_plainly(self, seed: int | None, options: Options) -> Any:
        if options is not None:
            return self._reset(seed, options)
        state, self.reset_info = self.env.reset()
        return state


class _EnvAttributes:
    """Reaches the env's attributes, and never the task's."""

    def __init__(self, env: Any, sb3: bool) -> None:
        self._env, self._sb3 = env, sb3

    def get(self, name: str) -> Any:
        find = getattr(self._env, "get_wrapper_attr", None)
        return find(name) if find else getattr(self._env, name)

    def set(self, name: str, value: Any) -> None:
        if self._sb3 or not hasattr(self._env, "set_wrapper_attr"):
            setattr(self._env, name, value)  # Stable-Baselines3 sets it on the outermost wrapper
        else:
            self._env.set_wrapper_attr(name, value)
