"""The options that decide how a game's frames become an agent's steps, episodes and rewards."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.tasks.families.atari.names import Game

REFERENCE_RETURNS: Mapping[str, int] = MappingProxyType(
    {
        "AirRaid": 8000,
        "Assault": 883,
        "BeamRider": 1400,
        "Carnival": 4384,
        "DemonAttack": 415,
        "NameThisGame": 6000,
        "Phoenix": 4900,
        "Riverraid": 8400,
        "SpaceInvaders": 500,
    }
)
_USUAL_STICKINESS = 0.25
_FLAGS = ("episode_life", "fire_on_reset", "grayscale", "full_action_space", "scale_states", "clip_rewards")
# Snapshots hold the fields under these names, whatever the fields come to be called.
_COUNTS = ("max_frames", "mode", "difficulty", "frame_skip", "noop_max")
_STORED_NAMES = ("game", "sticky_actions", *_COUNTS, *_FLAGS, "reward_scale")


@dataclass(frozen=True)
class Settings:
    """The checked options of one task."""

    game: str
    sticky_actions: float
    max_frames: int | None
    mode: int | None
    difficulty: int | None
    frame_skip: int
    noop_max: int
    episode_life: bool
    fire_on_reset: bool
    grayscale: bool
    full_action_space: bool
    scale_states: bool
    clip_rewards: bool
    reward_scale: float

    def stored(self) -> dict[str, Any]:
        return dict(zip(_STORED_NAMES, astuple(self), strict=True))

    @classmethod
    def of(cls, game: Game, given: Mapping[str, Any]) -> "Settings":
        """From the arguments of a task's constructor, which it checks."""

        def optional(name: str, minimum: int = 0) -> int | None:
            return None if given[name] is None else whole_number(name, given[name], minimum)

        return cls(
            game.title,
            _stickiness(game.sticky if given["sticky_actions"] is None else given["sticky_actions"]),
            optional("max_frames", minimum=1),
            optional("mode"),
            optional("difficulty"),
            whole_number("frame_skip", given["frame_skip"], minimum=1),
            whole_number("noop_max", given["noop_max"]),
            **{name: flag(name, given) for name in _FLAGS},
            reward_scale=_reward_scale(game.title, given) if flag("scale_rewards", given) else 1.0,
        )


def flag(name: str, given: Mapping[str, Any]) -> bool:
    if not isinstance(value := given[name], int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _reward_scale(title: str, given: Mapping[str, Any]) -> float:
    if given["clip_rewards"]:
        raise ValueError("clip_rewards keeps only the sign, which undoes scale_rewards. Choose one.")
    if title not in REFERENCE_RETURNS:
        raise ValueError(
            f"scale_rewards needs a reference return, and {title} has none. These have one: "
            f"{', '.join(REFERENCE_RETURNS)}. For others, normalize the rewards yourself."
        )
    return 100 / REFERENCE_RETURNS[title]


def _stickiness(sticky_actions: Any) -> float:
    if isinstance(sticky_actions, bool | np.bool_):
        return _USUAL_STICKINESS if sticky_actions else 0.0
    expected = "sticky_actions must be True, False or a probability of at least 0 and below 1"
    if not isinstance(sticky_actions, Real):
        raise TypeError(f"{expected}, but is {sticky_actions!r}.")
    if not 0 <= float(sticky_actions) < 1:
        raise ValueError(f"{expected}, but is {sticky_actions}.")
    return float(sticky_actions)
