"""Finished episodes as arrays, and loading them from a folder of episode files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deeprl_tasks.monitor.reader import UNKNOWN_GAME, Log, episode_files, folders_with_logs, read_log
from deeprl_tasks.monitor.resumed import unbroken_run


class Results:
    """Episodes in the order in which they ended. Every array has one entry per episode.

    ``times`` are seconds since the run began (NaN if not given). ``games`` holds each episode's task
    name; one name stands for all. ``columns`` has whatever else was logged, by name.
    """

    def __init__(
        self,
        returns: ArrayLike,
        lengths: ArrayLike,
        times: ArrayLike | None = None,
        games: ArrayLike = UNKNOWN_GAME,
        columns: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.returns: NDArray[np.float64] = np.asarray(returns, np.float64)
        self.lengths: NDArray[np.int64] = np.asarray(lengths, np.int64)
        count = self.returns.size
        self.times: NDArray[np.float64] = np.asarray(
            np.full(count, np.nan) if times is None else times, np.float64
        )
        self.games: NDArray[Any] = np.asarray(games, object)
        if isinstance(games, str):
            self.games = np.broadcast_to(self.games, count)
        self.columns: dict[str, NDArray[Any]] = {
            name: np.asarray(values) for name, values in (columns or {}).items()
        }
        own = {"returns": self.returns, "lengths": self.lengths, "times": self.times, "games": self.games}
        for name, values in (*own.items(), *self.columns.items()):
            if values.shape != (count,):
                raise ValueError(f"Expected {count} {name}, one per episode, but found shape {values.shape}.")

    @property
    def steps(self) -> NDArray[np.int64]:
        """For each episode, the steps in it and in all before it."""
        return np.cumsum(self.lengths)

    @property
    def mean_return(self) -> float:
        """NaN if there is no episode."""
        return float(self.returns.mean()) if len(self) else float("nan")

    def by_game(self) -> dict[str, "Results"]:
        """The episodes of each game, in the order of the games' names."""
        names = sorted(set(self.games.tolist()))
        return {name: self if len(names) == 1 else self[self.games == name] for name in names}

    def to_frame(self) -> Any:
        """A pandas ``DataFrame`` with the columns ``r``, ``l``, ``t``, ``game`` and the logged ones."""
        import pandas

        own = {"r": self.returns, "l": self.lengths, "t": self.times, "game": self.games}
        return pandas.DataFrame({**own, **self.columns})

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, episodes: slice | ArrayLike) -> "Results":
        """Some of the episodes, by a slice, a mask or indices."""
        rows: Any = episodes if isinstance(episodes, slice) else np.atleast_1d(episodes)
        if not isinstance(rows, slice) and not rows.size:
            rows = slice(0)  # numpy makes floats of an empty list
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Results(self.returns[rows], self.lengths[rows], self.times[rows], self.games[rows], columns)

    def __repr__(self) -> str:
        return f"<Results: {len(self)} episodes, mean return {self.mean_return:.6g}>"


def load_results(log_dir: str | os.PathLike[str]) -> Results:
    """The episodes in the files of the folder ``log_dir``, or in one such file, merged by time.

    A resumed run reads as if it had never stopped. If ``evaluate`` played any of the episodes, the column
    ``evaluation`` says which.
    """
    return merged(read_folder(Path(os.path.expanduser(log_dir))))


def read_folder(log_dir: Path) -> list[Log]:
    return unbroken_run([read_log(path) for path in _files_in(log_dir)])


def merged(parts: list[Log]) -> Results:
    parts = [part for part in parts if len(part.returns)]
    if not parts:
        return Results([], [])
    sizes = [len(part.returns) for part in parts]
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {name: _joined([part.columns.get(name) for part in parts], sizes) for name in names}
    if any(part.evaluation for part in parts):
        if "evaluation" in columns:
            columns["info.evaluation"] = columns["evaluation"]
        columns["evaluation"] = np.repeat([part.evaluation for part in parts], sizes)
    results = Results(
        np.concatenate([part.returns for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.times for part in parts]),
        np.repeat(np.array([part.game for part in parts], object), sizes),
        columns,
    )
    in_order = (results.times[1:] >= results.times[:-1]).all()
    return results if in_order else results[np.argsort(results.times, kind="stable")]


def _joined(columns: list[NDArray[Any] | None], sizes: list[int]) -> NDArray[Any]:
    """One column across files, with NaN for those that lack it."""
    pairs = zip(columns, sizes, strict=True)
    return np.concatenate([np.full(size, np.nan) if column is None else column for column, size in pairs])


def _files_in(log_dir: Path) -> list[Path]:
    if log_dir.is_file():
        return [log_dir]
    if not log_dir.is_dir():
        raise FileNotFoundError(f"There is no folder {log_dir}.")
    if files := episode_files(log_dir):
        return files
    below = next(folders_with_logs(log_dir), None)
    hint = f"Load one run at a time, such as {below}." if below else "Was the task given this log_dir?"
    raise FileNotFoundError(f"{log_dir} holds no episode files (*monitor.csv). {hint}")
