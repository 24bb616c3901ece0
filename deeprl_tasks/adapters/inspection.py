"""What the adapters need to know of a task. For a pool, ``apply`` runs these functions in the workers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.errors import TaskError
from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.tasks.attributes import attributes_of
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import Space, gymnasium_space

T = TypeVar("T")


class Traits(NamedTuple):
    """The facts about a task's env that an adapter passes on or acts on."""

    metadata: dict[str, Any]
    render_mode: str | None
    #: Whether a wrapper that is not ours writes `info["episode"]`.
    reports_episodes: bool
    #: Whether it is an Atari game, whose lives may each be an episode.
    is_atari: bool

    def rendering(self, render_mode: str | None) -> "Traits":
        """These traits with the mode that the caller asked for, if any."""
        one_of("render_mode", render_mode, (None, "rgb_array"))
        if render_mode is None:
            return self
        modes = list(dict.fromkeys([*self.metadata["render_modes"], render_mode]))
        return self._replace(metadata={**self.metadata, "render_modes": modes}, render_mode=render_mode)


def traits_of(task: BaseTask) -> Traits:
    layers = list(envs.layers(task))
    metadata: Any = next((layer.metadata for layer in layers if getattr(layer, "metadata", None)), {})
    render_mode = next((layer.render_mode for layer in layers if getattr(layer, "render_mode", None)), None)
    reports_episodes = any(
        kind.__name__ in ("RecordEpisodeStatistics", "Monitor")
        for layer in layers
        if not isinstance(layer, Monitor) and getattr(layer, "_stats_key", "episode") == "episode"
        for kind in type(layer).__mro__
    )
    is_atari = bool(envs.life_layers(task.env)) and hasattr(layers[-1], "ale")
    return Traits({"render_modes": [], **metadata}, render_mode, reports_episodes, is_atari)


def is_wrapped(wrapper: type, task: BaseTask) -> bool:
    *wrappers, _ = envs.layers(task.env) if task.env is not None else [None]
    return any(isinstance(layer, wrapper) for layer in wrappers)


def has_attribute(name: str, task: BaseTask) -> bool:
    try:
        attributes_of(task).get(name)
    except AttributeError:
        return False
    return True


def with_attribute_errors(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``function``. Callers of both interfaces catch ``AttributeError`` to learn what an env lacks."""
    try:
        return function(*args, **kwargs)
    except TaskError as error:
        if isinstance(error.__cause__, AttributeError):
            raise AttributeError(str(error)) from error
        raise


def keeps_methods(instance: object, kind: type, *names: str) -> bool:
    """Whether no subclass overrides these methods of ``kind``. Only then may ``step`` go past them."""
    return all(getattr(type(instance), name) is getattr(kind, name) for name in names)


def vector_reward_error(interface: str, tasks: ParallelizedTask | BaseTask) -> TypeError:
    """For the first step. Only that shows whether the envs' vectors get past all their wrappers."""
    return TypeError(
        f"{interface} takes one number as the reward, but {tasks.name} gives a vector. "
        "Wrap the env so that it weighs the parts, as MO-Gymnasium's LinearReward does."
    )


def action_space_of(tasks: ParallelizedTask | BaseTask) -> Space:
    space = gymnasium_space(tasks.action_space)
    if space is None:
        raise TypeError(
            f"This interface needs an action space, but {tasks.name} has none. Set its `action_space`."
        )
    return space
