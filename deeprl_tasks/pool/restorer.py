"""Puts restored tasks into a worker: in two phases for a load, and in place after a failure."""

from collections.abc import Sequence
from contextlib import suppress

from gymnasium import spaces

from deeprl_tasks.pool.batch import Batch
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Buffers, Columns, state_of
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import Progress
from deeprl_tasks.pool.replay import LoggedRequest, Mismatch, OtherTask, Replayer, describe, same
from deeprl_tasks.pool.slot import Slot


class Restorer:
    """For one load or resumption. ``slots`` are the worker's own; ``batch`` is None if it has none yet."""

    def __init__(self, slots: dict[int, Slot], batch: Batch | None, progress: Progress) -> None:
        self._slots = slots
        self._batch = batch
        self._progress = progress
        self._scratch = Buffers(batch.buffers.layout if batch else Layout(spaces.Space()), max(slots) + 1)
        self._staged: dict[int, tuple[Slot, Replayer]] = {}

    def stage(self, slot: Slot, pickled: bytes) -> tuple[str, bool] | None:
        """Restore a new task beside the present one. Says why it differs, and if it is another task."""
        replayer = Replayer(slot, self._scratch, self._progress)
        self._staged[slot.index] = slot, replayer
        try:
            replayer.restore(pickling.load(pickled))
        except Exception as error:
            return describe(error), isinstance(error, OtherTask)
        return None

    def commit(self, tasks: Sequence[int]) -> None:
        """Put these staged tasks in the place of the present ones, and drop the other staged ones."""
        for task, (slot, replayer) in self._staged.items():
            if task in tasks:
                slot, self._slots[task] = self._slots[task], slot
                self._publish(task, replayer)
            with suppress(Exception):
                slot.task.close()

    def resume(
        self, saved: dict[int, bytes | None], log: list[LoggedRequest], expected: Columns
    ) -> dict[int, str]:
        """Bring just-built tasks to their checkpoints and through the log. Says why some differ."""
        mismatches = {}
        scratch, first = self._scratch, min(self._slots)
        for task, pickled in saved.items():
            slot = self._slots[task]
            replayer = Replayer(slot, scratch, self._progress)
            try:
                if pickled is not None:
                    replayer.restore(pickling.load(pickled))
                replayer.catch_up(log)
                if slot.started and not same(
                    replayer.state, state_of(scratch.layout, expected, task - first)
                ):
                    raise Mismatch("the same actions led to another state")
                self._publish(task, replayer)
            except Exception as error:
                mismatches[task] = describe(error)
        return mismatches

    def _publish(self, task: int, replayer: Replayer) -> None:
        if self._batch and self._slots[task].started:
            self._slots[task].had_reset_info = True
            self._batch.write(self._batch.buffers.states, task, replayer.state)
