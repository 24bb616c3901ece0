"""The infos that a rollout was asked to carry, as arrays of floats with NaN where an info lacks the key."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import Play, Reply


class UnfitInfo(ValueError):
    """The info of ``task`` has a value that does not fit its array."""

    task: int


class InfoArrays:
    """Gathers the ``info_keys`` of one worker's part of a rollout."""

    def __init__(self, request: Play, buffers: Buffers) -> None:
        self._request, self._buffers = request, buffers
        #: A key gets its array when its first value shows the shape.
        self.arrays: dict[str, NDArray[np.float64]] = {}

    def add(self, step: int, reply: Reply[Any]) -> None:
        """Read the infos of the step that has just been taken, from the buffers and from its reply."""
        buffers, keys = self._buffers, self._request.info_keys
        for form_id in set(buffers.info_ids.tolist()) & buffers.info_forms.keys():
            form, (rows,) = buffers.info_forms[form_id], (buffers.info_ids == form_id).nonzero()
            for key in keys:
                if key in form.keys:
                    self._put(key, step, rows, form.column(buffers.info_numbers, key)[rows])
        for task, pickled in reply.infos.items():
            info = pickling.load(pickled)
            for key in keys:
                if info.get(key) is not None:
                    self._put(key, step, [task - self._request.tasks[0]], [info[key]])

    def _put(self, key: str, step: int, rows: Any, values: Any) -> None:
        request, array = self._request, self.arrays.get(key)
        try:
            numbers = np.asarray(values)
        except ValueError:  # its rows have different lengths
            numbers = np.array([None])
        if numbers.dtype.kind not in "biuf" or (array is not None and array.shape[2:] != numbers.shape[1:]):
            expected = "numbers" if array is None else f"numbers of shape {array.shape[2:]}"
            error = UnfitInfo(
                f"Expected info[{key!r}] to be {expected}, but found {values[0]!r:.80}. "
                "Leave it out of info_keys."
            )
            error.task = request.tasks[rows[0]]
            raise error
        if array is None:
            array = self.arrays[key] = np.full(
                (request.steps, len(request.tasks), *numbers.shape[1:]), np.nan
            )
        array[step, rows] = numbers
