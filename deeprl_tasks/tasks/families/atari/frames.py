"""What the agent sees of the emulator: a stack of small frames, or the RAM."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.kernels.atari.shrinking import Shrinker
from deeprl_tasks.tasks.families.atari.emulator import Emulator


class Ram:
    """The console's 128 bytes."""

    shape: tuple[int, ...] = (128,)

    def __init__(self, emulator: Emulator) -> None:
        self._ale = emulator.ale

    def first(self, blend: bool) -> NDArray[np.uint8]:
        return self.next(blend)

    def next(self, blend: bool) -> NDArray[np.uint8]:
        ram: NDArray[np.uint8] = self._ale.getRAM()
        return ram

    def get_state(self) -> None:
        return None

    def set_state(self, state: Any) -> None:
        """Nothing to restore: the RAM is part of the emulator's state."""


class FrameStack:
    """The last few frames, oldest first. With ``blend``, a frame is the maximum of the last two screens.

    A frame has one plane of grey, or one each of red, green and blue. All planes lie along one axis.
    """

    def __init__(
        self,
        emulator: Emulator,
        palette: NDArray[np.uint8],
        size: tuple[int, int],
        length: int,
        channels_last: bool,
        grayscale: bool,
    ) -> None:
        (height, width), (screen_height, screen_width) = size, emulator.latest.shape
        if height > screen_height or width > screen_width:
            raise ValueError(
                f"frame_size must be at most the screen's {screen_height, screen_width}, but is {size}."
            )
        # For each plane, the value of a pixel by its palette indices in the two screens.
        tables = [np.maximum.outer(channel, channel) for channel in palette.T]
        tables = [_grey(*tables)] if grayscale else tables
        planes = length * len(tables)
        self.shape: tuple[int, ...] = (*size, planes) if channels_last else (planes, *size)
        self._emulator = emulator

        self._stack = np.zeros(self.shape, np.uint8)
        self._planes = np.moveaxis(self._stack, -1, 0) if channels_last else self._stack
        shrinkers = [Shrinker(emulator.latest.shape, size, table) for table in tables]
        self._newest = list(zip(self._planes[-len(tables) :], shrinkers, strict=True))
        # In either layout, one shift of the flat bytes moves every frame to the next older place.
        flat, step = self._stack.reshape(-1).data, len(tables) * (1 if channels_last else height * width)
        self._older, self._newer = flat[:-step], flat[step:]

    def first(self, blend: bool) -> NDArray[np.uint8]:
        self.next(blend)
        for channel, (_, shrinker) in enumerate(self._newest):
            self._planes[channel :: len(self._newest)] = shrinker.frame
        return self._stack.copy()

    def next(self, blend: bool) -> NDArray[np.uint8]:
        latest = self._emulator.latest
        self._older[:] = self._newer
        for plane, shrinker in self._newest:
            shrinker.blend(self._emulator.previous if blend else latest, latest)
            plane[...] = shrinker.frame
        return self._stack.copy()

    def get_state(self) -> NDArray[np.uint8]:
        return self._stack.copy()

    def set_state(self, state: Any) -> None:
        self._stack[...] = state


class Dataset:
    """Full-size RGB frames, one after each step and each new game's no-ops, and the actions between them."""

    def __init__(self, emulator: Emulator, palette: NDArray[np.uint8]) -> None:
        self._emulator = emulator
        self._palette = palette
        self.clear_saved()

    def get_saved(self) -> tuple[list[NDArray[np.uint8]], list[int]]:
        return self.saved_obs, self.saved_actions

    def clear_saved(self) -> None:
        """Start new lists. Those that ``get_saved`` returned stay as they are."""
        self.saved_obs: list[NDArray[np.uint8]] = []
        self.saved_actions: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a pool's ``get_attr`` gives, holds what was saved and no emulator."""
        return {"saved_obs": self.saved_obs, "saved_actions": self.saved_actions}

    def save_frame(self, blend: bool) -> None:
        frame = self._palette.take(self._emulator.latest, axis=0)
        if blend:
            np.maximum(frame, self._palette.take(self._emulator.previous, axis=0), out=frame)
        self.saved_obs.append(frame)


def _grey(*channels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """In OpenCV's fixed point."""
    red, green, blue = (channel.astype(np.int32) for channel in channels)
    greys: NDArray[np.uint8] = ((9798 * red + 19235 * green + 3735 * blue + 2**14) >> 15).astype(np.uint8)
    return greys
