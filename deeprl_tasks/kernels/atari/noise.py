"""The env in the trials of the wrappers for frames."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_SHAPE = (50, 40, 3)


class Noise(gymnasium.Env[Any, Any]):
    """Stands in for an Atari env and its console. Random screens test rounding far better than a game's."""

    _frameskip = 1

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, _SHAPE, np.uint8)
        self.action_space = spaces.Discrete(3)
        self.ale, self._frames = self, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._frames = 0
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        self._frames += 1
        self._screen = self.np_random.integers(256, size=_SHAPE, dtype=np.uint8)
        self._screen[0] = self._screen[0, :, :1]  # the grey of a grey lies on the edge between two levels
        return self._screen, float(action), self._frames > 22, False, {"frames": self._frames}

    def get_action_meanings(self) -> list[str]:
        return ["NOOP"]

    def lives(self) -> int:
        return 3 - self._frames // 15

    def getScreenRGB(self, out: Any) -> None:
        out[...] = self._screen if out.ndim == 3 else self._screen[..., 0]

    getScreenGrayscale = getScreenRGB


def on_noise(*options: dict[str, Any]) -> Callable[[Any], list[Callable[[], Any]]]:
    """A kernel's ``examples``: its wrapper around ``Noise``, once with each of these options."""
    return lambda layer: [partial(_wrapped, type(layer), each) for each in options]


def _wrapped(wrapper: type, options: dict[str, Any]) -> Any:
    return wrapper(Noise(), **options)
