"""The rules of play around the emulator: no-ops, frame skip, episode records, lives, FIRE and rewards."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.families.atari.emulator import FIRE, NOOP, Emulator
from deeprl_tasks.tasks.families.atari.frames import Dataset, FrameStack, Ram
from deeprl_tasks.tasks.families.atari.settings import Settings
from deeprl_tasks.tasks.state.formats import saved_as

# A reset gives up once this many games in a row have ended during its own steps.
_MAX_FALSE_STARTS = 20


@saved_as("AtariEnv")
class AtariEnv(gymnasium.Env[Any, Any]):
    """An Atari game with the usual preprocessing, in one layer instead of a chain of wrappers."""

    render_mode = "rgb_array"

    def __init__(
        self,
        emulator: Emulator,
        view: FrameStack | Ram,
        settings: Settings,
        recorder: EpisodeRecorder,
        dataset: Dataset | None,
    ) -> None:
        self.ale = emulator.ale
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / settings.frame_skip}
        self.recorder = recorder
        #: Each logs the games that `recorder` counts, in a folder of its own.
        self.other_recorders: list[EpisodeRecorder] = []
        #: False after a lost life, when a reset goes on with the game. Episodic-life wrappers use this name.
        self.was_real_done = True

        self.emulator = emulator
        self._view = view
        self.settings = settings
        self._dataset = dataset
        self._blend = settings.frame_skip > 1
        self._started = False
        self._over = True
        self._lives = 0

        ale = self.ale
        self._actions = ale.getLegalActionSet() if settings.full_action_space else ale.getMinimalActionSet()
        #: ALE's number for each action.
        self.buttons = [int(action.value) for action in self._actions]
        self._opening = (1, 2) if settings.fire_on_reset and FIRE in self.buttons else ()
        self.action_space = spaces.Discrete(len(self.buttons))
        high, dtype = (1, np.float32) if settings.scale_states else (255, np.uint8)
        self.observation_space = spaces.Box(0, high, view.shape, dtype)
        self._seed(None)

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def get_saved(self) -> tuple[list[NDArray[np.uint8]], list[int]]:
        """Forwards to the dataset, as ``clear_saved`` does, so that a pool's ``call`` finds it."""
        return self._kept_dataset().get_saved()

    def clear_saved(self) -> None:
        self._kept_dataset().clear_saved()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Go on after a lost life; otherwise, or with a seed, start a new game.

        If the game ends in the steps taken here, the next one starts, and the info has the old ``episode``.
        """
        if seed is not None:
            self._seed(seed)
        new_game, self.was_real_done = self.was_real_done, True
        info: Info = {}
        for _ in range(_MAX_FALSE_STARTS):
            if new_game:
                self._new_game()
            else:
                self._resume(info)
            for action in self._opening:
                self._play(action, info)
                if self._lost_life():
                    self._resume(info)
            if not self._over:
                state = self._view.first(self._blend and (bool(self._opening) or not new_game))
                return self._scaled(state), {"lives": self._lives, **info}
            new_game = True
        raise RuntimeError(
            f"{_MAX_FALSE_STARTS} games in a row ended before the agent's first step. "
            "Raise max_frames, or lower frame_skip or the number of no-ops."
        )

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if not self._started:
            raise ResetNeeded("Call reset before the first step.")
        info: Info = {}
        reward = info["reward"] = self._play(action, info)
        terminated, truncated = self._lost_life(), False
        info["lives"] = self._lives
        self.was_real_done = self._over or not terminated
        if self._over:
            terminated |= self.ale.game_over(with_truncation=False)
            truncated = self.ale.game_truncated()
        if reward:
            settings = self.settings
            reward = float(np.sign(reward)) if settings.clip_rewards else reward * settings.reward_scale
        return self._scaled(self._view.next(self._blend)), reward, terminated, truncated, info

    def reseed(self, seed: int) -> None:
        """Draw other sticky actions from here on. A pool's ``restore`` calls this."""
        self.emulator.reseed(seed)

    def render(self) -> Any:
        if not self._started:
            raise ResetNeeded("Call reset before the first render.")
        return self.ale.getScreenRGB()

    def get_game(self) -> dict[str, Any]:
        """All that the env's future depends on, as plain data."""
        return {
            "emulator": self.emulator.get_state(),
            "view": self._view.get_state(),
            "generator": self.np_random.bit_generator.state,
            "progress": (self._started, self._over, self.was_real_done, self._lives),
            "episode": (self.recorder.total, self.recorder.length),
        }

    def set_game(self, game: dict[str, Any]) -> None:
        # If the emulator refuses the state, the next reset starts a new game.
        self._started, self.was_real_done = False, True
        self.emulator.set_state(game["emulator"])
        self._view.set_state(game["view"])
        self.np_random.bit_generator.state = game["generator"]
        self._started, self._over, self.was_real_done, self._lives = game["progress"]
        self.recorder.total, self.recorder.length = game["episode"]

    def _kept_dataset(self) -> Dataset:
        if self._dataset is None:
            raise ValueError("This task saves no frames. Build it as PixelAtari(name, dataset=True).")
        return self._dataset

    def _seed(self, seed: int | None) -> None:
        # Split the seed as ale-py's own env does, so that it gives the same no-ops and sticky actions.
        noop_seed, sticky_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        self.np_random = np.random.default_rng(noop_seed)
        self.emulator.switch_on(sticky_seed)
        self.was_real_done = True

    def _new_game(self) -> None:
        self.emulator.new_game()
        noop_max = self.settings.noop_max
        for _ in range(self.np_random.integers(1, noop_max + 1) if noop_max else 0):
            _, over = self.emulator.play(NOOP, 1)
            if over:
                self.emulator.new_game()
        self._started, self._over, self._lives = True, False, self.ale.lives()
        self.recorder.begin()
        if self._dataset is not None:
            self._dataset.save_frame(blend=False)

    def _resume(self, info: Info) -> None:
        self._play(0, info)
        self._lives = self.ale.lives()

    def _play(self, action: Any, info: Info) -> float:
        """Take one step of the game. If that ends it, ``info`` gets its ``episode``."""
        if self._over:
            return 0.0
        points, self._over = self.emulator.play(self.buttons[action], self.settings.frame_skip)
        reward = float(points)
        self.recorder.add(reward)
        if self._dataset is not None:
            self._dataset.saved_actions.append(int(action))
            self._dataset.save_frame(self._blend)
        if self._over:
            ending: Info = {}
            for recorder in (self.recorder, *self.other_recorders):
                ending = recorder.finish(ending)
            info.update(ending)
        return reward

    def _lost_life(self) -> bool:
        before, self._lives = self._lives, self.ale.lives()
        # Qbert plays on for some frames with no lives; the last life ends with the game.
        return self.settings.episode_life and 0 < self._lives < before

    def _scaled(self, state: NDArray[np.uint8]) -> NDArray[Any]:
        return np.divide(state, 255, dtype=np.float32) if self.settings.scale_states else state
