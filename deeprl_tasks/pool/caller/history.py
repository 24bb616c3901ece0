"""The one record of what the tasks have carried out. Snapshots, restarts and resuming all read it.

Requests are first appended to the log of their worker, which costs a step almost nothing. Now and then a
log is compacted into its tasks' records, which keep only what is needed to rebuild them: the lasting changes,
and for a task without a state of its own, the requests of its current episode.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any

import numpy as np
from gymnasium import spaces

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import (
    Access,
    Operation,
    Request,
    Reset,
    SavedTask,
    Step,
    Steps,
    lasting_changes,
    requests_among,
)
from deeprl_tasks.pool.worker import checkpoint

# Roughly what a request takes beside its actions or its payload.
_REQUEST_BYTES = 64


@dataclass
class _TaskRecord:
    """One task's past, up to the last compaction."""

    #: The lasting changes from before `episode`.
    changes: list[Operation] = field(default_factory=list)
    episode: list[Request[Any]] = field(default_factory=list)
    #: The number of steps in `episode`, and its size in bytes.
    steps: int = 0
    size: int = 0
    complete: bool = True

    def extend(self, requests: Iterable[Request[Any]]) -> None:
        for request in requests:
            self.episode.append(request)
            self._count(request, 1)

    def trim(self, length: int) -> None:
        """Keep what belongs to the current episode, which has had ``length`` steps."""
        excess, start = self.steps - length, 0
        for position, request in enumerate(self.episode):
            if isinstance(request, Reset):  # the episode began with this reset or a later one
                start = position + 1
            elif isinstance(request, Steps):
                if 0 < excess < len(request.actions):
                    rest = Steps(request.tasks, request.actions[excess:].copy())
                    self.episode.insert(position + 1, rest)
                    self._count(rest, 1)
                    start = position + 1
                if excess < len(request.actions):
                    break
                excess, start = excess - len(request.actions), position + 1
        self.drop(start)
        if self.size > checkpoint.LIMIT_BYTES and self.steps:
            self.drop(len(self.episode))
        self.complete = self.steps == length

    def drop(self, count: int) -> None:
        """Forget the first ``count`` requests, all but their lasting changes."""
        dropped = self.episode[:count]
        del self.episode[:count]
        for request in dropped:
            self._count(request, -1)
        for change in lasting_changes(dropped):
            _remember(self.changes, change)

    def _count(self, request: Request[Any], sign: int) -> None:
        self.steps += sign * len(request.actions) if isinstance(request, Steps) else 0
        # Joined steps cost little beside their actions, so only these count against the limit.
        self.size += sign * (_size(request) - _REQUEST_BYTES * isinstance(request, Steps))


