"""From two screens of palette indices to one small grey frame, in compiled code.

Little of a screen changes in a step, so this code keeps its work and redoes only what differs. It compares
words of eight pixels. The sums are in float32 and in the order of OpenCV's area resize, so that they round
the same way. Indices are unsigned where that matters: numba checks each signed one for being negative.
"""

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.compiling import compiled

_SCREEN_WIDTH = 160
_WORDS = _SCREEN_WIDTH // 8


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
    """Bring ``frame`` up to date with the two screens.

    ``greys[a, b]`` is the grey of the maximum of two colours. ``seen`` holds the last call's two screens,
    and ``narrowed`` their grey rows at the frame's width.
    """
    width = frame.shape[1]
    first_words, second_words = first.reshape(-1).view(np.uint64), second.reshape(-1).view(np.uint64)
    differs = np.empty(len(first_words), np.uint8)
    for word in range(len(differs)):
        differs[word] = ((first_words[word] ^ seen[0, word]) | (second_words[word] ^ seen[1, word])) != 0
    fours = differs.view(np.uint32).reshape(-1, _WORDS // 4)

    changed = np.zeros(len(first), np.bool_)
    grey = np.empty(_SCREEN_WIDTH, np.float32)
    for y in range(len(first)):
        changed[y] = fours[y, 0] | fours[y, 1] | fours[y, 2] | fours[y, 3] | fours[y, 4]
        if not changed[y]:
            continue
        row = y * _WORDS
        start, stop = 0, _WORDS
        while not differs[row + start]:
            start += 1
        while not differs[row + stop - 1]:
            stop -= 1
        for word in range(np.uint64(row + start), np.uint64(row + stop)):
            seen[0, word], seen[1, word] = first_words[word], second_words[word]

        if y > 0 and _repeats_above(first_words, row) and _repeats_above(second_words, row):
            for x in range(width):
                narrowed[y, x] = narrowed[y - 1, x]
            continue
        left, right = start * width // _WORDS, (stop * width - 1) // _WORDS
        for x in range(np.uint64(column_sources[0, left]), np.uint64(column_sources[-1, right] + 1)):
            grey[x] = greys[first[y, x], second[y, x]]
        columns = range(np.uint64(left), np.uint64(right + 1))
        for x in columns:
            narrowed[y, x] = 0
        for tap in range(len(column_sources)):
            for x in columns:
                narrowed[y, x] += grey[column_sources[tap, x]] * column_weights[tap, x]

    _sum_rows(narrowed, changed, row_sources, row_weights, frame)


@compiled
def _repeats_above(words: NDArray[np.uint64], row: int) -> bool:
    difference = np.uint64(0)
    for word in range(_WORDS):
        difference |= words[np.uint64(row + word)] ^ words[np.uint64(row + word - _WORDS)]
    return not difference


@compiled
def _sum_rows(
    narrowed: NDArray[np.float32],
    changed: NDArray[np.bool_],
    sources: NDArray[np.uint8],
    weights: NDArray[np.float32],
    frame: NDArray[np.uint8],
) -> None:
    height, width = frame.shape
    sums = np.empty(width, np.float32)
    for y in range(height):
        stale = False
        for tap in range(len(sources)):
            stale |= changed[sources[tap, y]]
        if not stale:
            continue
        sums[:] = 0
        for tap in range(len(sources)):
            source, weight = sources[tap, y], weights[tap, y]
            for x in range(width):
                sums[x] += narrowed[source, x] * weight
        for x in range(width):
            frame[y, x] = np.int32(np.rint(sums[x]))
