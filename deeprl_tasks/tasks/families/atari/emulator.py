"""One game in ALE: plays frames, keeps the last two screens, and can be put back exactly.

ALE's own saved state is not enough for that. It lacks the screens, some of the video chip, and whether a
frame is half drawn; restored alone, it changes the course of Qbert and Tetris. So the emulator notes each
frame's action. To go back, it restores a state from a few hundred frames earlier, replays those frames, which
rebuilds what was lacking, and checks the result. If that differs, it replays the whole game.
"""

import random
import zlib
from collections import deque
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.common.extras import require
from deeprl_tasks.tasks.families.atari.settings import Settings

NOOP, FIRE = 0, 1

#: Cartridges that clear the RAM as they start, so that a game never depends on the last one. Their start is
#: restored, not played for 68 or more frames. A game belongs here only if the tests pass with it.
FORGETFUL_ROMS = frozenset({"breakout"})

# A checkpoint takes a third of a frame's time.
_FRAMES_PER_CHECKPOINT = 200


class Emulator:
    """The console with one game loaded. It plays frames, with sticky actions, and records them."""

    def __init__(self, rom: str, settings: Settings) -> None:
        ale_py = require("ale_py", "atari")
        # This must come first, or the constructor prints a banner.
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", min(settings.max_frames or 0, 2**31 - 1))
        with redirect_stdout(None):  # it announces ALE_ROMS_DIR
            path = require("ale_py.roms", "atari").get_rom_path(rom)
        ale.loadROM(path)
        if settings.mode is not None:
            one_of("mode", settings.mode, ale.getAvailableModes())
            ale.setMode(settings.mode)
        if settings.difficulty is not None:
            one_of("difficulty", settings.difficulty, ale.getAvailableDifficulties())
            ale.setDifficulty(settings.difficulty)

        #: The last two screens, as palette indices.
        self.previous: NDArray[np.uint8] = ale.getScreen()
        self.latest: NDArray[np.uint8] = ale.getScreen()

        # Sticky actions are drawn here, as ALE would draw them. Its own generator can be seeded only by
        # loading the ROM again, which takes 2,000 frames' time, and its saved state lacks the held action.
        self._stick_below = float(np.float32(settings.sticky_actions)) * 2**32
        self._twister = random.Random()

        self._state_class = ale_py.ALEState
        self._switched_on = ale.cloneState()
        self.mode: int = self._switched_on.getCurrentMode()
        self.difficulty: int = self._switched_on.getDifficulty()
        self._is_forgetful = rom in FORGETFUL_ROMS
        self._start: tuple[Any, NDArray[np.uint8]] | None = None
        self._before_game: Any = None
        self._played = bytearray()
        self._checkpoints: deque[tuple[int, Any]] = deque(maxlen=2)

    def switch_on(self, seed: int) -> None:
        """Make the next ``new_game`` that of a new console. ``seed`` is ALE's ``random_seed``."""
        self.ale.restoreState(self._switched_on)
        self._before_game = None
        # ALE seeds its Mersenne Twister as C++ does. So does numpy's RandomState, but `random` does not.
        words = np.random.RandomState(seed).get_state(legacy=False)["state"]["key"].tolist()
        self._twister.setstate((random.Random.VERSION, (*words, len(words)), None))

    def reseed(self, seed: int) -> None:
        self._twister.seed(seed)

    def new_game(self) -> None:
        self._before_game = before = self.ale.cloneState()
        switches = before.getCurrentMode(), before.getDifficulty()
        if self._is_forgetful and switches == (self.mode, self.difficulty):
            self._start = self._start or self._played_start(self._switched_on)
            self.ale.restoreState(self._start[0])
            self._before_game, self.latest[...] = self._switched_on, self._start[1]
        else:
            self.ale.reset_game()
            self.ale.getScreen(self.latest)
        self.previous[...] = self.latest
        self._played.clear()
        self._checkpoints.clear()

    def play(self, action: int, frames: int) -> tuple[int, bool]:
        """Hold ``action`` for some frames, or until the game ends. Returns ``(reward, game_over)``."""
        ale, played, checkpoints, sticky = self.ale, self._played, self._checkpoints, self._stick_below
        if len(played) >= (checkpoints[-1][0] if checkpoints else 0) + _FRAMES_PER_CHECKPOINT:
            checkpoints.append((len(played), ale.cloneState()))
        reward, held = 0, played[-1] if played else NOOP
        for _ in range(frames):
            # ALE draws two 32-bit numbers a frame. The second is for the other player.
            if not sticky or self._twister.getrandbits(64) & 0xFFFFFFFF >= sticky:
                held = action
            reward += ale.act(held)
            played.append(held)
            self.previous, self.latest = self.latest, self.previous
            ale.getScreen(self.latest)
            if ale.game_over():
                return reward, True
        return reward, False

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"twister": np.array(self._twister.getstate()[1], np.uint32)}
        if self._before_game is not None:
            state["before_game"] = self._before_game.serialize()
            state["played"] = bytes(self._played)
            state["checkpoints"] = [(frame, saved.serialize()) for frame, saved in self._checkpoints]
            state["checksum"] = self._checksum()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        self.switch_on(seed=0)  # which is all that a state from before the first game needs
        self._twister.setstate((random.Random.VERSION, tuple(state["twister"].tolist()), None))
        if "before_game" not in state:
            return
        before_game, played = self._state_class(state["before_game"]), state["played"]
        checkpoints = [(frame, self._state_class(saved)) for frame, saved in state["checkpoints"]]
        if checkpoints:
            frame, checkpoint = checkpoints[0]
            self.ale.restoreState(checkpoint)
            self._replay(played[frame:])
        if not checkpoints or self._checksum() != state["checksum"]:
            self.previous[...] = self.latest[...] = self._played_start(before_game)[1]
            self._replay(played)
        if self._checksum() != state["checksum"]:
            raise ValueError(
                "The game did not come back exactly. Either its state was saved under another version of "
                "ale-py, or it was changed through `ale` directly. Reset the task to start a new game."
            )
        self._before_game = before_game
        self._played[:] = played
        self._checkpoints = deque(checkpoints, maxlen=2)

    def _played_start(self, before: Any) -> tuple[Any, NDArray[np.uint8]]:
        """Reset the console from the state ``before``. Returns the new state and the screen."""
        self.ale.restoreState(before)
        self.ale.reset_game()
        return self.ale.cloneState(), self.ale.getScreen()

    def _replay(self, actions: bytes) -> None:
        for action in actions:
            self.ale.act(action)
            self.previous, self.latest = self.latest, self.previous
            self.ale.getScreen(self.latest)

    def _checksum(self) -> int:
        return zlib.crc32(self.ale.cloneState().serialize() + self.previous.tobytes() + self.latest.tobytes())
