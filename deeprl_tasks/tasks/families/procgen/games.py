"""Facts about the games, and their settings. These are checked here, since the engine exits on a bad one."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.errors import UnknownTask

INT32_MAX = 2**31 - 1

#: The keys that each action holds down.
COMBOS: tuple[tuple[str, ...], ...] = (
    *((*across, *along) for across in (("LEFT",), (), ("RIGHT",)) for along in (("DOWN",), (), ("UP",))),
    *((key,) for key in "DAWSQE"),
)

# The engine's number for each mode. Exploration is hard mode on one level.
_MODES = {"easy": 0, "hard": 1, "extreme": 2, "memory": 10, "exploration": 1}


class Game(NamedTuple):
    """What differs between the games: score bounds, time limit and available modes."""

    #: The returns that count as 0 and 1 in a normalised score, from openai/train-procgen.
    easy: tuple[float, float]
    hard: tuple[float, float]
    time_limit: int = 1000
    extreme: bool = False
    memory: bool = False
    exploration_level: int | None = None

    @property
    def modes(self) -> list[str]:
        optional = {"extreme": self.extreme, "memory": self.memory, "exploration": self.exploration_level}
        return ["easy", "hard", *(mode for mode, offered in optional.items() if offered)]


GAMES = {
    "bigfish": Game((1, 40), (0, 40), 6000),
    "bossfight": Game((0.5, 13), (0.5, 13), 4000),
    "caveflyer": Game((3.5, 12), (2, 13.4), memory=True, exploration_level=1259048185),
    "chaser": Game((0.5, 13), (0.5, 14.2), extreme=True),
    "climber": Game((2, 12.6), (1, 12.6), exploration_level=1561126160),
    "coinrun": Game((5, 10), (5, 10), exploration_level=1949448038),
    "dodgeball": Game((1.5, 19), (1.5, 19), extreme=True, memory=True),
    "fruitbot": Game((-1.5, 32.4), (-0.5, 27.2)),
    "heist": Game((3.5, 10), (2, 10), memory=True, exploration_level=876640971),
    "jumper": Game((1, 10), (1, 10), memory=True, exploration_level=1434825276),
    "leaper": Game((1.5, 10), (1.5, 10), 500, extreme=True, exploration_level=1318677581),
    "maze": Game((5, 10), (4, 10), 500, memory=True, exploration_level=158988835),
    "miner": Game((1.5, 13), (1.5, 20), memory=True),
    "ninja": Game((3.5, 10), (2, 10), exploration_level=1123500215),
    "plunder": Game((4.5, 30), (3, 30), 4000),
    "starpilot": Game((2.5, 64), (1.5, 35), extreme=True),
}


def game_named(name: str) -> str:
    """The game in "coinrun", "procgen:coinrun", or the makers' Gym id, "procgen:procgen-coinrun-v0"."""
    game = str(name).lower().removeprefix("procgen:").removeprefix("procgen-").removesuffix("-v0")
    if game not in GAMES:
        raise UnknownTask(f"No Procgen game is named {name!r}. The games are {', '.join(GAMES)}.")
    return game


@dataclass(frozen=True)
class Settings:
    """A game with its options, checked so that the engine accepts them. Snapshots store the fields' names."""

    game: str
    distribution_mode: str = "hard"
    num_levels: int = 0
    start_level: int = 0
    center_agent: bool = True
    use_backgrounds: bool = True
    use_monochrome_assets: bool = False
    restrict_themes: bool = False
    use_generated_assets: bool = False
    paint_vel_info: bool = False
    use_sequential_levels: bool = False
    debug_mode: int = 0

    @classmethod
    def of(cls, name: str, options: Mapping[str, Any]) -> Self:
        """The settings for a game's name and a user's keyword arguments."""
        known = [field.name for field in fields(cls) if field.name != "game"]
        for option in options:
            if option not in known:
                raise ValueError(
                    f"Procgen has no option {option!r}. It takes seed, render_human, {', '.join(known)}."
                )
        return cls(game_named(name), **options)

    def __post_init__(self) -> None:
        one_of("game", self.game, GAMES)
        one_of(f"distribution_mode for {self.game}", self.distribution_mode, GAMES[self.game].modes)
        for field in fields(self):
            if field.type is not str:
                check = switch if field.type is bool else _count
                object.__setattr__(self, field.name, check(field.name, getattr(self, field.name)))
        _count("start_level + num_levels", self.start_level + self.num_levels)
        if self.distribution_mode == "exploration" and (self.num_levels or self.start_level):
            raise ValueError(
                "Exploration mode plays one fixed level, so it takes neither num_levels nor start_level. "
                "Leave them out, or use distribution_mode='hard'."
            )

    @property
    def time_limit(self) -> int:
        """The steps after which the engine ends a level."""
        if (self.game, self.distribution_mode) == ("jumper", "memory"):
            return 2000
        return GAMES[self.game].time_limit

    def engine_options(self) -> dict[str, Any]:
        options = {**vars(self), "distribution_mode": _MODES[self.distribution_mode]}
        options["env_name"] = options.pop("game")
        if self.distribution_mode == "exploration":
            options.update(num_levels=1, start_level=GAMES[self.game].exploration_level)
        return options


def switch(name: str, value: Any) -> bool:
    """``value`` as a bool. Text such as "false" would count as true, so it does not pass."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value <= INT32_MAX:
        raise ValueError(f"{name} must be an integer from 0 to {INT32_MAX}, but is {value!r}.")
    return int(value)
