"""From two screens of palette indices to one small grey frame, in compiled code.

The sums are in float32 and in the order of OpenCV's area resize, so that they round the same way.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

SCREEN_WIDTH = 160
_WORDS = SCREEN_WIDTH // 8


def compiled(function: Any) -> Any:
    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:  # no folder to cache in
        return numba.njit(function)


@compiled
def update_frame(
    first: NDArray[np.uint8],
    second: NDArray[np.uint8],
    greys: NDArray[np.uint8],
    column_sources: NDArray[np.uint8],
    column_weights: NDArray[np.float32],
    row_sources: NDArray[np.uint8],
    row_weights: NDArray[np.float32],
    seen: NDArray[np.uint64],
    narrowed: NDArray[np.float32],
    frame: NDArray[np.uint8],
) -> None:
    """Bring ``frame`` up to date. Only the rows that differ from the last call's are worked out again.

    ``greys[a, b]`` is the grey of the maximum of two colours. ``seen`` holds the last call's two screens,
    and ``narrowed`` their grey rows at the frame's width.
    """
    height, width = frame.shape
    # Eight pixels to a comparison.
    first_words, second_words = first.view(np.uint64), second.view(np.uint64)
    changed = np.zeros(len(first), np.bool_)
    grey = np.empty(SCREEN_WIDTH, np.float32)
    for y in range(len(first)):
        since_last = np.uint64(0)
        for word in range(_WORDS):
            since_last |= first_words[y, word] ^ seen[y, 0, word]
            since_last |= second_words[y, word] ^ seen[y, 1, word]
        if not since_last:
            continue
        changed[y] = True
        from_above = np.uint64(y == 0)
        for word in range(_WORDS):
            seen[y, 0, word] = first_words[y, word]
            seen[y, 1, word] = second_words[y, word]
            from_above |= first_words[y, word] ^ first_words[y - 1, word]
            from_above |= second_words[y, word] ^ second_words[y - 1, word]
        if not from_above:
            for x in range(width):
                narrowed[y, x] = narrowed[y - 1, x]
            continue
        for x in range(SCREEN_WIDTH):
            grey[x] = greys[first[y, x], second[y, x]]
        for x in range(width):
            narrowed[y, x] = 0
        for tap in range(len(column_sources)):
            for x in range(width):
                narrowed[y, x] += grey[column_sources[tap, x]] * column_weights[tap, x]

    sums = np.empty(width, np.float32)
    for y in range(height):
        stale = False
        for tap in range(len(row_sources)):
            stale |= changed[row_sources[tap, y]]
        if not stale:
            continue
        sums[:] = 0
        for tap in range(len(row_sources)):
            source, weight = row_sources[tap, y], row_weights[tap, y]
            for x in range(width):
                sums[x] += narrowed[source, x] * weight
        for x in range(width):
            frame[y, x] = np.int32(np.rint(sums[x]))
