"""The engine as a Gymnasium env: it waits for ``reset``, can be reseeded, and flags time limits."""

import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.tasks.families.procgen.engine import (
    FRAME_SHAPE,
    GIVE_UP,
    PICTURE_SHAPE,
    Engine,
    with_time_limit,
)
from deeprl_tasks.tasks.families.procgen.games import COMBOS, GAMES, INT32_MAX, Settings
from deeprl_tasks.tasks.state.formats import saved_as

Frame: TypeAlias = NDArray[np.uint8]

# For copies of a game. A new engine first has to prepare its pictures, which takes as long as 40 steps.
_spare_engines: dict[Settings, Engine] = {}


@saved_as("ProcgenEnv")
class ProcgenEnv(gymnasium.Env[Frame, Any]):
    """One Procgen game behind Gymnasium's interface, with a state that can be saved."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, settings: Settings, render_human: bool, recorder: EpisodeRecorder) -> None:
        self.observation_space = spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = spaces.Discrete(len(COMBOS))
        self.settings = settings
        # Counted here and not in a wrapper, so that a restored game also has its return so far.
        self.recorder = recorder
        self.render_human = render_human
        self.time_limit = settings.time_limit
        self.engine: Engine | None = Engine(settings, _engine_seed(None))
        self.frame: Frame = self.engine.frame.copy()
        self.level_steps = 0
        # Between episodes, the engine already stands at the start of the next one.
        self.playing = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        engine = self._open_engine()
        if seed is not None:
            engine.close()
            engine = self.engine = Engine(self.settings, _engine_seed(seed))
        elif self.playing:
            engine.step(GIVE_UP)
            while not engine.first[0]:  # with sequential levels, that step may have won a level instead
                engine.step(GIVE_UP)
        self.recorder.begin()
        self.playing = True
        self.level_steps = 0
        self.frame = engine.frame.copy()
        return self.frame, self._with_picture({"level_seed": engine.level_seed[0]})

    def step(self, action: Any) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        # A game's step pushes the interpreter out of the processor's caches, so each call from here costs
        # several times its usual price. An ordinary step makes as few as it can.
        engine, recorder = self.engine or self._open_engine(), self.recorder
        if not self.playing:
            raise ResetNeeded("No episode is under way. Call reset() before step().")
        steps = self.level_steps + 1
        last_frame = self._frame_if_cut_short(engine, action) if steps >= self.time_limit else None
        engine.action[0] = action
        engine.act()
        reward, won = engine.reward[0], engine.prev_level_complete[0]
        recorder.total += reward
        recorder.length += 1
        info = {
            "level_seed": engine.level_seed[0],
            "prev_level_seed": engine.prev_level_seed[0],
            "prev_level_complete": won,
        }
        self.level_steps = 0 if won else steps
        if not engine.first[0]:
            self.frame = engine.frame.copy()
            return self.frame, reward, False, False, self._with_picture(info) if self.render_human else info
        self.playing = False
        truncated = last_frame is not None and not won
        self.frame = (self.frame if last_frame is None else last_frame).copy()
        return self.frame, reward, not truncated, truncated, self._with_picture(recorder.finish(info))

    def render(self) -> Any:
        engine = self._open_engine()
        if self.playing:
            return engine.picture()
        zoom = PICTURE_SHAPE[0] // FRAME_SHAPE[0]
        return self.frame.repeat(zoom, axis=0).repeat(zoom, axis=1)

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()
            self.engine = None

    def get_state(self) -> dict[str, Any]:
        game = self._open_engine().get_state()
        return {
            "settings": dict(vars(self.settings)),
            "game": game,
            "checksum": zlib.crc32(game),
            "frame": self.frame.copy(),
            "level_steps": self.level_steps,
            "playing": self.playing,
            "episode": (self.recorder.total, self.recorder.length),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        engine = self._open_engine()
        own = self.get_state()
        if not isinstance(state, Mapping) or not state.keys() >= own.keys():
            raise ValueError(f"Expected what Procgen's get_state returns, but found {state!r:.80}.")
        for name, value in own["settings"].items():
            if state["settings"].get(name) != value:
                raise ValueError(
                    f"This task has {name}={value!r}, but the state has {state['settings'].get(name)!r}. "
                    "Build the task with the arguments of the one that was saved."
                )
        if not isinstance(state["game"], bytes) or zlib.crc32(state["game"]) != state["checksum"]:
            raise ValueError("The saved game does not match its checksum, so the state is damaged.")
        engine.set_state(state["game"])
        self.frame = np.array(state["frame"], np.uint8)
        self.level_steps = state["level_steps"]
        self.playing = state["playing"]
        self.recorder.total, self.recorder.length = state["episode"]

    def _frame_if_cut_short(self, engine: Engine, action: int) -> Frame | None:
        """The frame after a level's last allowed step, or None if that step ends the level anyway.

        The engine reports neither, so a copy of the game with a higher time limit takes the step.
        """
        if self.settings.use_generated_assets:  # such a game cannot be copied
            return self.frame
        copy = _spare_engines.pop(self.settings, None) or Engine(self.settings, 0)
        copy.set_state(with_time_limit(engine.get_state(), INT32_MAX))
        copy.step(action)
        frame = None if copy.first[0] else copy.frame.copy()
        if len(_spare_engines) < len(GAMES):
            _spare_engines[self.settings] = copy
        return frame

    def _with_picture(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.render_human:
            info["rgb"] = self.render()
        return info

    def _open_engine(self) -> Engine:
        if self.engine is None:
            raise ClosedEnvironmentError("This Procgen task is closed. Build a new one.")
        return self.engine


def _engine_seed(seed: int | None) -> int:
    """``seed`` itself if the engine can take it, so that it plays what the makers' ``rand_seed`` does."""
    if seed is not None and seed <= INT32_MAX:
        return seed
    return int(np.random.default_rng(seed).integers(INT32_MAX, endpoint=True))
