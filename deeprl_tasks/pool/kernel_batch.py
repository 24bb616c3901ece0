"""A batch that hands its steps to a family's compiled kernel, while that plays every task exactly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from deeprl_tasks.pool.batch import Batch
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.protocol import NONE_DONE, RUNNING, SOME_DONE, Progress, Reply
from deeprl_tasks.pool.slot import Slot
from deeprl_tasks.tasks.kernel import Kernel, Outputs


def shared_kernel_factory(slots: dict[int, Slot]) -> Any:
    """What builds a kernel for all of these tasks, or None."""
    first, *others = (slot.hooks.engine for slot in slots.values())
    return first if all(other == first for other in others) else None


class KernelBatch(Batch):
    """While ``path`` is "kernel", the kernel holds the state of every task that has been reset."""

    def __init__(self, slots: dict[int, Slot], buffers: Buffers, progress: Progress) -> None:
        super().__init__(slots, buffers, progress, check_finite=False)
        self._first = min(slots)
        self._factory = shared_kernel_factory(slots)
        self._tasks = [slot.task for slot in slots.values()]
        self._kernel = self._build()
        self._refused = self._first
        self._load(list(slots))

    @contextmanager
    def opened(self, tasks: Sequence[int]) -> Iterator[None]:
        if self.path == "kernel":
            self._store(tasks)
        try:
            with super().opened(tasks):
                yield
        finally:
            self._take_back(tasks)

    def step(self, tasks: Sequence[int] | None, actions: Actions) -> Reply:
        if self.path != "kernel" or isinstance(actions, list):
            return super().step(tasks, actions)
        self._progress[RUNNING] = self._first
        rows = None if tasks is None else [task - self._first for task in tasks]
        if not actions.flags.writeable:
            actions = actions.copy()  # a read-only array would be another type to compile for
        return SOME_DONE if self._kernel.step(rows, actions, self.autoreset) else NONE_DONE

    def _build(self) -> Kernel:
        rows, buffers = slice(self._first, self._first + len(self._tasks)), self.buffers
        arrays = (buffers.states[0], buffers.rewards, buffers.dones, buffers.terminal_states[0], buffers.ends)
        kernel: Kernel = self._factory(list(self._tasks), Outputs(*(array[rows] for array in arrays)))
        return kernel

    def _take_back(self, opened: Sequence[int]) -> None:
        same_tasks = all(self._holds(task) for task in opened)
        if self.path == "kernel":
            if same_tasks and self._load(opened):
                return
            self._store(sorted(self.slots.keys() - set(opened)))
            self.path = "plain"
        replaced = not same_tasks and len(self.slots) == len(self._tasks)
        if replaced and shared_kernel_factory(self.slots) == self._factory:
            self._tasks = [slot.task for slot in self.slots.values()]
            self._kernel = self._build()
        # The task that was refused last time most likely still is, which saves loading the others.
        self._load([self._refused, *self.slots])

    def _holds(self, task: int) -> bool:
        return task in self.slots and self.slots[task].task is self._tasks[task - self._first]

    def _load(self, tasks: Sequence[int]) -> bool:
        for task in tasks:
            if not self._holds(task) or not self._load_one(self.slots[task]):
                self._refused = task
                return False
        self.path = "kernel"
        return True

    def _load_one(self, slot: Slot) -> bool:
        if slot.hooks.engine != self._factory:
            return False
        row = slot.index - self._first
        self._kernel.returns[row], self._kernel.lengths[row] = slot.total, slot.length
        return not slot.started or self._kernel.load(row, slot.options)

    def _store(self, tasks: Sequence[int]) -> None:
        for task in tasks:
            slot, row = self.slots[task], task - self._first
            if slot.started:
                self._kernel.store(row)
                slot.total, slot.length = float(self._kernel.returns[row]), int(self._kernel.lengths[row])
