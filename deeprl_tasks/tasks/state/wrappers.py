"""Where Gymnasium's wrappers keep their state. The attribute names are stored in snapshots."""

from typing import Any

from gymnasium import spaces, wrappers
from gymnasium.wrappers import (
    stateful_action,
    stateful_observation,
    stateful_reward,
    transform_action,
    transform_observation,
    transform_reward,
)

from deeprl_tasks.tasks.gym.repeats import ActionRepeat, Pixels

_RUNNING_STATS = ("mean", "var", "count")
# State that starts anew at each reset.
_WITHIN_EPISODES: dict[type, tuple[str, ...]] = {
    wrappers.FrameStackObservation: ("obs_queue", "padding_value"),
    wrappers.OrderEnforcing: ("_has_reset",),
    wrappers.TimeLimit: ("_elapsed_steps",),
}
# State that carries over from one episode to the next.
_ACROSS_EPISODES: dict[type, tuple[str, ...]] = {
    wrappers.MaxAndSkipObservation: ("_obs_buffer",),
    wrappers.NormalizeObservation: ("_update_running_mean", *(f"obs_rms.{name}" for name in _RUNNING_STATS)),
    wrappers.NormalizeReward: (
        "_update_running_mean",
        "discounted_reward",
        *(f"return_rms.{name}" for name in _RUNNING_STATS),
    ),
    wrappers.RecordEpisodeStatistics: (
        "episode_count",
        "episode_returns",
        "episode_lengths",
        "time_queue",
        "return_queue",
        "length_queue",
    ),
}
_OF_EVERY_WRAPPER = (
    "env",
    "_metadata",
    "_cached_spec",
    "_saved_kwargs",
    "_action_space",
    "_observation_space",
)


def _classes_in(*modules: Any) -> frozenset[type]:
    return frozenset(getattr(module, name) for module in modules for name in module.__all__)


_STATELESS = _classes_in(transform_action, transform_observation, transform_reward) | {ActionRepeat, Pixels}
_STATEFUL = _classes_in(stateful_action, stateful_observation, stateful_reward)


def fields(layer: Any) -> tuple[str, ...]:
    """The attributes that are known to hold the layer's state."""
    return _WITHIN_EPISODES.get(type(layer)) or carried_fields(layer)


def carried_fields(layer: Any) -> tuple[str, ...]:
    """The attributes that a replay must restore before it resets. A subclass has its parent's."""
    for kind in type(layer).__mro__:
        if kind in _ACROSS_EPISODES:
            return _ACROSS_EPISODES[kind]
    return ()


def is_known(layer: Any) -> bool:
    """Whether ``fields`` holds all of the layer's state. A subclass may have more."""
    kind = type(layer)
    return kind in _WITHIN_EPISODES or kind in _ACROSS_EPISODES or kind in _STATELESS


def looks_stateless(layer: Any) -> bool:
    """Whether this is a wrapper that has set no attribute of its own so far, other than spaces."""
    attributes = getattr(layer, "__dict__", {})
    return "env" in attributes and all(
        name in _OF_EVERY_WRAPPER or isinstance(value, spaces.Space) for name, value in attributes.items()
    )


def options(layer: Any) -> dict[str, Any]:
    """The arguments of a wrapper that changes states, actions or rewards, each after the wrapper's name."""
    kind = type(layer)
    arguments = vars(layer).get("_saved_kwargs", {}) if kind in _STATELESS or kind in _STATEFUL else {}
    return {f"{kind.__name__} {name}": value for name, value in arguments.items()}