class ActionHistory:
    """The requests that the tasks have carried out. Each of ``shares`` is the tasks of one worker."""

    def __init__(self, shares: Sequence[range], action_space: Any) -> None:
        self._tasks = range(shares[-1].stop)
        #: The actions of the latest steps of all tasks. They are moved into the logs in blocks.
        self.full_steps: list[Actions] = []
        self._logs: dict[range, list[Request[Any]]] = {share: [] for share in shares}
        self._log_bytes = dict.fromkeys(shares, 0)
        self._share_of = [share for share in shares for _ in share]
        #: The shares of the workers whose logs are to be compacted before their next step.
        self.due: set[range] = set()
        self._records = [_TaskRecord() for _ in self._tasks]
        self._fits_a_byte = isinstance(action_space, spaces.Discrete) and (
            -128 <= int(action_space.start) <= 128 - int(action_space.n)
        )

    def add(self, request: Request[Any]) -> None:
        """Note a request that some tasks of one worker have carried out."""
        share = self._share_of[request.tasks[0]]
        self.log_of(share).append(request)
        self._log_bytes[share] += _size(request)

    def log_of(self, share: range) -> list[Request[Any]]:
        """A worker's requests since the last compaction."""
        if self.full_steps:
            runs = groupby(self.full_steps, _form)
            blocks = [Steps(self._tasks, self._block(list(run))) for _, run in runs]
            self.full_steps.clear()
            for each in self._logs:
                for block in blocks:
                    self.add(block.only(each))
        return self._logs[share]

    def log_bytes(self, shares: Sequence[range]) -> int:
        self.log_of(shares[0])
        return sum(self._log_bytes[share] for share in shares)

    def compact(self, shares: Sequence[range], buffers: Buffers | None) -> None:
        """Empty the logs of these workers, which must be idle, into their tasks' records."""
        if len(shares) == len(self._logs) and not (buffers and buffers.replayed.any()):
            self.full_steps.clear()
        for share in shares:
            self._move(self.log_of(share), {task: self._records[task] for task in share}, buffers)
            self._logs[share], self._log_bytes[share] = [], 0

    def at_last_compaction(self, task: int, checkpoint: bytes | None) -> SavedTask:
        record = self._records[task]
        return SavedTask(checkpoint, record.changes, record.episode, record.complete)

    def up_to_now(self, checkpoints: dict[int, bytes], buffers: Buffers | None) -> dict[int, SavedTask]:
        """Complete the checkpoints that tasks have just given. The logs stay as they are."""
        saved = {}
        for share, records in self._records_by_share(checkpoints).items():
            copies = {
                task: _TaskRecord(kept.changes[:], kept.episode[:], kept.steps, kept.size)
                for task, kept in records.items()
            }
            self._move(self.log_of(share), copies, buffers)
            for task, record in copies.items():
                saved[task] = SavedTask(checkpoints[task], record.changes, record.episode, record.complete)
        return saved

    def start_over(self, tasks: Collection[int]) -> dict[int, list[Operation]]:
        """Forget all but the lasting changes of tasks that are built anew. Returns these changes."""
        for share, records in self._records_by_share(tasks).items():
            self._move(self.log_of(share), records, None)
            self._logs[share] = requests_among(self._logs[share], set(share).difference(tasks))
        return {task: self._records[task].changes for task in tasks}

    def replace(self, saved: dict[int, SavedTask]) -> None:
        """Give some tasks another past, as a load does."""
        self.start_over(saved)
        for task, each in saved.items():
            self._records[task] = _TaskRecord(list(each.changes))
            self._records[task].extend(each.episode)

    def _records_by_share(self, tasks: Iterable[int]) -> dict[range, dict[int, _TaskRecord]]:
        by_share: dict[range, dict[int, _TaskRecord]] = {}
        for task in tasks:
            by_share.setdefault(self._share_of[task], {})[task] = self._records[task]
        return by_share

    def _block(self, steps: list[Actions]) -> Actions:
        return (
            steps if isinstance(steps[0], list) else np.array(steps, np.int8 if self._fits_a_byte else None)
        )

    def _move(
        self, log: Sequence[Request[Any]], records: dict[int, _TaskRecord], buffers: Buffers | None
    ) -> None:
        """Add to the ``records`` what they need of ``log``. Without ``buffers``, that is the changes."""
        replayed = {task for task in records if buffers.replayed[task]} if buffers else set()
        pieces: dict[int, list[Any]] = {task: [] for task in records}
        for request in log:
            if isinstance(request, Step | Steps):
                for task, actions in _actions_by_task(request, replayed) if replayed else ():
                    pieces[task].append(actions.astype(np.int8) if self._fits_a_byte else actions)
            elif (
                not isinstance(request, Access)
                or request.operation.lasting
                or request.operation[:2] == ("call", "seed")
            ):
                for task in request.tasks:
                    if task in replayed or (task in records and isinstance(request, Access)):
                        pieces[task].append(request.only([task]))
        for task, record in records.items():
            record.extend(_joined(task, pieces[task]))
            if buffers and task in replayed:
                record.trim(buffers.lengths.item(task) + buffers.reset_steps.item(task))
            else:
                record.drop(len(record.episode))


def _actions_by_task(request: Step | Steps, tasks: set[int]) -> Iterator[tuple[int, Any]]:
    """Each task's part of the request, as the ``actions`` of ``Steps``."""
    steps: Any = request.actions
    if isinstance(request, Step):
        steps = [steps] if isinstance(steps, list) else steps[None]
    for place, task in enumerate(request.tasks):
        if task in tasks:
            yield (
                task,
                [[step[place]] for step in steps] if isinstance(steps, list) else steps[:, place, None],
            )


def _joined(task: int, pieces: list[Any]) -> Iterator[Request[Any]]:
    """The requests among ``pieces``, with one ``Steps`` for each run of like actions between them."""
    for form, group in groupby(pieces, _form):
        run = list(group)
        if form is None:
            yield from run
        else:
            yield Steps([task], list(chain(*run)) if form == "list" else np.concatenate(run))


def _form(piece: Any) -> str | None:
    if isinstance(piece, np.ndarray):
        return str(piece.dtype.char)
    return "list" if isinstance(piece, list) else None


def _size(request: Request[Any]) -> int:
    if isinstance(request, Step | Steps):
        actions = request.actions
        return _REQUEST_BYTES + (
            len(pickling.dump_data(actions)) if isinstance(actions, list) else actions.nbytes
        )
    return _REQUEST_BYTES + (len(request.operation.payload) if isinstance(request, Access) else 0)


def _remember(changes: list[Operation], change: Operation) -> None:
    """Add ``change`` to a task's lasting ones. Setting an attribute again replaces the earlier value."""
    if change.kind == "set":
        # A call may have read the earlier value, so look back no further than the last call.
        for position in range(len(changes) - 1, -1, -1):
            if changes[position].kind == "call":
                break
            if changes[position].name == change.name:
                del changes[position]
                break
    changes.append(change)
