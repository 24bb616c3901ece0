"""``on_failure="resume"``: a failed task is built anew, and replayed from its latest checkpoint.

A checkpoint holds only what the worker knows of a task. The lasting changes and the actions stay in the
history, so a checkpoint does not grow with the run.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deeprl_tasks.common.notices import logger
from deeprl_tasks.pool.caller.recovery.base import ATTEMPTS
from deeprl_tasks.pool.caller.recovery.restart import Restarting, copy_states
from deeprl_tasks.pool.caller.startup import Builder
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import messages
from deeprl_tasks.pool.protocol.buffers import state_of
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import QUIET, Mismatch, Operation, Reply, Request, SavedTask, Step
from deeprl_tasks.pool.worker.checkpoint import unsaved_checkpoint

# A checkpoint is followed by this many times its own duration without one, so they take 2% of a run.
_SPACING = 50
# It comes sooner if the requests since the last one take this much memory in all.
_MOST_LOG_BYTES = 64 * 2**20


class Resuming(Restarting):
    """Resumes a task where it can, and restarts it otherwise."""

    _resumes = True

    def __init__(
        self, table: TaskTable, builder: Builder, is_playing: Callable[[int], bool], max_restarts: int
    ) -> None:
        super().__init__(table, builder, is_playing, max_restarts)
        #: A task without one is as it was built.
        self._checkpoints: dict[int, bytes] = {}
        #: When each worker's next checkpoint is due. A worker without an entry needs one at once.
        self._next_checkpoint: dict[range, float] = {}
        #: How many workers in a row were lost while each task was being saved.
        self._crashes: Counter[int] = Counter()
        #: What a replay must arrive at: each task's state after its last recorded request, paired with its
        #: column in the buffers, and the sum of the bits of its rewards since the checkpoint.
        self._states: list[tuple[Any, Any]] = []
        self._checksums = np.zeros(len(table.tasks), np.uint64)
        self._reward_bits = self._checksums

    def attached(self) -> None:
        super().attached()
        self._states = [(column.copy(), column) for _, column in self._seen]
        if buffers := self._transport.buffers:
            self._reward_bits = buffers.rewards.view(np.uint64)

    def release(self) -> None:
        super().release()
        self._states, self._reward_bits = [], self._checksums

    def settle(self, mend: bool) -> None:
        # Tasks may have carried out requests that were never recorded.
        self._checkpoint_soon(self._transport.shares)
        super().settle(mend)

    def adopt(self, saved: dict[int, SavedTask]) -> None:
        super().adopt(saved)
        self._checkpoints |= {task: each.checkpoint for task, each in saved.items() if each.checkpoint}
        self._checksums[list(saved)] = 0
        copy_states(self._states, list(saved), self._all_tasks)

    def _record(self, request: Request[Any], reply: Reply[Any] = QUIET) -> None:
        tasks = request.tasks
        if tasks is self._all_tasks and type(request) is Step:  # the usual case, kept short
            self._history.full_steps.append(request.actions)
            self._checksums += self._reward_bits
            for copy, column in self._states:
                copy[...] = column
            return
        super()._record(request, reply)
        if type(request) is Step:
            self._checksums[tasks] += self._reward_bits[tasks]
        elif type(request) is messages.Steps:
            self._checksums[tasks] += reply.values[tasks[0]].rewards.view(np.uint64).sum(0)
        elif type(request) is not messages.Reset:
            if isinstance(request, messages.Access) and request.is_history and not request.operation.lasting:
                # A plain call may reach outside the task, so a replay should not make it again.
                self._checkpoint_soon([self._transport.share_of(tasks[0])])
            return
        copy_states(self._states, tasks, self._all_tasks)

    def _checkpoint_soon(self, shares: Sequence[range]) -> None:
        self._due.update(shares)
        for share in shares:
            self._next_checkpoint.pop(share, None)

    def _shorten_logs(self, shares: list[range]) -> None:
        began, transport = time.monotonic(), self._transport
        if transport.buffers is None:
            return
        memory = _MOST_LOG_BYTES * sum(map(len, shares)) // len(self._all_tasks)
        if self._history.log_bytes(shares) < memory:
            shares = [share for share in shares if self._next_checkpoint.get(share, 0.0) <= began]
        if not shares:
            return
        tasks = [task for share in shares for task in share]
        unsavable = {task: "saving its state ends its worker" for task in tasks if self._crashes[task] > 1}
        reply = transport.ask(messages.Save(tasks).without(unsavable), wait_for_all=True)
        unsavable |= {failure.index: f"it {failure.problem}" for failure in reply.failures}
        checkpoints = reply.values | {task: unsaved_checkpoint(reason) for task, reason in unsavable.items()}
        saved = [share for share in shares if transport.is_alive(share)]
        self._history.fold(saved, transport.buffers)
        for share in saved:
            self._checkpoints |= {task: checkpoints[task] for task in share}
            self._checksums[share] = 0
        for task in self._crashes.keys() & reply.values.keys():
            del self._crashes[task]
        now = time.monotonic()
        self._next_checkpoint |= dict.fromkeys(saved, now + _SPACING * (now - began))
        for loss in (failure for failure in reply.failures if failure.lost):
            share = transport.share_of(loss.index)
            self._crashes[loss.index] += loss.was_running
            self._checkpoint_soon([share])
            self._recover(messages.Save(share), share, [loss], set(share), may_resume=True)

    def _start_over(self, share: range, tasks: list[int]) -> dict[int, list[Operation]]:
        self._checksums[tasks] = 0
        for task in tasks:
            self._checkpoints.pop(task, None)
            self._crashes.pop(task, None)
        return super()._start_over(share, tasks)

    def _resume(self, share: range, tasks: set[int], hopeless: set[int]) -> set[int]:
        if not tasks:
            return hopeless
        for _ in range(ATTEMPTS):
            self._damaged.update(tasks, self._lost_with(share))
            failures, mismatches = self._replay(share, sorted(tasks))
            if not failures:
                break
            tasks = tasks | self._lost_with(share) - hopeless
        else:
            reason = f"{ATTEMPTS} attempts failed. {self._headline(failures[0])}"
            mismatches = dict.fromkeys(sorted(tasks), Mismatch(reason))
        self._damaged -= tasks - mismatches.keys()
        for task, mismatch in mismatches.items():
            name = self._table.name_of(task)
            logger.warning(
                "Task %d (%s) cannot be resumed, and is restarted: %s", task, name, mismatch.reason
            )
        return hopeless | mismatches.keys()

    def _replay(self, share: range, tasks: list[int]) -> tuple[list[Failure], dict[int, Mismatch]]:
        """One attempt to bring ``tasks`` back. Returns the failures, and why some came back different."""
        if failures := self._builder.rebuild(share, tasks):
            return failures, {}
        log = messages.requests_among(self._history.log_of(share), set(tasks))
        settings = (each.autoreset_before for each in log if isinstance(each, messages.Configure))
        saved = {task: self._history.at_last_fold(task, self._checkpoints.get(task)) for task in tasks}
        buffers, states = self._transport.buffers, [copy for copy, _ in self._states]
        expected = {
            task: (state_of(buffers.layout, states, task), self._checksums.item(task))
            for task in tasks
            if buffers and self._is_started(task)
        }
        reply = self._transport.ask(
            messages.Resume(tasks, saved, log, next(settings, self._table.autoreset), expected)
        )
        resumed: dict[int, list[Operation]] = {task: [] for task in tasks if task not in reply.values}
        return reply.failures or self._builder.reapply(resumed), reply.values

    def _is_started(self, task: int) -> bool:
        """False while a state of no fixed size is still the zero that its column began with."""
        return not any(copy.dtype.hasobject and copy[task] == 0 for copy, _ in self._states)
