"""Area resizing. The sums are in float32 and in the order of OpenCV's, so that they round the same way."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.kernels.kernel import Unsupported

try:
    from deeprl_tasks.kernels.atari._compiled import shrink
except ImportError:
    shrink = None

Image: TypeAlias = NDArray[np.uint8]
Taps: TypeAlias = tuple[NDArray[np.intc], NDArray[np.float32]]

# The compiled code has room for this many rows and columns.
_MAX_SIDE = 256


class Shrinker:
    """Shrinks images of one shape into ``frame``. It keeps its work, and redoes only what differs next time.

    A shape is (height, width), or (height, width, 3) for RGB, which turns grey if only the old shape has it.
    With ``greys``, an image is two screens of palette indices, and ``greys[a, b]`` is the value of a pixel.
    """

    def __init__(
        self, shape: tuple[int, ...], new_shape: tuple[int, ...], greys: Image | None = None
    ) -> None:
        if not all(0 < new <= old <= _MAX_SIDE for new, old in zip(new_shape[:2], shape[:2], strict=True)):
            raise Unsupported(f"it enlarges images, or they have a side of over {_MAX_SIDE} pixels")
        depth, new_depth = math.prod(shape[2:]), math.prod(new_shape[2:])
        self.frame: Image = np.zeros(new_shape, np.uint8)
        self._greys = greys
        self._rows = _area_taps(shape[0], new_shape[0], 1)
        self._columns = _area_taps(shape[1], new_shape[1], new_depth)
        # The last images, and their rows at the new width. Zeros describe black, so they are a valid start.
        seen = np.zeros((1 if greys is None else 2, *shape[:2], depth), np.uint8)
        narrowed = np.zeros((shape[0], new_shape[1] * new_depth), np.float32)
        self._work = (greys, *self._rows, *self._columns, seen, narrowed, self.frame)

    def shrunk(self, image: Any) -> Image | None:
        """A new array; or None unless ``image`` is a contiguous uint8 array of the right shape."""
        return self.frame.copy() if shrink(image, None, *self._work) else None

    def blend(self, screen: Image, other: Image) -> None:
        """Bring ``frame`` up to date with two screens. This also works without the compiled code."""
        assert self._greys is not None
        if shrink is not None:
            shrink(screen, other, *self._work)
        else:
            narrowed = _summed(self._greys[screen, other].T, self._columns)
            self.frame[...] = np.rint(_summed(narrowed.T, self._rows))


def _summed(rows: NDArray[Any], taps: Taps) -> Any:
    return sum(rows[sources] * weights[:, None] for sources, weights in zip(*taps, strict=True))


def _area_taps(size: int, new_size: int, depth: int) -> Taps:
    """The values that each new value covers and their shares, both indexed by [tap, new value]."""
    # In units of 1 / new_size of a pixel, all edges are whole numbers.
    starts = np.arange(new_size).repeat(depth) * size
    pixels = starts // new_size + np.arange(math.ceil(size / new_size) + 1)[:, None]
    covered = np.minimum((pixels + 1) * new_size, starts + size) - np.maximum(pixels * new_size, starts)
    used = (covered > 0).any(axis=1)
    sources = np.minimum(pixels[used], size - 1) * depth + np.arange(len(starts)) % depth
    return sources.astype(np.intc), (np.maximum(covered[used], 0) / size).astype(np.float32)
