"""Finished episodes as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

UNKNOWN_GAME = "unknown"


class Results:
    """Episodes in the order in which they ended. Every array has one entry per episode.

    ``times`` are seconds since the run began (NaN if not given). ``games`` holds each episode's task
    name; one name stands for all. ``columns`` has whatever else was logged, by name.
    ``global_steps`` are the steps that the run had taken by each episode's end; ``steps`` if not given.
    """

    def __init__(
        self,
        returns: ArrayLike,
        lengths: ArrayLike,
        times: ArrayLike | None = None,
        games: ArrayLike = UNKNOWN_GAME,
        columns: Mapping[str, ArrayLike] | None = None,
        global_steps: ArrayLike | None = None,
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
        self._global_steps = None if global_steps is None else np.asarray(global_steps, np.int64)
        own = {"returns": self.returns, "lengths": self.lengths, "times": self.times, "games": self.games}
        for name, values in (*own.items(), *self.columns.items()):
            if values.shape != (count,):
                raise ValueError(f"Expected {count} {name}, one per episode, but found shape {values.shape}.")

    @property
    def steps(self) -> NDArray[np.int64]:
        """For each episode, the steps in it and in all before it."""
        return np.cumsum(self.lengths)

    @property
    def global_steps(self) -> NDArray[np.int64]:
        """For each episode, the steps of training by its end, those of unfinished episodes included."""
        # A pickled `Results` may lack the attribute.
        recorded: NDArray[np.int64] | None = getattr(self, "_global_steps", None)
        return self.steps if recorded is None else recorded

    @property
    def mean_return(self) -> float:
        """NaN if there is no episode."""
        return float(self.returns.mean()) if len(self) else float("nan")

    @property
    def success_rate(self) -> float:
        """The mean of the column ``success``, over the episodes that have a number there. NaN if none has."""
        column = self.columns.get("success", np.empty(0))
        known = column[~np.isnan(column)] if column.dtype.kind in "biuf" else np.empty(0)
        return float(known.mean()) if known.size else float("nan")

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
        own = self.returns, self.lengths, self.times, self.games, self.global_steps
        returns, lengths, times, games, global_steps = (values[rows] for values in own)
        return Results(returns, lengths, times, games, columns, global_steps)

    def __repr__(self) -> str:
        success = "" if np.isnan(rate := self.success_rate) else f", success rate {rate:.1%}"
        return f"<Results: {len(self)} episodes, mean return {self.mean_return:.6g}{success}>"


def changed(results: Results, **arrays: Any) -> Results:
    """A copy of ``results`` with other values for some of the constructor's arguments."""
    names = ("returns", "lengths", "times", "games", "columns", "global_steps")
    return Results(**{name: getattr(results, name) for name in names} | arrays)
