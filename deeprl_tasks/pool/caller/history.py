"""The one record of what the tasks have carried out. Snapshots, restarts and resuming all read it.

Requests are first appended to the log of their worker, which costs a step almost nothing. Now and then a
log is compacted into its tasks' records, which keep only what is needed to rebuild them: the lasting changes,
and for a task without a state of its own, the requests since the origin of its replay.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from deeprl_tasks.pool.caller.spill import RequestList, SpillFile, size_of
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
    lasting_requests,
    requests_among,
)

# A call's arguments make their log due once it is this large.
_MOST_ARGUMENT_BYTES = 4 * 2**20


class _TaskRecord(NamedTuple):
    """One task's past, up to the last compaction. It is replaced whole, so a Ctrl-C cannot spoil it."""

    #: The lasting changes from before `episode`.
    changes: RequestList
    #: All that has happened since the origin of the task's replay.
    episode: RequestList
    complete: bool = True

    def saved(self, checkpoint: bytes | None) -> SavedTask:
        changes = [each.operation for each in lasting_requests(self.changes)]
        return SavedTask(checkpoint, changes, list(self.episode), self.complete)

    def followed_by(self, new: list[Request[Any]], steps: int | None, spill: SpillFile) -> "_TaskRecord":
        """With ``new``, and cut at the origin, which lies so many ``steps`` back. None if there is none."""
        total = self.episode.steps + sum(len(each.actions) for each in new if isinstance(each, Steps))
        if total == steps and self.episode.steps:
            (episode := self.episode.copy()).extend(new)
            return _TaskRecord(self.changes, episode)
        changes, episode = self.changes.copy(), RequestList(spill)
        excess: Any = math.inf if steps is None else total - steps
        for request in chain(self.episode, new):
            if excess > 0 and isinstance(request, Steps):
                if excess < len(request.actions):
                    episode.extend([Steps(request.tasks, request.actions[excess:].copy())])
                excess -= len(request.actions)
            elif excess > 0:
                changes.extend(lasting_requests([request]))
            elif isinstance(request, Reset) and not episode.steps:  # the origin is this reset or a later one
                changes.extend(lasting_requests(episode))
                episode = RequestList(spill)
            else:
                episode.extend([request])
        return _TaskRecord(changes, episode, steps in (None, episode.steps))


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
        self.spill = SpillFile()
        self._empty = _TaskRecord(RequestList(self.spill), RequestList(self.spill))
        self._records = dict.fromkeys(self._tasks, self._empty)
        self._fits_a_byte = isinstance(action_space, spaces.Discrete) and (
            -128 <= int(action_space.start) <= 128 - int(action_space.n)
        )

    def add(self, request: Request[Any]) -> None:
        """Note a request that some tasks of one worker have carried out."""
        share = self._share_of[request.tasks[0]]
        self.log_of(share).append(request)
        self._log_bytes[share] += size_of(request)
        if isinstance(request, Access) and self._log_bytes[share] > _MOST_ARGUMENT_BYTES:
            self.due.add(share)

    def rearrange(self, shares: Sequence[range]) -> None:
        """Follow the tasks of a worker into several."""
        logs = {
            share: requests_among(self.log_of(self._share_of[share.start]), set(share)) for share in shares
        }
        self._log_bytes = {share: self._log_bytes[self._share_of[share.start]] for share in shares}
        self._logs, self._share_of = logs, [share for share in shares for _ in share]
        self.due.intersection_update(shares)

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
            self._records |= self._updated(share, share, buffers)
            self._logs[share], self._log_bytes[share] = [], 0

    def at_last_compaction(self, task: int, checkpoint: bytes | None) -> SavedTask:
        return self._records[task].saved(checkpoint)

    def up_to_now(self, checkpoints: dict[int, bytes], buffers: Buffers | None) -> dict[int, SavedTask]:
        """Complete the checkpoints that tasks have just given. The logs stay as they are."""
        return {
            task: record.saved(checkpoints[task])
            for share, tasks in self._by_share(checkpoints).items()
            for task, record in self._updated(share, tasks, buffers).items()
        }

    def start_over(self, tasks: Collection[int]) -> dict[int, list[Operation]]:
        """Forget all but the lasting changes of tasks that are built anew. Returns these changes."""
        for share, some in self._by_share(tasks).items():
            log = requests_among(self.log_of(share), set(share).difference(tasks))
            self._records |= self._updated(share, some, None)
            self._logs[share] = log
        return {task: self._records[task].saved(None).changes for task in tasks}

    def replace(self, saved: dict[int, SavedTask]) -> None:
        """Give some tasks another past, as a load does."""
        for share in self._by_share(saved):
            self._logs[share] = requests_among(self.log_of(share), set(share).difference(saved))
        for task, each in saved.items():
            record = _TaskRecord(RequestList(self.spill), RequestList(self.spill))
            record.changes.extend(Access([task], change) for change in each.changes)
            record.episode.extend(each.episode)
            self._records[task] = record if each.changes or each.episode else self._empty

    def _by_share(self, tasks: Iterable[int]) -> dict[range, list[int]]:
        by_share: dict[range, list[int]] = {}
        for task in tasks:
            by_share.setdefault(self._share_of[task], []).append(task)
        return by_share

    def _block(self, steps: list[Actions]) -> Actions:
        return (
            steps if isinstance(steps[0], list) else np.array(steps, np.int8 if self._fits_a_byte else None)
        )

    def _updated(self, share: range, tasks: Sequence[int], buffers: Buffers | None) -> dict[int, _TaskRecord]:
        """These tasks' records, with what they need of the log. Without ``buffers``, that is the changes."""
        replayed = {task for task in tasks if buffers.replayed[task]} if buffers else set()
        pieces: dict[int, list[Any]] = {task: [] for task in tasks}
        for request in self.log_of(share):
            if isinstance(request, Step | Steps):
                for task, actions in _actions_by_task(request, replayed) if replayed else ():
                    pieces[task].append(actions.astype(np.int8) if self._fits_a_byte else actions)
            elif not isinstance(request, Access) or request.operation.lasting or request.operation.is_move:
                for task in request.tasks:
                    if task in replayed or (task in pieces and isinstance(request, Access)):
                        pieces[task].append(request.only([task]))
        records = {task: self._records[task] for task in tasks}
        for task, record in records.items():
            if pieces[task] or record is not self._empty or task in replayed:
                steps = (
                    buffers.lengths.item(task) + buffers.earlier_steps.item(task)
                    if buffers and task in replayed
                    else None
                )
                records[task] = record.followed_by(list(_joined(task, pieces[task])), steps, self.spill)
        return records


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
