"""The two Atari tasks: their arguments, monitors and saved states."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.families.atari import names
from deeprl_tasks.tasks.families.atari.emulator import Emulator
from deeprl_tasks.tasks.families.atari.env import AtariEnv, Rules
from deeprl_tasks.tasks.families.atari.frames import Dataset, FrameStack, Ram
from deeprl_tasks.tasks.families.atari.palette import read_palette
from deeprl_tasks.tasks.state import upgrade
from deeprl_tasks.tasks.state.formats import saved_as

_USUAL_STICKINESS = 0.25
_HALF_AN_HOUR = 108_000
_SAVED_ARGUMENTS = (
    "frame_skip",
    "episode_life",
    "fire_on_reset",
    "clip_rewards",
    "full_action_space",
    "sticky_actions",
    "scale_states",
    "scale_rewards",
    "max_frames",
    "mode",
    "difficulty",
)
_SAVED_FRAME_ARGUMENTS = ("history_length", "dataset", "channels_last", "frame_size", "grayscale")


class _Atari(BaseTask):
    """What the pixel and the RAM task share: building the game, logging it and saving it."""

    _grayscale = True
    #: For training on many games at once: ``scale_rewards`` makes each of these returns worth 100.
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

    def __init__(
        self,
        name: str,
        seed: int | None,
        log_dir: LogDir,
        rules: Rules,
        sticky_actions: float | None,
        max_frames: int | None,
        mode: int | None,
        difficulty: int | None,
    ) -> None:
        super().__init__()
        game, rules = names.parse(name), _checked_rules(rules)
        self.name = safe_name(name)
        if seed is not None:
            seed = whole_number("seed", seed)
        if max_frames is not None:
            max_frames = whole_number("max_frames", max_frames, minimum=1)
        self.max_steps = max_frames and math.ceil(max_frames / rules.frame_skip)
        stickiness = _stickiness(game.sticky if sticky_actions is None else sticky_actions)
        emulator = Emulator(game.rom, stickiness, max_frames, mode, difficulty)
        view, dataset = self._views(emulator)
        self.env = self._game = AtariEnv(emulator, view, rules, EpisodeRecorder(self.name, log_dir), dataset)
        # These keys are stored in snapshots, so they must not change.
        self._settings = {
            "game": game.title,
            "state shape": str(view.shape),
            "sticky_actions": stickiness,
            "max_frames": max_frames,
            "mode": emulator.mode,
            "difficulty": emulator.difficulty,
            "frame_skip": rules.frame_skip,
            "noop_max": rules.noop_max,
            "episode_life": rules.episode_life,
            "fire_on_reset": rules.fire_on_reset,
            "grayscale": self._grayscale,
            "full_action_space": rules.full_action_space,
            "scale_states": rules.scale_states,
            "clip_rewards": rules.clip_rewards,
            "reward_scale": rules.reward_scale,
        }
        if seed is not None:
            self.seed(seed)

    def set_monitor(self, env: Any, log_dir: LogDir) -> Any:
        """Have the game itself log to ``log_dir``. A wrapper would take each life for an episode."""
        if log_dir is not None:
            self._game.other_recorders.append(EpisodeRecorder(self.name, log_dir))
        return env

    def get_state(self) -> dict[str, Any]:
        """The game as it is now, as plain data."""
        return {"settings": dict(self._settings), "game": self._game.get_game(), "next_seed": self._next_seed}

    def set_state(self, state: Any) -> None:
        """Go to where ``get_state`` was called, on this task or on one built with the same arguments."""
        if not isinstance(state, Mapping) or not {"settings", "game", "next_seed"} <= state.keys():
            raise TypeError(f"Expected what an Atari task's get_state returns, but found {state!r:.80}.")
        saved = {**upgrade.ADDED_OPTIONS, **state["settings"]}
        for setting, value in self._settings.items():
            if saved.get(setting) != value:
                raise ValueError(
                    f"This task's {setting} is {value}, but the state was saved with "
                    f"{saved.get(setting)}. Build the task with the same arguments."
                )
        self._game.set_game(state["game"])
        self._next_seed = state["next_seed"]

    def _views(self, emulator: Emulator) -> tuple[FrameStack | Ram, Dataset | None]:
        raise NotImplementedError


@saved_as("PixelAtari", arguments=(*_SAVED_ARGUMENTS, "noop_max", *_SAVED_FRAME_ARGUMENTS))
class PixelAtari(_Atari):
    """An Atari game, seen as its last ``history_length`` small frames.

    The usual preprocessing is built in: no-op starts, frame skip, FIRE after a reset, and ``done`` at each
    lost life. Episode files hold whole games with their raw scores. The manual's Atari page describes each
    argument.
    """

    def __init__(
        self,
        name: str,
        seed: int | None = 0,
        log_dir: LogDir = None,
        frame_skip: int = 4,
        history_length: int = 4,
        dataset: bool = False,
        *,
        noop_max: int = 30,
        episode_life: bool = True,
        fire_on_reset: bool = True,
        clip_rewards: bool = False,
        full_action_space: bool = False,
        sticky_actions: float | None = None,
        channels_last: bool = False,
        grayscale: bool = True,
        frame_size: int | tuple[int, int] = 84,
        scale_states: bool = False,
        scale_rewards: bool = False,
        max_frames: int | None = _HALF_AN_HOUR,
        mode: int | None = None,
        difficulty: int | None = None,
    ) -> None:
        game = names.parse(name)
        if game.ram:
            raise ValueError(f"{name} names a RAM task. Use RamAtari for it, or {game.title!r} for pixels.")
        self._frame_size = _frame_size(frame_size)
        self._history_length = whole_number("history_length", history_length, minimum=1)
        self._channels_last = _flag("channels_last", channels_last)
        self._grayscale = _flag("grayscale", grayscale)
        self._keeps_dataset = _flag("dataset", dataset)
        rewards = _reward_rules(game, clip_rewards, scale_rewards)
        noop_max = whole_number("noop_max", noop_max)
        rules = Rules(
            frame_skip, noop_max, episode_life, fire_on_reset, full_action_space, scale_states, *rewards
        )
        super().__init__(name, seed, log_dir, rules, sticky_actions, max_frames, mode, difficulty)

    def _views(self, emulator: Emulator) -> tuple[FrameStack, Dataset | None]:
        palette = read_palette(emulator.ale)
        self.dataset_env = Dataset(emulator, palette) if self._keeps_dataset else None
        form = self._frame_size, self._history_length, self._channels_last, self._grayscale
        return FrameStack(emulator, palette, *form), self.dataset_env


@saved_as("RamAtari", arguments=(*_SAVED_ARGUMENTS, "no_op"))
class RamAtari(_Atari):
    """An Atari game, seen as the console's 128 bytes of RAM.

    The arguments mean the same as ``PixelAtari``'s, and ``no_op`` is its ``noop_max``.
    """

    def __init__(
        self,
        name: str,
        no_op: int = 30,
        frame_skip: int = 4,
        log_dir: LogDir = None,
        *,
        episode_life: bool = True,
        fire_on_reset: bool = True,
        full_action_space: bool = False,
        sticky_actions: float | None = None,
        seed: int | None = None,
        clip_rewards: bool = False,
        scale_states: bool = False,
        scale_rewards: bool = False,
        max_frames: int | None = _HALF_AN_HOUR,
        mode: int | None = None,
        difficulty: int | None = None,
    ) -> None:
        rewards = _reward_rules(names.parse(name), clip_rewards, scale_rewards)
        no_op = whole_number("no_op", no_op)
        rules = Rules(
            frame_skip, no_op, episode_life, fire_on_reset, full_action_space, scale_states, *rewards
        )
        super().__init__(name, seed, log_dir, rules, sticky_actions, max_frames, mode, difficulty)

    def _views(self, emulator: Emulator) -> tuple[Ram, None]:
        return Ram(emulator), None


def _reward_rules(game: names.Game, clip_rewards: bool, scale_rewards: bool) -> tuple[bool, float]:
    """Whether rewards are clipped, and otherwise their factor."""
    clip_rewards = _flag("clip_rewards", clip_rewards)
    if not _flag("scale_rewards", scale_rewards):
        return clip_rewards, 1.0
    if clip_rewards:
        raise ValueError("clip_rewards keeps only the sign, which undoes scale_rewards. Choose one.")
    if game.title not in _Atari.REFERENCE_RETURNS:
        raise ValueError(
            f"scale_rewards needs a reference return, and {game.title} has none. These have one: "
            f"{', '.join(_Atari.REFERENCE_RETURNS)}. For others, normalize the rewards yourself."
        )
    return False, 100 / _Atari.REFERENCE_RETURNS[game.title]


def _checked_rules(rules: Rules) -> Rules:
    flags = ("episode_life", "fire_on_reset", "full_action_space", "scale_states")
    plain: dict[str, Any] = {flag: _flag(flag, getattr(rules, flag)) for flag in flags}
    return replace(rules, frame_skip=whole_number("frame_skip", rules.frame_skip, minimum=1), **plain)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _stickiness(sticky_actions: Any) -> float:
    if isinstance(sticky_actions, bool | np.bool_):
        return _USUAL_STICKINESS if sticky_actions else 0.0
    expected = "sticky_actions must be True, False or a probability of at least 0 and below 1"
    if not isinstance(sticky_actions, Real):
        raise TypeError(f"{expected}, but is {sticky_actions!r}.")
    if not 0 <= float(sticky_actions) < 1:
        raise ValueError(f"{expected}, but is {sticky_actions}.")
    return float(sticky_actions)


def _frame_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"frame_size must be one number or (height, width), but is {size!r}.")
    height, width = (whole_number("frame_size", side, minimum=1) for side in sides)
    return height, width
