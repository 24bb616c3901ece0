"""A pool's finished episodes: one file per folder and game, and the latest in memory."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.pool_files import PoolFiles
from deeprl_tasks.monitor.recorder import RECENT_EPISODES
from deeprl_tasks.pool.protocol import TaskSpecs
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.kernel import LENGTH


class Ledger:
    def __init__(self, specs: Mapping[int, TaskSpecs], keywords: Sequence[str]) -> None:
        self.started = time.monotonic()
        self._names = [specs[task].name for task in sorted(specs)]
        self.files = PoolFiles([specs[task].places for task in sorted(specs)], keywords)
        self.keywords = self.files.info_keys
        self._recent: deque[tuple[NDArray[np.intp], NDArray[np.float64], float]] = deque()
        self._recent_count = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def record(
        self, tasks: NDArray[np.intp], ends: NDArray[np.float64], now: float, infos: Sequence[Info] = ()
    ) -> None:
        """Log the episodes among ``ends``. ``infos``, one for each, are needed only for keyword columns."""
        if self.files and (rows := ends[:, LENGTH].nonzero()[0].tolist()):
            returns, lengths, _ = ends[rows].T.tolist()
            infos = infos and [infos[row] for row in rows]
            self.files.write(tasks[rows].tolist(), returns, list(map(int, lengths)), infos)
            self.files.commit()
        recent = self._recent
        recent.append((tasks, ends, now))
        self._recent_count += len(tasks)
        while self._recent_count - len(recent[0][0]) >= RECENT_EPISODES:
            self._recent_count -= len(recent.popleft()[0])

    def recent(self) -> tuple[list[float], list[int], list[float], list[str]]:
        """The returns, lengths, times and games of the latest episodes."""
        episodes = [
            (total, int(length), now, self._names[task])
            for tasks, ends, now in self._recent
            for task, (total, length, _) in zip(tasks.tolist(), ends.tolist(), strict=True)
            if length
        ][-RECENT_EPISODES:]
        returns, lengths, times, names = ([episode[field] for episode in episodes] for field in range(4))
        return returns, lengths, times, names  # type: ignore[return-value]

    def position(self) -> dict[str, Any]:
        """Where the log stands, for a snapshot."""
        recent = self._recent
        return {
            "elapsed": self.elapsed,
            "files": self.files.position(),
            "tasks": np.concatenate([np.zeros(0, np.intp), *(tasks for tasks, _, _ in recent)]),
            "ends": np.concatenate([np.zeros((0, 3)), *(ends for _, ends, _ in recent)]),
            "times": np.repeat([now for _, _, now in recent], [len(tasks) for tasks, _, _ in recent] or 0),
        }

    def resume(self, position: dict[str, Any]) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.started = time.monotonic() - position["elapsed"]
        self._recent = deque(
            zip(
                position["tasks"][:, None], position["ends"][:, None], position["times"].tolist(), strict=True
            )
        )
        self._recent_count = len(self._recent)
        self.files.resume(position["files"])
