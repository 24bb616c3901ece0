"""The kernel for ale-py's env, which paints each screen from its palette indices.

ALE colours every pixel anew, and that takes a third as long as playing the frame. The indices cost next to
nothing, and painting them can copy each row that repeats the one above.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from deeprl_tasks.common.layers import class_at
from deeprl_tasks.kernels.atari._compiled import paint
from deeprl_tasks.kernels.atari.shrinking import Image
from deeprl_tasks.kernels.kernel import Kernel, bound
from deeprl_tasks.kernels.methods import FastMethod

_SCREENS = ("rgb", "grayscale")
# The wrappers that pass a state on without a look at it. One that has a kernel is the library's own class.
_BLIND = frozenset(
    {"TimeLimit", "OrderEnforcing", "RecordEpisodeStatistics", "Monitor", "NoopResetEnv", "StickyActionEnv"}
)


def read_screen(ale: Any, grey: bool, out: Any = None) -> Any:
    """What ``getScreenGrayscale`` or ``getScreenRGB`` gives, in ``out`` or in a new array."""
    read = ale.getScreenGrayscale if grey else ale.getScreenRGB
    console: Any = class_at("ale_py.ALEInterface")
    if type(ale) is not console:
        return read() if out is None else read(out)
    indices, palette = ale.getScreen(), _palette(ale.getString("rom_file"), grey)
    shape = indices.shape if grey else (*indices.shape, 3)
    if out is None:
        out = np.empty(shape, np.uint8)
    if out.shape != shape or not paint(indices, palette, out):
        read(out)
        palette[indices, :3] = out.reshape(*indices.shape, -1)
        palette[indices, 3] = True
    return out


@cache
def _palette(rom_file: str, grey: bool) -> Image:
    """For each index, its colour and whether that is known yet. ALE does not give out its palettes."""
    return np.zeros((256, 4), np.uint8)


def unwatched_game(env: Any) -> Any:
    """ale-py's env at the bottom of ``env``, if no layer on the way looks at its screens; else None."""
    while type(step := env.step) is FastMethod and step.__self__ is env and step.applies:
        kind = type(env)
        if kind is PassiveEnvChecker:  # which looks at the first two
            if not getattr(env, "checked_data_reuse", env.checked_step):
                return None
        elif kind.__name__ not in _BLIND:
            return env if kind is class_at("ale_py.env.AtariEnv") and env._obs_type in _SCREENS else None
        env = env.env
    return None


def without_screen(game: Any, step: Callable[..., Any], *arguments: Any) -> Any:
    """``step(*arguments)``, with ale-py's env ``game`` set to give its RAM, so that it reads no screen."""
    obs_type = game._obs_type
    try:
        game._obs_type = "ram"
        return step(*arguments)
    finally:
        game._obs_type = obs_type


def _step(game: Any, action: Any) -> Any:
    if game._obs_type not in _SCREENS or game.sound_obs:
        return NotImplemented
    _, reward, terminated, truncated, info = without_screen(game, type(game).step, game, action)
    return read_screen(game.ale, game._obs_type == "grayscale"), reward, terminated, truncated, info


def _example(like: Any) -> Any:
    env = type(like)(like._game, frameskip=1, repeat_action_probability=0.0)
    env.load_game = lambda: None  # a seeded reset would load it again, which takes most of a trial's time
    return env


def _examples(like: Any) -> list[Callable[[], Any]]:
    return [partial(_example, like)]


ENV = Kernel(bound(_step), _examples, replaces=("_get_obs", "_get_info"), trial_steps=10)
