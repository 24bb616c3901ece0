"""What ``on_failure="resume"`` keeps beside the history: where a replay starts, and where it must arrive.

A checkpoint holds only what the worker knows of a task. The lasting changes and the actions stay in the
history, so a checkpoint does not grow with the run.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.pool.caller.history import ActionHistory
from deeprl_tasks.pool.protocol import messages, pickling
from deeprl_tasks.pool.protocol.buffers import Buffers, Columns, state_of
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Reply, Request, SavedTask, Step
from deeprl_tasks.pool.transports.base import Transport

# A checkpoint is followed by this many times its own duration without one, so they take 2% of a run.
_SPACING = 50
# It comes sooner if the requests since the last one take this much memory in all.
_MOST_LOG_BYTES = 64 * 2**20


class StateCopy:
    """The tasks' states as they were at some moment. Those in the buffers change with the next request."""

    def __init__(self, all_tasks: range) -> None:
        self._all_tasks = all_tasks
        self.follow(None)

    def follow(self, buffers: Buffers | None) -> None:
        self._pairs = [(column.copy(), column) for column in buffers.states] if buffers else []
        self.columns: Columns = [copy for copy, _ in self._pairs]

    def update(self, tasks: Sequence[int]) -> None:
        for copy, column in self._pairs:
            if tasks is self._all_tasks:
                copy[...] = column
            else:
                copy[tasks] = column[tasks]


class Checkpoints:
    """Each task's latest checkpoint. The history's log of its worker has the requests that followed."""

    def __init__(self, transport: Transport, history: ActionHistory, all_tasks: range) -> None:
        self._transport, self._history, self._all_tasks = transport, history, all_tasks
        #: A task without one is as it was built.
        self._saved: dict[int, bytes] = {}
        #: When each worker's next checkpoint is due. A worker without an entry needs one at once.
        self._next: dict[range, float] = {}
        #: The earliest of these times, and about how long a checkpoint takes.
        self.earliest, self._seconds = 0.0, 0.001
        #: How many workers in a row were lost while each task was being saved.
        self._crashes: Counter[int] = Counter()
        #: What a replay must arrive at: each task's state after its last recorded request, and the sum of
        #: the bits of its rewards since the checkpoint.
        self._states = StateCopy(all_tasks)
        self._checksums = self._reward_bits = np.zeros(len(all_tasks), np.uint64)

    def follow(self, buffers: Buffers | None) -> None:
        self._states.follow(buffers)
        self._reward_bits = buffers.rewards.view(np.uint64) if buffers else self._checksums

    def note(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Note a request that all its tasks have carried out."""
        tasks = request.tasks
        if type(request) is Step and tasks is self._all_tasks:
            self._checksums += self._reward_bits
        elif type(request) is Step:
            self._checksums[tasks] += self._reward_bits[tasks]
        elif type(request) is messages.Steps:
            self._checksums[tasks] += reply.values[tasks[0]].rewards.view(np.uint64).sum(0)
        elif type(request) is not messages.Reset:
            if isinstance(request, messages.Access) and request.is_history and not request.operation.lasting:
                # A plain call may reach outside the task, so a replay should not make it again.
                self.take_soon([self._transport.share_of(tasks[0])])
            return
        self._states.update(tasks)

    def take_soon(self, shares: Sequence[range]) -> None:
        self._history.due.update(shares)
        for share in shares:
            self._next.pop(share, None)

    def overdue(self, shares: Sequence[range]) -> list[range]:
        """Those of these workers whose checkpoint is due, and need not be waited for."""
        now, is_busy = time.monotonic(), self._transport.is_busy
        return [share for share in shares if self._next.get(share, 0.0) <= now and not is_busy(share)]

    def take(self, shares: list[range]) -> list[Failure]:
        """Take the checkpoints that are due in these idle workers. Returns the workers' losses."""
        began, transport = time.monotonic(), self._transport
        memory = _MOST_LOG_BYTES * sum(map(len, shares)) // len(self._all_tasks)
        if self._history.log_bytes(shares) < memory:
            shares = [share for share in shares if self._next.get(share, 0.0) <= began]
        if not shares or transport.buffers is None:
            return []
        tasks = [task for share in shares for task in share]
        unsavable = {task: "saving its state ends its worker" for task in tasks if self._crashes[task] > 1}
        reply = transport.ask(messages.Save(tasks).without(unsavable), wait_for_all=True)
        unsavable |= {failure.index: f"it {failure.problem}" for failure in reply.failures}
        taken = reply.values | {task: pickling.dump_data({"unsaved": why}) for task, why in unsavable.items()}
        saved = [share for share in shares if transport.is_alive(share)]
        self._history.compact(saved, transport.buffers)
        for share in saved:
            self._saved |= {task: taken[task] for task in share}
            self._checksums[share] = 0
        for task in self._crashes.keys() & reply.values.keys():
            del self._crashes[task]
        now = time.monotonic()
        self._seconds = min(now - began, 2 * self._seconds)  # a busy machine may hold up any one of them
        rounds = len(transport.shares) / len(shares)  # the caller waits for each of these
        self._next |= dict.fromkeys(saved, now + _SPACING * self._seconds * rounds)
        self.earliest = min(self._next.values(), default=0.0)
        losses = [failure for failure in reply.failures if failure.lost]
        self._crashes.update(loss.index for loss in losses if loss.was_running)
        self.take_soon([transport.share_of(loss.index) for loss in losses])
        return losses

    def forget(self, tasks: Iterable[int]) -> None:
        """For tasks that are built anew."""
        for task in tasks:
            self._checksums[task] = 0
            self._saved.pop(task, None)
            self._crashes.pop(task, None)

    def adopt(self, saved: dict[int, SavedTask]) -> None:
        self.forget(saved)
        self._saved |= {task: each.checkpoint for task, each in saved.items() if each.checkpoint}
        self._states.update(list(saved))

    def resume_request(self, tasks: list[int], autoreset: AutoresetMode) -> messages.Resume:
        """What brings these tasks of one worker back, once they have been built anew."""
        saved = {task: self._history.at_last_compaction(task, self._saved.get(task)) for task in tasks}
        log = messages.requests_among(self._history.log_of(self._transport.share_of(tasks[0])), set(tasks))
        settings = (each.autoreset_before for each in log if isinstance(each, messages.Configure))
        buffers, states = self._transport.buffers, self._states.columns
        expected = {
            task: (state_of(buffers.layout, states, task), self._checksums.item(task))
            for task in tasks
            # Until its first reset, a task's state of no fixed size is the zero that its column began with.
            if buffers and not any(column.dtype.hasobject and column[task] == 0 for column in states)
        }
        return messages.Resume(tasks, saved, log, next(settings, autoreset), expected)
