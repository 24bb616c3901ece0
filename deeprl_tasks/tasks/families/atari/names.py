"""The games, and the many ways in which their names are written. Nothing here needs ale-py."""

import re
from typing import NamedTuple

from deeprl_tasks.errors import UnknownTask
from deeprl_tasks.tasks.gym.ids import find_spec, unknown_name

_ROMS = """
    adventure air_raid alien amidar assault asterix asteroids atlantis atlantis2 backgammon bank_heist
    basic_math battle_zone beam_rider berzerk blackjack bowling boxing breakout carnival casino centipede
    chopper_command crazy_climber crossbow darkchambers defender demon_attack donkey_kong double_dunk
    earthworld elevator_action enduro entombed et fishing_derby flag_capture freeway frogger frostbite
    galaxian gopher gravitar hangman haunted_house hero human_cannonball ice_hockey jamesbond journey_escape
    kaboom kangaroo keystone_kapers king_kong klax koolaid krull kung_fu_master laser_gates lost_luggage
    mario_bros miniature_golf montezuma_revenge mr_do ms_pacman name_this_game othello pacman phoenix
    pitfall pitfall2 pong pooyan private_eye qbert riverraid road_runner robotank seaquest sir_lancelot
    skiing solaris space_invaders space_war star_gunner superman surround tennis tetris tic_tac_toe_3d
    time_pilot trondead turmoil tutankham up_n_down venture video_checkers video_chess video_cube
    video_pinball wizard_of_wor word_zapper yars_revenge zaxxon
"""
# ale-py bundles these too, but ends the process if asked to load one.
_TWO_PLAYER_ROMS = ("combat", "joust", "maze_craze", "warlords")
_ROM_BY_LETTERS = {rom.replace("_", ""): rom for rom in (*_ROMS.split(), *_TWO_PLAYER_ROMS)}

_SPELLING = re.compile(
    r"(ale_py:)?(?P<namespace>ale/)?(?P<game>[\w -]+?)(?P<ram>-ram)?"
    r"(noframeskip|deterministic)?(-v(?P<version>[045]))?",
    re.IGNORECASE,
)


class Game(NamedTuple):
    """What a name says."""

    rom: str
    ram: bool
    sticky: bool

    @property
    def title(self) -> str:
        return _title(self.rom)


def parse(name: str) -> Game:
    if not isinstance(name, str):
        raise TypeError(f"Expected the name of an Atari game, such as 'Pong', but found {name!r}.")
    game = _game_named(name)
    if game is None:
        raise unknown_name(re.sub(r"(?i)^ale/|(-ram)?(noframeskip)?-v[045]$", "", name), _titles())
    if game.rom in _TWO_PLAYER_ROMS:
        raise UnknownTask(f"{game.title} needs two players, and ALE plays only one. Choose another game.")
    return game


def claims(name: str) -> bool:
    """Whether ``name`` is a game's, and not also the id of another env, as Blackjack is."""
    if _game_named(name) is None:
        return False
    spec = find_spec(name)
    return spec is None or str(spec.entry_point).startswith("ale_py")


def listed_names() -> list[str]:
    return [title if claims(title) else f"{title}NoFrameskip-v4" for title in _titles()]


def _game_named(name: str) -> Game | None:
    parts = _SPELLING.fullmatch(name)
    rom = parts and _ROM_BY_LETTERS.get(re.sub(r"[_ -]", "", parts["game"]).lower())
    if not parts or not rom:
        return None
    return Game(rom, ram=bool(parts["ram"]), sticky=bool(parts["namespace"]) or parts["version"] == "0")


def _titles() -> list[str]:
    return [_title(rom) for rom in _ROMS.split()]


def _title(rom: str) -> str:
    return rom.title().replace("_", "")
