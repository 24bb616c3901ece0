"""A task that hands its env exactly what Gymnasium's or Stable-Baselines3's worker would."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import TRUNCATED, Info, Options
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.pettingzoo import is_pettingzoo_env
from deeprl_tasks.tasks.gym.task import GymTask, is_env
from deeprl_tasks.tasks.state.formats import saved_as

# Snapshots store the next two keys.
#: Reset options with this key hold the keywords for the env's `reset`.
KEYWORDS = "reset keywords"
#: A dict with this key holds an action that reaches the env as it is.
AS_GIVEN = "action as given"
#: The key of a last step's info that has its `Ending`.
ENDING = "drop-in ending"

# Where a Mersenne Twister stands right after it was seeded.
_SEEDED_POSITION = 624


class Ending(NamedTuple):
    """What an env returned in the step that ended an episode, before the pool added to it."""

    observation: Any
    terminated: bool
    truncated: bool
    info: Info


def ending_in(info: Info) -> Ending:
    """From the pool's info of a last step. That lacks ``ENDING`` if the pool's own keys tell all."""
    ending: Ending | None = info.get(ENDING)
    if ending is not None:
        return ending
    own = {"restarted": True} if "restarted" in info else {}
    return Ending(info["terminal_observation"], not info[TRUNCATED], info[TRUNCATED], own)


class EnvBuilder:
    """A ``task_fn`` that calls ``env_fn`` with no arguments. ``sb3`` chooses whose rules apply."""

    def __init__(self, env_fn: Callable[[], Any], sb3: bool) -> None:
        self.env_fn, self.sb3 = env_fn, sb3

    def __call__(self) -> "DropInTask":
        before = _global_generators()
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
        if self.sb3 and not isinstance(env, gymnasium.Env):
            env = vars(require("stable_baselines3.common.vec_env.patch_gym", "sb3"))["_patch_env"](env)
        task = DropInTask(env, self.sb3)
        for was, now in zip(before, _global_generators(), strict=True):
            if now != was and now[-1] == _SEEDED_POSITION:
                task.needs_process = "their functions seed a global random generator"
        return task


@saved_as("DropInTask")
class DropInTask(GymTask):
    """Steps and resets ``env`` through all its wrappers, and checks nothing."""

    def __init__(self, env: Any, sb3: bool) -> None:
        super().__init__(env)
        self.attribute_access = _EnvAttributes(env, sb3)
        self._has_scalar_actions = getattr(self.action_space, "shape", None) == ()
        self._state_dtype = getattr(self.observation_space, "dtype", None)
        self._ended = False
        # An unseeded env makes its generator on first use, but a snapshot needs it before the first reset.
        getattr(envs.innermost(env), "np_random", None)

    def _checked(self, action: Any) -> Any:
        return action

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        self._ended = False
        if options is None or KEYWORDS not in options:
            return super()._restart(seed, options)
        keywords = options[KEYWORDS]
        if keywords["seed"] is None:
            keywords = {**keywords, "seed": seed}  # the pool has one only if it was given `seed=`
        state, info = self.env.reset(**keywords)
        return state, info

    def _advance(self, action: Any) -> tuple[Any, Any, Any, Info]:
        """``DropInPool.actions_for`` makes the three forms of ``action``."""
        if type(action) is int:
            action = np.int64(action)
        elif type(action) is dict and AS_GIVEN in action:
            action = action[AS_GIVEN]
        elif self._has_scalar_actions and type(action) is np.ndarray:
            action = action[0]
        state, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            return state, reward, False, info
        # An env that is stepped past its end may say so again, but that is no second episode.
        done, self._ended = not self._ended, True
        fits = type(state) is np.ndarray and state.ndim and state.dtype == self._state_dtype
        if done and fits and not info and not (terminated and truncated):
            return state, reward, True, {TRUNCATED: not terminated}  # which needs no pickling
        ending = Ending(state, bool(terminated), bool(truncated), info)
        return state, reward, done, {**info, TRUNCATED: not terminated, ENDING: ending}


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


def has_attribute(name: str, task: DropInTask) -> bool:
    try:
        task.attribute_access.get(name)
    except AttributeError:
        return False
    return True


def is_wrapped(wrapper: type, task: DropInTask) -> bool:
    layers = envs.layers(task.env)
    return any(isinstance(layer, gymnasium.Wrapper) and isinstance(layer, wrapper) for layer in layers)


def _global_generators() -> list[tuple[Any, ...]]:
    """The states of Python's and numpy's, each ending in its position."""
    state: Any = np.random.get_state(legacy=False)["state"]
    return [random.getstate()[1], (bytes(state.get("key", b"")), state.get("pos"))]
