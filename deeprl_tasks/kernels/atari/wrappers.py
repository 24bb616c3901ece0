"""Kernels for the wrappers that skip, shrink, grey and stack frames. They work on any env's images."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from deeprl_tasks.kernels.atari._compiled import to_grey
from deeprl_tasks.kernels.atari.noise import on_noise
from deeprl_tasks.kernels.atari.screens import read_screen, unwatched_game, without_screen
from deeprl_tasks.kernels.atari.shrinking import Shrinker
from deeprl_tasks.kernels.kernel import Kernel, Unsupported, bound
from deeprl_tasks.kernels.wrappers import compiled, has_own_func

#: A faster ``observation``, which returns None for a state that it leaves to the layer's own.
Converter: TypeAlias = Callable[[Any], Any]


def _observing(converter_for: Callable[[Any], Converter], *examples: dict[str, Any]) -> Kernel:
    """The kernel of an ``ObservationWrapper``."""

    def build(method: Callable[..., Any], layer: Any) -> Callable[..., Any]:
        convert = converter_for(layer)

        def shortcut(_: Any, state: Any) -> Any:
            return NotImplemented if (converted := convert(state)) is None else converted

        return partial(method, layer, "observation", shortcut)

    step, reset = partial(build, compiled.observation_step), partial(build, compiled.observation_reset)
    return Kernel(step, on_noise(*examples), reset, replaces=("observation",))


def _shrunk(shape: Any, size: tuple[int, int], greys: bool = False) -> Converter:
    """OpenCV's area resize to ``(height, width)``; with ``greys``, after its conversion to grey."""
    if len(shape or ()) < 2 or shape[2:] not in ([(3,)] if greys else [(3,), ()]):
        raise Unsupported(f"its kernel takes no states of shape {shape}")
    shrinker = Shrinker(shape, size if greys else (*size, *shape[2:]))
    if shape[0] % size[0] == shape[1] % size[1] == 0:
        raise Unsupported("OpenCV has a fast way of its own to shrink by whole factors")
    return shrinker.shrunk


def _own_func(layer: Any) -> Any:
    if not has_own_func(layer):
        raise Unsupported("its func has been replaced")
    return layer.func


def _resizer(layer: Any) -> Converter:
    func, size = _own_func(layer), layer.cv2_shape
    shrunk = _shrunk(layer.env.observation_space.shape, size[::-1])
    return lambda state: shrunk(state) if layer.func is func and layer.cv2_shape is size else None


def _greyer(layer: Any) -> Converter:
    func, keeps_axis = _own_func(layer), layer.keep_dim

    def convert(state: Any) -> Any:
        grey = to_grey(state) if layer.func is func else None
        return grey[:, :, None] if keeps_axis and grey is not None else grey

    return convert


def _warper(layer: Any) -> Converter:
    size = layer.height, layer.width
    shrunk = _shrunk(layer.env.observation_space.shape, size, greys=True)

    def convert(state: Any) -> Any:
        frame = shrunk(state) if (layer.height, layer.width) == size else None
        return None if frame is None else frame[:, :, None]

    return convert


def _play_frame(env: Any, game: Any, action: Any) -> Any:
    return env.step(action) if game is None else without_screen(game, env.step, action)


def _max_and_skip(layer: Any, action: Any) -> Any:
    if layer._skip < 1 or layer._obs_buffer.dtype != np.uint8 or layer._obs_buffer.ndim < 2:
        return NotImplemented
    total, game = 0.0, unwatched_game(layer.env)
    for place in range(2 - layer._skip, 2):
        state, reward, terminated, truncated, info = _play_frame(layer.env, game, action)
        if place >= 0 and game is not None:
            read_screen(game.ale, game._obs_type == "grayscale", layer._obs_buffer[place])
        elif place >= 0:
            layer._obs_buffer[place] = state
        total += float(reward)
        if terminated or truncated:
            break
    return np.maximum(layer._obs_buffer[0], layer._obs_buffer[1]), total, terminated, truncated, info


def _build_frame_stack(layer: Any) -> Callable[..., Any]:
    if type(layer.env.observation_space) is not spaces.Box:
        raise Unsupported("its states are not in a Box")

    def step(action: Any) -> Any:
        state, reward, terminated, truncated, info = layer.env.step(action)
        layer.obs_queue.append(state)
        stack, kept = np.array(layer.obs_queue), layer.stacked_obs
        if stack.shape == kept.shape and stack.dtype == kept.dtype:
            kept[...] = stack
        else:
            stack = np.stack(layer.obs_queue, out=kept).copy()
        return stack, reward, terminated, truncated, info

    return step


def _build_preprocessing(layer: Any) -> Callable[..., Any]:
    size = layer.screen_size
    shrunk = _shrunk(layer.obs_buffer[0].shape, size[::-1])

    def step(action: Any) -> Any:
        if layer.frame_skip < 1 or layer.screen_size is not size:
            return NotImplemented
        total, game = 0.0, unwatched_game(layer.env)
        for frames_left in reversed(range(layer.frame_skip)):
            _, reward, terminated, truncated, info = _play_frame(layer.env, game, action)
            total += reward
            if layer.terminal_on_life_loss:
                lives = layer.ale.lives()
                terminated, layer.lives = terminated or lives < layer.lives, lives
            layer.game_over = terminated
            if terminated or truncated:
                break
            if frames_left < 2:
                read_screen(layer.ale, layer.grayscale_obs, layer.obs_buffer[frames_left])
        screen, previous = layer.obs_buffer
        if layer.frame_skip > 1:
            np.maximum(screen, previous, out=screen)
        if (state := shrunk(screen)) is None:
            return layer._get_obs(), total, terminated, truncated, info
        if layer.scale_obs:
            state = state.astype(np.float32) / 255.0
        if layer.grayscale_obs and layer.grayscale_newaxis:
            state = state[:, :, None]
        return state, total, terminated, truncated, info

    return step


# The examples shrink by the same ratios as from an Atari screen to 84 x 84.
RESIZE = _observing(_resizer, {"shape": (20, 21)})
GRAYSCALE = _observing(_greyer, {}, {"keep_dim": True})
WARP_FRAME = _observing(_warper, {"height": 20, "width": 21})
MAX_AND_SKIP = Kernel(bound(_max_and_skip), on_noise({}), trial_steps=12)
FRAME_STACK = Kernel(_build_frame_stack, on_noise({"stack_size": 3}), trial_steps=12)
PREPROCESSING = Kernel(
    _build_preprocessing,
    on_noise(
        {"screen_size": (21, 20), "terminal_on_life_loss": True, "grayscale_newaxis": True},
        {"screen_size": (21, 20), "grayscale_obs": False, "scale_obs": True, "frame_skip": 1},
    ),
    replaces=("_get_obs",),
    trial_steps=20,
)
