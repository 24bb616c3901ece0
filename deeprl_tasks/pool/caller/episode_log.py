"""A pool's finished episodes: their rows in the episode files, and the latest ones in memory."""

import math
import struct
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.interrupts import interrupts_deferred
from deeprl_tasks.monitor import sb3
from deeprl_tasks.monitor.cells import from_cell, to_cell
from deeprl_tasks.monitor.pool_files import PoolFiles
from deeprl_tasks.monitor.recorder import RECENT_EPISODES, logged_value
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.pool.caller.spill import Spilled, SpillFile
from deeprl_tasks.pool.protocol.specs import TaskSpecs
from deeprl_tasks.tasks.base import Info

# The task, the return, the length, the time and the global step of an end. All take 8 bytes.
_DTYPES = (np.int64, np.float64, np.int64, np.float64, np.int64)
_MOST_BYTES = 4 * 8 * RECENT_EPISODES
_float_bytes, _int_bytes = struct.Struct("d").pack, struct.Struct("q").pack
#: Some episodes: an array for each of `_DTYPES`, and then one of objects for each keyword.
_Episodes: TypeAlias = list[NDArray[Any]]


class EpisodeLog:
    """Writes all tasks' rows in the caller, so that a replay doubles none and Ray needs no shared disk."""

    def __init__(self, specs: Mapping[int, TaskSpecs], keywords: Sequence[str]) -> None:
        self.started = time.monotonic()
        keywords = [
            *dict.fromkeys([*keywords, *(key for each in specs.values() for key in each.logged_keys)])
        ]
        self._names = [specs[task].name for task in sorted(specs)]
        #: Each task's name, if the pool has several games.
        self.games = self._names if len(set(self._names)) > 1 else None
        self.files = PoolFiles([specs[task].places for task in sorted(specs)], keywords, specs[0].part_keys)
        self._has_files = bool(self.files)
        self._monitor_files = {path for each in specs.values() for path in each.monitor_files}
        #: The keys that the files need from the infos.
        self.keywords = self.files.info_keys
        self.info_keywords, self.part_keys = tuple(keywords), specs[0].part_keys
        #: Each end's value of each keyword that `recent` has a column for.
        self._values: dict[str, list[float | str]] = {key: [] for key in (*keywords, *self.part_keys)}
        #: The latest ends, with a column for each of `_DTYPES`. Appending bytes costs a step the least.
        self._columns = [bytearray() for _ in _DTYPES]
        #: Whether ends were recorded since the last `commit`, and the columns' size before them.
        self.uncommitted = False
        self._committed_bytes = 0
        #: What `new` has yet to give: the episodes in the backlog, and those from this row of the columns on.
        self._backlog: list[Iterable[_Episodes]] = []
        self._first_new = 0
        #: Whether `new` has been called. If nobody reads them, the backlog would only bloat each snapshot.
        self._is_read = False
        self._spill = SpillFile()
        weakref.finalize(self, self._spill.close)  # not with the pool, whose episodes can be read after that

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
        ago: NDArray[np.int64] | None = None,
    ) -> None:
        """Log these ends. One of length 0 ended no episode. ``infos`` are needed only for ``keywords``.

        Their steps have been counted. In a rollout, ``ago`` says how many of its steps came after each.
        """
        all_tasks, all_returns, all_lengths, all_times, all_steps = self._columns
        if not self.uncommitted:
            self._committed_bytes, self.uncommitted = len(all_tasks), True
        if self._has_files:
            self._write(tasks.tolist(), returns.tolist(), lengths.tolist(), infos, ago)
        if self.files.evaluation_start:  # the episodes in memory are those of training
            return
        for key in self._values:
            self._values[key] += [_cell(info, key) for info in infos or [{}] * len(tasks)]
        all_tasks += tasks.tobytes()
        all_returns += returns.tobytes()
        all_lengths += lengths.tobytes()
        count, steps = len(tasks), self.files.steps
        all_times += _float_bytes(now) * count
        all_steps += _int_bytes(steps) * count if ago is None else (steps - ago * len(self._names)).tobytes()

    def record_extra(self, episodes: Sequence[tuple[int, float, int]]) -> None:
        """Log episodes that ended outside a step's result, as ``Reply.extra_episodes`` lists them."""
        tasks, returns, lengths = map(np.array, zip(*episodes, strict=True), _DTYPES)
        self.record(tasks, returns, lengths, self.elapsed, ())

    def commit(self) -> None:
        """Keep the episodes so far, because the caller has received them."""
        if self._has_files:
            self.files.commit()
        self.uncommitted = False
        if self._committed_bytes > _MOST_BYTES:
            with interrupts_deferred():
                self._backlog.append([new := self._episodes(self._first_new)])
                with suppress(OSError):  # without room on the disk, they stay in memory
                    self._backlog[-1] = Spilled(self._spill, [new])
                self._keep(self._latest())

    def roll_back(self) -> None:
        """Take back the episodes since the last ``commit``, because their call raised."""
        if self.uncommitted:
            self.files.roll_back()
            self._columns = [column[: self._committed_bytes] for column in self._columns]
            self._values = {key: each[: self._committed_bytes // 8] for key, each in self._values.items()}

    def recent(self) -> Results:
        """The latest episodes of training."""
        return self._results(self._latest())

    def new(self) -> Results:
        """The episodes of training since the last call."""
        unread = self._results(self._unread())
        self._backlog, self._first_new, self._is_read = [], len(self._columns[0]) // 8, True
        return unread

    def _unread(self) -> _Episodes:
        blocks = zip(*chain(*self._backlog), self._episodes(self._first_new), strict=True)
        return list(map(np.concatenate, blocks))

    def _results(self, episodes: _Episodes) -> Results:
        tasks, returns, lengths, times, steps, *values = episodes
        games = np.array(self._names, object)[tasks]
        kept = dict(zip(self._values, map(_column, values), strict=True))
        for key in self.part_keys:
            if key not in self.info_keywords and np.isnan(kept[key]).all():  # the env is scalarised
                del kept[key]
        return Results(returns, lengths, times, games, kept, steps)

    def position(self) -> dict[str, Any]:
        """Where the log stands, for a snapshot."""
        latest = self._latest()
        unread = self._unread() if self._is_read else latest
        tasks, returns, lengths, times, steps, *values = max(latest, unread, key=lambda it: len(it[0]))
        return {
            "elapsed": self.elapsed,
            "files": self.files.position(),
            "monitor_files": sb3.texts_of(sorted(self._monitor_files)),
            "tasks": tasks,
            "ends": np.column_stack([returns, lengths]),
            "times": times,
            "steps": self.files.steps,
            "global_steps": steps,
            "new": len(unread[0]),
            "is_read": self._is_read,
            "keywords": dict(zip(self._values, map(list, values), strict=True)),
        }

    def resume(self, position: dict[str, Any]) -> None:
        """Go on from ``position``, in new files that say which rows of the earlier ones they follow."""
        self.commit()
        self.started = time.monotonic() - position["elapsed"]
        values = (position["keywords"].get(key, [math.nan] * len(position["tasks"])) for key in self._values)
        self._keep(
            [position["tasks"], *position["ends"].T[:2], position["times"], position["global_steps"], *values]
        )
        self._backlog, self._is_read = [], position["is_read"] is True
        self._first_new = max(0, self._first_new - position["new"])
        # An entry with "monitor" is of a file that only the monitor writes by now.
        self.files.resume([entry for entry in position["files"] if "monitor" not in entry], position["steps"])
        sb3.put_back(position["monitor_files"], self._monitor_files)

    def _write(
        self, tasks: list[int], returns: list[float], lengths: list[int], infos: Sequence[Info], ago: Any
    ) -> None:
        columns: Any = tasks, returns, lengths, infos, () if ago is None else ago.tolist()
        if 0 in lengths:
            rows = [row for row, length in enumerate(lengths) if length]
            columns = [column and [column[row] for row in rows] for column in columns]
        if columns[0]:
            self.files.write(*columns)

    def _latest(self) -> _Episodes:
        return self._episodes(0, slice(-RECENT_EPISODES, None))

    def _episodes(self, first_row: int, some: slice = slice(None)) -> _Episodes:
        columns = [
            np.frombuffer(each[8 * first_row :], dtype)
            for each, dtype in zip(self._columns, _DTYPES, strict=True)
        ]
        columns += [np.array(each[first_row:], object) for each in self._values.values()]
        rows = columns[2].nonzero()[0][some]
        return [column[rows] for column in columns]

    def _keep(self, episodes: _Episodes) -> None:
        self._values = dict(zip(self._values, map(list, episodes[len(_DTYPES) :]), strict=True))
        self._columns = [
            bytearray(episodes[place].astype(dtype).tobytes()) for place, dtype in enumerate(_DTYPES)
        ]
        self._committed_bytes, self._first_new = 0, len(episodes[0])


def keyword_value(info: Info, keyword: str) -> Any:
    """What an episode's last ``info`` has for one of ``info_keywords``, or NaN."""
    value = logged_value(info, keyword)
    return math.nan if value is None else value


def keyword_columns(keywords: Sequence[str], infos: Sequence[Info]) -> dict[str, NDArray[Any]]:
    """The columns of ``Results`` for the episodes with these last ``infos``."""
    return {keyword: _column([_cell(info, keyword) for info in infos]) for keyword in keywords}


def _cell(info: Info, keyword: str) -> float | str:
    """A number or a truth value as a float, and anything else as text, as it reads from an episode file."""
    value = keyword_value(info, keyword)
    value = value[()] if isinstance(value, np.ndarray) else value
    return float(value) if isinstance(value, Real | np.bool_) else from_cell(to_cell(value))


def _column(cells: Any) -> NDArray[Any]:
    return np.array(cells, object if str in map(type, cells) else np.float64)
