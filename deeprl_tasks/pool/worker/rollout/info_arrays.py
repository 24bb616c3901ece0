"""The infos that a rollout was asked to carry, as arrays of floats with NaN where an info lacks the key."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import Play
from deeprl_tasks.pool.protocol.packed import unpack


class UnfitInfo(ValueError):
    """The info of ``task`` has a value that does not fit its array."""

    task: int


class InfoArrays:
    """Gathers the ``info_keys`` of one worker's part of a rollout."""

    def __init__(self, request: Play, buffers: Buffers) -> None:
        self._request, self._buffers = request, buffers
        #: A key gets its array when its first value shows the shape.
        self.arrays: dict[str, NDArray[np.float64]] = {}

    def add(self, step: int) -> None:
        """Read the infos of the step that has just been taken."""
        for row, info in enumerate(map(unpack, self._buffers.infos.take(None) or ())):
            for key in self._request.info_keys:
                if (value := info.get(key)) is not None:
                    self._put(key, step, row, value)

    def _put(self, key: str, step: int, row: int, value: Any) -> None:
        request, array = self._request, self.arrays.get(key)
        try:
            numbers = np.asarray(value)
        except ValueError:  # its rows have different lengths
            numbers = np.array([None])
        if numbers.dtype.kind not in "biuf" or (array is not None and array.shape[2:] != numbers.shape):
            expected = "numbers" if array is None else f"numbers of shape {array.shape[2:]}"
            error = UnfitInfo(
                f"Expected info[{key!r}] to be {expected}, but found {value!r:.80}. "
                "Leave it out of info_keys."
            )
            error.task = request.tasks[row]
            raise error
        if array is None:
            array = self.arrays[key] = np.full((request.steps, len(request.tasks), *numbers.shape), np.nan)
        array[step, row] = numbers
