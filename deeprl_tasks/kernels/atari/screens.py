"""The kernel for ale-py's env, which paints each screen from its palette indices.

ALE colours every pixel anew, and that takes a third as long as playing the frame. The indices cost next to
nothing, and painting them can copy each row that repeats the one above.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from deeprl_tasks.common.layers import class_at
from deeprl_tasks.kernels.atari._compiled import paint
from deeprl_tasks.kernels.atari.shrinking import Image
from deeprl_tasks.kernels.kernel import Kernel, bound


def read_screen(ale: Any, grey: bool, out: Any = None) -> Any:
    """What ``getScreenGrayscale`` or ``getScreenRGB`` gives, in ``out`` or in a new array."""
    if type(ale) is not class_at("ale_py.ALEInterface"):
        read = ale.getScreenGrayscale if grey else ale.getScreenRGB
        return read() if out is None else read(out)
    indices, palette = ale.getScreen(), _palette(ale.getString("rom_file"), grey)
    shape = indices.shape if grey else (*indices.shape, 3)
    if out is None:
        out = np.empty(shape, np.uint8)
    if out.shape != shape or not paint(indices, palette, out):
        (ale.getScreenGrayscale if grey else ale.getScreenRGB)(out)
        palette[indices, :3] = out.reshape(*indices.shape, -1)
        palette[indices, 3] = True
    return out


@cache
def _palette(rom_file: str, grey: bool) -> Image:
    """For each index, its colour and whether that is known yet. ALE does not give out its palettes."""
    return np.zeros((256, 4), np.uint8)


def _step(env: Any, action: Any) -> Any:
    obs_type = env._obs_type
    if obs_type not in ("rgb", "grayscale") or env.sound_obs:
        return NotImplemented
    try:
        # Asked for the RAM, the env's own step does all but read the screen, whatever its other options.
        env._obs_type = "ram"
        _, reward, terminated, truncated, info = type(env).step(env, action)
    finally:
        env._obs_type = obs_type
    return read_screen(env.ale, obs_type == "grayscale"), reward, terminated, truncated, info


def _example(like: Any) -> Any:
    env = type(like)(like._game, frameskip=1, repeat_action_probability=0.0)
    env.load_game = lambda: None  # a seeded reset would load it again, which takes most of a trial's time
    return env


def _examples(like: Any) -> list[Callable[[], Any]]:
    return [partial(_example, like)]


ENV = Kernel(bound(_step), _examples, replaces=("_get_obs", "_get_info"), trial_steps=10)
