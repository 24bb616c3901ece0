"""The class that every task derives from."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
from gymnasium import spaces

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import has_kernel
from deeprl_tasks.monitor.recorder import EPISODE_SUMS, EpisodeRecorder, add_episode, as_reward
from deeprl_tasks.monitor.wrapper import monitored
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import Space, copy_of, dims_of, fits_dims, gymnasium_space
from deeprl_tasks.tasks.recording import Recording
from deeprl_tasks.tasks.rewards import as_parts, reward_parts

if TYPE_CHECKING:
    from deeprl_tasks.tasks.engine import Engine

TRUNCATED = envs.TRUNCATED

Info: TypeAlias = dict[str, Any]
Options: TypeAlias = Mapping[str, Any] | None
Transition: TypeAlias = tuple[Any, float, bool, Info]

T = TypeVar("T")


@dataclass(frozen=True)
class PoolHooks:
    """All that a pool needs from a task, beyond its public attributes. See ``BaseTask.pool_hooks``.

    The pool checks the actions and copies the results itself, so ``step`` and ``reset`` need do neither.
    """

    #: ``step(action)`` returns Gymnasium's five values, or the four of ``BaseTask.step``.
    step: Callable[[Any], tuple[Any, ...]]
    #: ``reset(seed, options)`` returns the first state, and leaves the info in the task's ``reset_info``.
    reset: Callable[[int | None, Options], Any]
    #: Whether ``seed`` was called since the last reset, so that the next one starts a new game.
    seed_is_pending: Callable[[], bool]
    #: Whether ``done`` may mean a lost life. If so, the pool reads ``game_continues`` after each.
    has_lives: bool = False
    #: Builds a faster engine, as ``engine(tasks, outputs)``. All tasks of a process must give the same.
    engine: "Callable[..., Engine] | None" = None
    #: Whether that engine's step takes well under a microsecond a task, so that one process serves thousands.
    engine_is_cheap: bool = False
    #: Whether the env gets actions and seeds just as they were given, as in other libraries' vector envs.
    #: The pool then checks no action, makes up no seed, and lets the env step on after an end.
    as_given: bool = False
    #: Takes the place of ``reset`` in the resets that the pool makes by itself.
    automatic_reset: Callable[[int | None, Options], Any] | None = None


class derived(Generic[T]):
    """An attribute that is worked out on each read, until a subclass assigns its own value."""

    def __init__(self, derive: Callable[[Any], T]) -> None:
        self._derive = derive
        self.__doc__ = derive.__doc__

    def __get__(self, task: Any, owner: type | None = None) -> T:
        return self if task is None else self._derive(task)  # type: ignore[return-value]

    if TYPE_CHECKING:

        def __set__(self, task: Any, value: T) -> None: ...


class BaseTask(Recording):
    """An environment with a four-value ``step``.

    A subclass calls ``BaseTask.__init__(self)`` and sets ``name``, ``env``, ``state_dim`` and
    ``action_dim``. ``env`` is a Gymnasium or an old Gym env; a task without one overrides ``reset``
    and ``step``.
    """

    name: str = "task"
    env: Any = None
    #: True for tasks that wait on something outside, such as a server. A pool gives each a process.
    waits: bool = False
    #: Why the task cannot share a process, as in "because ...". If this is set, a pool gives each its own.
    needs_process: str = ""
    #: For a task that seeds do not reach: what a pool says when it is given one.
    seed_notice: str = ""
    #: What a pool logs of each episode's last info, besides its own ``info_keywords``.
    logged_keys: tuple[str, ...] = ()

    _next_seed: int | None = None
    _next_options: Options = None
    _was_reset = False  # by a pool
    _episode_cost = 0.0
    #: Whether the latest `step` both terminated and was truncated, which its four values cannot say.
    _has_both_flags = False
    #: The attributes that snapshots hold. Their names are part of the file format.
    _saved_fields: tuple[str, ...] = ("_next_seed", "_episode_cost")

    def __init__(self) -> None:
        allow_drawing_without_display()
        if self.name is BaseTask.name:
            self.name = type(self).__name__
        self.reset_info: Info = {}
        self._converted_spaces: dict[str, tuple[Any, Space | None]] = {}

    @derived
    def observation_space(self) -> Any:
        """The env's, if it fits ``state_dim``; else None."""
        return self._env_space_fitting("observation_space", "state_dim")

    @derived
    def action_space(self) -> Any:
        """The env's, if it fits ``action_dim``; else None."""
        return self._env_space_fitting("action_space", "action_dim")

    @derived
    def state_dim(self) -> Any:
        """An int for a vector or a Discrete state, else the shape; a dict of these for a Dict space."""
        return dims_of(gymnasium_space(self.observation_space))

    @derived
    def action_dim(self) -> Any:
        """The number of discrete actions, or the length of the action vector."""
        return dims_of(gymnasium_space(self.action_space))

    @derived
    def max_steps(self) -> int | None:
        """The time limit of an episode, if there is one."""
        return envs.time_limit(self.env)

    @property
    def game_continues(self) -> bool:
        """After ``done``: whether only a life was lost, so that an unseeded reset goes on with the game."""
        return any(not layer.was_real_done for layer in envs.life_layers(self.env))

    def abandon_game(self) -> None:
        """Make the next reset start a new game, even after a lost life."""
        for layer in envs.life_layers(self.env):
            layer.was_real_done = True

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        """Start an episode and return its first state. The env's info is left in ``reset_info``."""
        if seed is not None:
            self._next_seed = whole_number("seed", seed)
            self.seed(self._next_seed)
        seed, self._next_seed = self._next_seed, None
        if options is None:
            options = self._next_options
        self._next_options = None
        self._count_reset(seed)
        state, info = self._restart(seed, options)
        self.reset_info = dict(info)
        return copy_of(state)

    def step(self, action: Any) -> Transition:
        """Return ``(state, reward, done, info)``. At an episode's end, the caller resets."""
        if self.env is None and type(self)._advance is BaseTask._advance:
            self._required_env("step")
        state, reward, terminated, truncated, info = five_values(self, self._advance(self._checked(action)))
        if type(reward) is not float:
            parts = np.size(reward) != 1 and reward_parts(self)
            reward = as_parts(reward, parts) if parts else as_reward(reward)
        done, info = bool(terminated or truncated), dict(info or {})
        self._has_both_flags = terminated and truncated
        if done:
            info[TRUNCATED] = not terminated
        self._count_step(reward, done, info)
        if EPISODE_SUMS in info and not self._was_reset and (recent := self._episode_counter.recent):
            add_episode(info, dict(zip("rlt", recent[-1], strict=True)))  # in a pool, the pool does this
        return copy_of(state), reward, done, info

    def seed(self, random_seed: int) -> None:
        """Seed the next reset, and ``sample_action``."""
        self._next_seed = whole_number("seed", random_seed)
        if isinstance(self.action_space, spaces.Space):
            # The offset keeps the sampled actions independent of the env's own random numbers.
            self.action_space.seed(self._next_seed + 2**32)
        if self.env is not None and type(self).reset is not BaseTask.reset:
            # A subclass's `reset` may call the env directly, and so never pass the seed on.
            envs.seed_generator(self.env, self._next_seed)

    def set_monitor(self, env: Any, log_dir: LogDir) -> Any:
        """``env``, wrapped so that its episodes are logged in ``log_dir``; unchanged if that is None."""
        return (
            env
            if log_dir is None
            else monitored(env, EpisodeRecorder(self.name, log_dir), envs.life_layers(env))
        )

    def sample_action(self) -> Any:
        """A random action."""
        if self.action_space is None:
            raise TypeError(f"{self.name} has no action space to sample from. Set its `action_space`.")
        return self.action_space.sample()

    def render(self) -> Any:
        """The current frame, as an RGB array."""
        return envs.render_env(self._required_env("render"))

    def get_state(self) -> Any:
        """Optional: all that ``set_state`` needs to put the task back where it is now."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_state and set_state.")

    def set_state(self, state: Any) -> None:
        """Optional: go back to where ``get_state`` was called."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_state and set_state.")

    def pool_hooks(self) -> PoolHooks:
        """How a pool drives the task as it is now. The pool asks again after anything that may change it.

        Override it to offer an engine, or raise ``TypeError`` if the task cannot be in a pool.
        """
        has_lives = type(self).game_continues is not BaseTask.game_continues or envs.life_layers(self.env)
        return PoolHooks(
            self._unchecked_step(),
            self._uncopied_reset(),
            # A subclass's own `reset` may never clear the seed.
            seed_is_pending=lambda: self._next_seed is not None and not self._is_overridden("reset"),
            has_lives=bool(has_lives),
        )

    def close(self) -> None:
        """Release the env."""
        if hasattr(self.env, "close"):
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    # The built-in families override these two, which a pool calls without the checks of `step` and `reset`.

    def _restart(self, seed: int | None, options: Options) -> tuple[Any, Info]:
        self._episode_cost = 0.0
        if seed is not None:
            self.abandon_game()
        return envs.reset_env(self._required_env("reset"), seed, options)

    def _advance(self, action: Any) -> tuple[Any, ...]:
        """May return whatever ``five_values`` takes."""
        return self.env.step(action)  # type: ignore[no-any-return]

    def _with_cost_in_info(self, state: Any, reward: Any, cost: Any, *rest: Any) -> tuple[Any, ...]:
        """A five-value step from a six-value one, as Safety-Gymnasium's."""
        terminated, truncated, info = rest
        info = {**(info or {}), "cost": as_reward(cost, "cost")}
        self._episode_cost += info["cost"]
        if terminated or truncated:
            info[EPISODE_SUMS], self._episode_cost = {"cost": self._episode_cost}, 0.0
        return state, reward, terminated, truncated, info

    def _envs(self) -> list[Any]:
        return [] if self.env is None else [self.env]

    def _is_overridden(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(BaseTask, name)

    def _unchecked_step(self) -> Callable[[Any], tuple[Any, ...]]:
        if self._is_overridden("step"):
            return self.step
        may_replace_env = self._is_overridden("reset") or self._is_overridden("seed")
        if may_replace_env or self._converts_actions() or not has_kernel(self.env):
            return self._advance
        return self.env.step  # type: ignore[no-any-return]

    def _uncopied_reset(self) -> Callable[[int | None, Options], Any]:
        overridden = self._is_overridden("reset")

        def reset(seed: int | None, options: Options) -> Any:
            self._was_reset = True
            if overridden or seed is not None or options is not None or self._next_seed is not None:
                return reset_task(self, seed, copy.deepcopy(options))  # some envs change the dict
            state, self.reset_info = self._restart(None, None)
            return state

        return reset

    def _converts_actions(self) -> bool:
        return type(self)._advance is not BaseTask._advance

    def _checked(self, action: Any) -> Any:
        # A subclass's `step` has already turned its own action into the env's.
        overridden = type(self).step is not BaseTask.step and self.env is not None
        space = self._env_space("action_space") if overridden else self.action_space
        return checked_action(action, space)

    def _required_env(self, method: str) -> Any:
        if self.env is None:
            raise NotImplementedError(f"{type(self).__name__} has no `env`, so it must define `{method}`.")
        return self.env

    def _env_space(self, attribute: str) -> Space | None:
        space = getattr(self.env, attribute, None)
        if space is None or isinstance(space, spaces.Space):
            return space
        # Convert only once, because the space holds the generator that `sample_action` draws from.
        if self._converted_spaces.get(attribute, (None,))[0] is not space:
            self._converted_spaces[attribute] = (space, gymnasium_space(space))
        return self._converted_spaces[attribute][1]

    def _env_space_fitting(self, attribute: str, dims_attribute: str) -> Space | None:
        space = self._env_space(attribute)
        dims = vars(self).get(dims_attribute, getattr(type(self), dims_attribute))
        if space is None or isinstance(dims, derived | property) or fits_dims(space, dims):
            return space
        return None


def reset_task(task: BaseTask, seed: int | None = None, options: Options = None) -> Any:
    """Reset ``task`` and return its first state. With a seed, that starts a new game."""
    arguments: dict[str, Any] = {}
    if seed is not None:
        task.abandon_game()
        task.seed(seed)
        if envs.accepts(task.reset, "seed"):
            arguments["seed"] = seed
    if options is not None:
        if envs.accepts(task.reset, "options"):
            arguments["options"] = options
        else:
            task._next_options = options  # for BaseTask.reset, in case the override calls it
    state = task.reset(**arguments)
    unused, task._next_options = task._next_options, None
    if unused:
        raise TypeError(f"{type(task).__name__}.reset takes no options. Give it an `options` parameter.")
    return state


def five_values(task: BaseTask, result: tuple[Any, ...]) -> tuple[Any, Any, Any, Any, Any]:
    """Gymnasium's five values, from the four of a task or of old Gym, or from Safety-Gymnasium's six."""
    if len(result) != 4:
        return task._with_cost_in_info(*result) if len(result) == 6 else result
    state, reward, done, info = result
    if not done:
        return state, reward, False, False, info
    info = dict(info or {})
    cut_short = bool(info.pop(TRUNCATED, False))
    has_both, task._has_both_flags = task._has_both_flags, False
    return state, reward, not cut_short, cut_short or has_both, info


def envs_of(task: BaseTask) -> list[Any]:
    """The task's env, or those of the tasks that it consists of."""
    return task._envs()


def checked_action(action: Any, space: Space | None) -> Any:
    """Check one action, and convert it to the type that it would have in a pool."""
    if isinstance(space, spaces.Discrete):
        return _discrete_action(action, space)
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f":
        array = np.array(action)
        if array.shape != space.shape and not (array.size == 1 and space.shape == (1,)):
            raise ValueError(f"Expected an action of shape {space.shape}, but found {array.shape}.")
        return (array if array.dtype.kind == "f" else array.astype(space.dtype)).reshape(space.shape)
    return action


def _discrete_action(action: Any, space: "spaces.Discrete[Any]") -> int:
    first, last = int(space.start), int(space.start) + int(space.n) - 1
    if type(action) is not int:
        array = np.asarray(action)
        if array.size == 1 and array.dtype.kind in "biuf" and float(array.item()).is_integer():
            action = int(array.item())
    if type(action) is not int or not first <= action <= last:
        raise ValueError(f"Expected an integer from {first} to {last} as the action, but found {action!r}.")
    return action
