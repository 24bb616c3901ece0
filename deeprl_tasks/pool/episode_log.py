"""A pool's finished episodes: one file per folder and game, and the latest ones in memory."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.pool_files import PoolFiles
from deeprl_tasks.monitor.recorder import RECENT_EPISODES
from deeprl_tasks.pool.task_table import TaskSpecs
from deeprl_tasks.tasks.base import Info


class _Episode(NamedTuple):
    """One finished episode, as the log keeps it in memory."""

    task: int
    total: float
    length: int
    time: float


class EpisodeLog:
    """Writes all tasks' rows in the caller, so that a replay doubles none and Ray needs no shared disk."""

    def __init__(self, specs: Mapping[int, TaskSpecs], keywords: Sequence[str]) -> None:
        self.started = time.monotonic()
        self._names = [specs[task].name for task in sorted(specs)]
        #: Each task's name, if the pool has several games.
        self.games = self._names if len(set(self._names)) > 1 else None
        self.files = PoolFiles([specs[task].places for task in sorted(specs)], keywords)
        self._has_files = bool(self.files)
        #: The keys that the files need from the infos.
        self.keywords = self.files.info_keys
        #: Whether episodes were recorded since the last `commit`, and the entry of `_recent` before them.
        self.uncommitted = False
        self._last_committed: object = None
        #: The tasks, returns and lengths of each step's episodes, and the time. Arrays are quick to keep.
        self._recent: deque[tuple[NDArray[Any], NDArray[Any], NDArray[Any], float]] = deque()
        self._recent_count = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def record(
        self,
        tasks: NDArray[Any],
        returns: NDArray[Any],
        lengths: NDArray[Any],
        now: float,
        infos: Sequence[Info],
    ) -> None:
        """Log these ends, less those of length 0, which ended no episode. ``infos`` serve the keywords."""
        (rows,) = lengths.nonzero()
        if len(rows) < len(tasks):
            if not len(rows):
                return
            tasks, returns, lengths = tasks[rows], returns[rows], lengths[rows]
            infos = infos and [infos[row] for row in rows.tolist()]
        self.uncommitted = True
        if self._has_files:
            self.files.write(tasks.tolist(), returns.tolist(), lengths.tolist(), infos)
        recent = self._recent
        recent.append((tasks, returns, lengths, now))
        self._recent_count += len(tasks)
        while self._recent_count - len(recent[0][0]) >= RECENT_EPISODES:
            self._recent_count -= len(recent.popleft()[0])

    def record_strays(self, episodes: Sequence[tuple[int, float, int]]) -> None:
        """Log episodes that ended outside a step's result, as ``Reply.stray_episodes`` lists them."""
        tasks, returns, lengths = map(np.array, zip(*episodes, strict=True))
        self.record(tasks, returns, lengths, self.elapsed, ())

    def commit(self) -> None:
        """Keep the episodes so far, because the caller has received them."""
        if self._has_files:
            self.files.commit()
        self._last_committed, self.uncommitted = self._recent[-1] if self._recent else None, False

    def roll_back(self) -> None:
        """Take back the episodes since the last ``commit``, because their call raised."""
        self.files.roll_back()
        while self._recent and self._recent[-1] is not self._last_committed:
            self._recent.pop()
        self._recent_count = sum(len(tasks) for tasks, *_ in self._recent)

    def recent(self) -> tuple[list[float], list[int], list[float], list[str]]:
        """The returns, lengths, times and games of the latest episodes."""
        episodes = self._episodes()
        return (
            [each.total for each in episodes],
            [each.length for each in episodes],
            [each.time for each in episodes],
            [self._names[each.task] for each in episodes],
        )

    def position(self) -> dict[str, Any]:
        """Where the log stands, for a snapshot."""
        episodes = self._episodes()
        return {
            "elapsed": self.elapsed,
            "files": self.files.position(),
            "tasks": np.array([each.task for each in episodes], np.intp),
            "ends": np.array([(each.total, each.length) for each in episodes], np.float64).reshape(-1, 2),
            "times": np.array([each.time for each in episodes]),
        }

    def resume(self, position: dict[str, Any]) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.started = time.monotonic() - position["elapsed"]
        tasks, returns, lengths = (
            position["tasks"],
            position["ends"][:, 0],
            position["ends"][:, 1].astype(int),
        )
        self._recent = deque(
            (tasks[row, None], returns[row, None], lengths[row, None], float(position["times"][row]))
            for row in lengths.nonzero()[0]
        )
        self._recent_count = len(self._recent)
        self.files.resume(position["files"])
        self.commit()

    def _episodes(self) -> list[_Episode]:
        return [
            _Episode(task, total, length, now)
            for tasks, returns, lengths, now in self._recent
            for task, total, length in zip(tasks.tolist(), returns.tolist(), lengths.tolist(), strict=True)
        ][-RECENT_EPISODES:]
