"""Starts a game by restoring the state that ALE's reset would give, instead of playing its 68 or more frames.

In general that state depends on the last game, because a reset does not clear the RAM. But some cartridges
clear it themselves. Then a reset carries over only ALE's count of frames, and a generator from which it draws
one number. Both are copied from the old saved state into the one that is restored.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice

#: The games that start alike from any RAM. A game belongs here only if the tests pass with it.
FORGETFUL_ROMS = frozenset({"breakout"})

# Real resets, each from another state, must have ended as predicted this often before one is left out.
_TRIALS = 3
# A saved state lacks parts of the video chip, so a trial also compares this many frames after the start.
_TRIAL_FRAMES = 4
# A saved state holds two paddles, the count of frames, the episode's count, the mode, the difficulty, and
# the console with its length. That has the ROM's checksum, a count of cycles, the generator's words and its
# position as text with its length, and the chips.
_LAYOUT = re.compile(
    rb"(?P<paddles>.{8})(?P<frames>.{4})(?P<episode>.{4})(?P<switches>.{8}).{4}"
    rb"(?P<rom>.{40}System)(?P<cycles>.{4}).{4}(?P<words>[\d ]+ )(?P<position>\d+)"
    rb"(?P<chips>.{4}M6502.*)(?P<limits>.{8})",
    re.DOTALL,
)
_GENERATOR_WORDS = 624


class _Start(NamedTuple):
    """What a real reset gave: the saved state, the screen, and by how much the count of frames grew."""

    saved: re.Match[bytes]
    screen: NDArray[np.uint8]
    frames: int
    #: The chips of the earlier states from which a reset gave the same.
    confirmed_from: set[bytes]

    def after(self, old: re.Match[bytes]) -> bytes:
        """The saved state that a reset would make of ``old``."""
        saved, frames = self.saved, (_frames(old) + self.frames) % 2**32
        generator = b"%s%d" % (old["words"], int(old["position"]) + 1)
        console = saved["rom"] + saved["cycles"] + _with_length(generator) + saved["chips"]
        counts = saved["paddles"] + frames.to_bytes(4, "little") + saved["episode"]
        return counts + saved["switches"] + _with_length(console) + saved["limits"]


class Starts:
    """The starts of one game, as learned from real resets of any console that has it loaded."""

    def __init__(self, rom: str) -> None:
        self._rom = rom
        #: By mode, difficulty and the ROM's checksum.
        self._known: dict[bytes, _Start] = {}
        self._failed = False

    def reset(self, ale: Any, before: Any) -> NDArray[np.uint8]:
        """Do what ``ale.reset_game()`` does, and return the screen. ``before`` is ALE's present state."""
        old = _LAYOUT.fullmatch(before.serialize())
        if old is None or self._failed:
            self._give_up()
        elif int(old["position"]) < _GENERATOR_WORDS:  # otherwise the draw changes all words
            key = old["switches"] + old["rom"]
            if (start := self._known.get(key)) is None:
                return self._learn(ale, key, old)
            predicted = type(before)(start.after(old))
            if len(start.confirmed_from) >= _TRIALS:
                ale.restoreState(predicted)
                return start.screen
            if _starts_alike(ale, before, predicted, start.screen):
                start.confirmed_from.add(old["chips"])
            else:
                self._give_up()
        return _real_reset(ale)

    def _learn(self, ale: Any, key: bytes, old: re.Match[bytes]) -> NDArray[np.uint8]:
        screen = _real_reset(ale)
        if new := _LAYOUT.fullmatch(ale.cloneState().serialize()):
            self._known[key] = _Start(new, screen, _frames(new) - _frames(old), set())
        return screen

    def _give_up(self) -> None:
        if not self._failed:
            notice(
                f"The kernel plays through each start of {self._rom}, more slowly but with the same results, "
                "because the installed ale-py starts its games in another way."
            )
        self._failed = True


def _real_reset(ale: Any) -> NDArray[np.uint8]:
    ale.reset_game()
    screen: NDArray[np.uint8] = ale.getScreen()
    return screen


def _starts_alike(ale: Any, before: Any, predicted: Any, screen: NDArray[np.uint8]) -> bool:
    """Whether restoring ``predicted`` equals a reset from ``before``, to which ALE then goes back."""
    ale.restoreState(predicted)
    restored = [screen.tobytes(), *_next_frames(ale)]
    ale.restoreState(before)
    ale.reset_game()
    real = [ale.getScreen().tobytes(), *_next_frames(ale)]
    ale.restoreState(before)
    return restored == real


def _next_frames(ale: Any) -> list[bytes]:
    seen = [ale.cloneState().serialize()]
    for _ in range(_TRIAL_FRAMES):
        ale.act(0)
        seen += [ale.getScreen().tobytes(), ale.cloneState().serialize()]
    return seen


def _frames(saved: re.Match[bytes]) -> int:
    return int.from_bytes(saved["frames"], "little")


def _with_length(text: bytes) -> bytes:
    return len(text).to_bytes(4, "little") + text
