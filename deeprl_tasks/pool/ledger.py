"""A pool's finished episodes: one file per folder and game, and the latest in memory."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.recorder import RECENT_EPISODES
from deeprl_tasks.monitor.writer import EpisodeFile
from deeprl_tasks.pool.protocol import TaskSpecs
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.kernel import LENGTH


class Ledger:
    def __init__(self, specs: Mapping[int, TaskSpecs], keywords: Sequence[str]) -> None:
        self.keywords = keywords
        self.started = time.monotonic()
        self._names = [specs[task].name for task in sorted(specs)]
        self._places = [
            [(folder, specs[task].name) for folder in specs[task].folders] for task in sorted(specs)
        ]
        places = dict.fromkeys(place for places in self._places for place in places)
        self._files = {place: EpisodeFile(*place, keywords) for place in places}
        self._all_alike = all(places == self._places[0] for places in self._places)
        #: Files that no snapshot refers to, and that refer to none.
        self._unreferenced = set(self._files.values())
        self._recent: deque[tuple[NDArray[np.intp], NDArray[np.float64], float]] = deque()
        self._recent_count = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def record(
        self, tasks: NDArray[np.intp], ends: NDArray[np.float64], now: float, infos: Sequence[Info] = ()
    ) -> None:
        """Log the episodes among ``ends``. ``infos``, one for each, are needed only for keyword columns."""
        recent = self._recent
        recent.append((tasks, ends, now))
        self._recent_count += len(tasks)
        while self._recent_count - len(recent[0][0]) >= RECENT_EPISODES:
            self._recent_count -= len(recent.popleft()[0])
        if not self._files:
            return
        rows = ends[:, LENGTH].nonzero()[0].tolist()
        if self._all_alike:
            rows_by_place = dict.fromkeys(self._places[0] if rows else (), rows)
        else:
            rows_by_place = {}
            for row in rows:
                for place in self._places[tasks[row]]:
                    rows_by_place.setdefault(place, []).append(row)
        for place, rows in rows_by_place.items():
            returns, lengths, _ = (ends if len(rows) == len(ends) else ends[rows]).T.tolist()
            extras = [self._cells(infos[row] if infos else {}) for row in rows] if self.keywords else ()
            self._files[place].write(returns, list(map(int, lengths)), extras)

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
        self._unreferenced.clear()
        recent = self._recent
        return {
            "elapsed": self.elapsed,
            "files": [
                {"game": game, "file": file.path.name, "rows": file.rows, "t": file.elapsed}
                for (_, game), file in self._files.items()
            ],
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
        for (folder, game), current in list(self._files.items()):
            for saved in position["files"]:
                if saved["game"] == game and Path(folder, saved["file"]).is_file():
                    resumes = {key: saved[key] for key in ("file", "rows", "t")}
                    self._files[folder, game] = EpisodeFile(folder, game, self.keywords, resumes)
                    if current in self._unreferenced and not current.rows:
                        current.path.unlink()
                    break

    def _cells(self, info: Info) -> list[Any]:
        return [info.get(keyword, "") for keyword in self.keywords]
