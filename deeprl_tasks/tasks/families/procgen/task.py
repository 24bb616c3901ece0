"""The Procgen task."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.monitor.recorder import EpisodeRecorder
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.families.procgen import install
from deeprl_tasks.tasks.families.procgen.env import ProcgenEnv
from deeprl_tasks.tasks.families.procgen.games import COMBOS, GAMES, Settings, game_named, switch
from deeprl_tasks.tasks.family import Family
from deeprl_tasks.tasks.state.formats import saved_as


@saved_as("Procgen", arguments=["distribution_mode", "num_levels", "start_level", "render_human", "options"])
class Procgen(BaseTask):
    """One of the sixteen Procgen games, seen as 64 x 64 RGB frames.

    Levels are drawn from the ``num_levels`` that begin at ``start_level``, or from all levels if that number
    is 0. ``options`` are the game engine's other settings, such as ``use_backgrounds``.
    """

    #: The keys that each action holds down.
    combos = COMBOS

    def __init__(
        self,
        name: str,
        log_dir: LogDir = None,
        *,
        distribution_mode: str = "hard",
        num_levels: int = 0,
        start_level: int = 0,
        seed: int | None = None,
        render_human: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        # Gymnasium's users ask for this before they render. Here it is always on.
        one_of("render_mode", options.pop("render_mode", None), (None, "rgb_array"))
        options.update(distribution_mode=distribution_mode, num_levels=num_levels, start_level=start_level)
        settings = Settings.of(name, options)
        seed = None if seed is None else whole_number("seed", seed)
        self.name = f"procgen-{settings.game}"
        self.max_steps = None if settings.use_sequential_levels else settings.time_limit
        render_human = switch("render_human", render_human)
        self.env = self._game = ProcgenEnv(settings, render_human, EpisodeRecorder(self.name, log_dir))
        if seed is not None:
            self.seed(seed)

    def get_state(self) -> dict[str, Any]:
        """The game as it is now, as plain data."""
        return {**self._game.get_state(), "next_seed": self._next_seed}

    def set_state(self, state: Any) -> None:
        """Go to where ``get_state`` was called, on this task or on one with the same game and options."""
        self._game.set_state(state)
        self._next_seed = state.get("next_seed")

    @staticmethod
    def keys_to_action(keys: Iterable[str]) -> int:
        """The action that holds down the most of these keys, and no others."""
        pressed = {key.upper() for key in ([keys] if isinstance(keys, str) else keys)}
        return COMBOS.index(max(filter(pressed.issuperset, COMBOS), key=len))

    @staticmethod
    def normalized_score(name: str, returns: ArrayLike, distribution_mode: str = "hard") -> Any:
        """``returns`` of the game ``name``, on a scale from 0 for trivial play to 1 for the best."""
        one_of("distribution_mode for a normalised score", distribution_mode, ("easy", "hard"))
        low, high = getattr(GAMES[game_named(name)], distribution_mode)
        return (np.asarray(returns, np.float64) - low) / (high - low)


FAMILY = Family(
    title="Procgen",
    names=lambda: [f"procgen:{game}" for game in GAMES],
    claims=lambda name: name.lower().startswith(("procgen:", "procgen-")),
    build=Procgen,
    missing=lambda: None if install.find_engine() else install.COMMAND,
)
