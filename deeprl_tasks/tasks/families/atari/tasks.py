"""The two Atari tasks: their arguments, monitors and saved states."""

import math
from collections.abc import Mapping
from typing import Any

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.families.atari import names
from deeprl_tasks.tasks.families.atari.emulator import Emulator
from deeprl_tasks.tasks.families.atari.env import AtariEnv
from deeprl_tasks.tasks.families.atari.frames import Dataset, FrameStack, Ram
from deeprl_tasks.tasks.families.atari.palette import read_palette
from deeprl_tasks.tasks.families.atari.settings import REFERENCE_RETURNS, Settings, flag
from deeprl_tasks.tasks.state import upgrade
from deeprl_tasks.tasks.state.formats import saved_as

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

    #: For training on many games at once: ``scale_rewards`` makes each of these returns worth 100.
    REFERENCE_RETURNS = REFERENCE_RETURNS

    def __init__(self, given: Mapping[str, Any]) -> None:
        """``given`` has the arguments of the subclass's constructor, by name."""
        super().__init__()
        game = names.parse(given["name"])
        self.name, settings = safe_name(given["name"]), Settings.of(game, given)
        self.max_steps = settings.max_frames and math.ceil(settings.max_frames / settings.frame_skip)
        seed = None if given["seed"] is None else whole_number("seed", given["seed"])
        emulator = Emulator(game.rom, settings)
        view, dataset = self._views(emulator, given)
        recorder = EpisodeRecorder(self.name, given["log_dir"])
        self.env = self._game = AtariEnv(emulator, view, settings, recorder, dataset)
        self._settings = {"game": game.title, "state shape": str(view.shape), **settings.stored()}
        self._settings |= {"mode": emulator.mode, "difficulty": emulator.difficulty}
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

    def _views(self, emulator: Emulator, given: Mapping[str, Any]) -> tuple[FrameStack | Ram, Dataset | None]:
        return Ram(emulator), None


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
        if (game := names.parse(name)).ram:
            raise ValueError(f"{name} names a RAM task. Use RamAtari for it, or {game.title!r} for pixels.")
        super().__init__(locals())

    def _views(self, emulator: Emulator, given: Mapping[str, Any]) -> tuple[FrameStack, Dataset | None]:
        palette, size = read_palette(emulator.ale), _frame_size(given["frame_size"])
        length = whole_number("history_length", given["history_length"], minimum=1)
        stack = FrameStack(emulator, palette, size, length, flag("channels_last", given), given["grayscale"])
        self.dataset_env = Dataset(emulator, palette) if flag("dataset", given) else None
        return stack, self.dataset_env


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
        super().__init__({**locals(), "noop_max": whole_number("no_op", no_op), "grayscale": True})


def _frame_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"frame_size must be one number or (height, width), but is {size!r}.")
    height, width = (whole_number("frame_size", side, minimum=1) for side in sides)
    return height, width
