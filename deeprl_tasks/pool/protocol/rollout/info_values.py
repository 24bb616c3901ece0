"""What a rollout carries for one of its ``info_keys``: an array of floats if it can, and else of objects.

That depends on the values of all workers, so each sends its own as they were. It also sends single numbers as
an array, which spares the caller a look at each of them.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.packed import pack, unpack


class InfoValues(NamedTuple):
    """The values of one key in one worker's infos."""

    #: For each step, a list with the value of each task, or None where its info lacks the key.
    packed: list[bytes]
    numbers: NDArray[np.float64] | None

    @classmethod
    def of(cls, steps: Sequence[list[Any]]) -> Self:
        numbers = _numbers(list(chain.from_iterable(steps)), allow_arrays=False)
        return cls(list(map(pack, steps)), None if numbers is None else numbers.reshape(len(steps), -1))


def joined(parts: Sequence[InfoValues], as_objects: bool) -> NDArray[Any]:
    """The workers' values side by side, with the axes (steps, n)."""
    arrays = [part.numbers for part in parts if part.numbers is not None]
    if len(arrays) == len(parts) and not as_objects:
        return np.concatenate(arrays, axis=1)
    steps = list(zip(*(part.packed for part in parts), strict=True))
    values = [value for step in steps for packed in step for value in unpack(packed)]
    array = None if as_objects else _numbers(values, allow_arrays=True)
    array = np.fromiter(values, object) if array is None else array
    return array.reshape(len(steps), len(values) // len(steps), *array.shape[1:])


def _numbers(values: list[Any], allow_arrays: bool) -> NDArray[np.float64] | None:
    """With NaN for each None. None unless the other values are numbers of one shape."""
    present = [value for value in values if value is not None]
    try:
        # The first goes alone, since an array of texts would make each as long as the longest.
        first = np.array(present[:1])
        found = (
            np.array(present) if first.dtype.kind in "biuf" and (allow_arrays or first.ndim == 1) else None
        )
    except (ValueError, TypeError):  # as when lists differ in length
        return None
    if found is None or found.dtype.kind not in "biuf":
        return None
    if len(present) == len(values):
        return found.astype(np.float64, copy=False)
    numbers = np.full((len(values), *found.shape[1:]), np.nan)
    numbers[[value is not None for value in values]] = found
    return numbers
