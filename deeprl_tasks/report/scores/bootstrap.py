"""The statistics of one algorithm's scores on several games, with stratified bootstrap intervals.

The definitions are those of Agarwal et al., "Deep reinforcement learning at the edge of the statistical
precipice" (2021). A resample draws each game's runs again, with replacement, and keeps the games fixed.

Here the scores are sorted once, and a resample is only a weight for each of them. Every game has the same
total weight, so a game with more seeds does not count for more.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

#: The key and the title of each aggregate, in the order in which ``Sample.aggregates`` gives them.
AGGREGATES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}

# Resamples are drawn this many at a time, which bounds the memory.
_BATCH = 500


class Estimate(NamedTuple):
    """Some statistics of the scores, and the ends of their 95% intervals."""

    value: Array
    low: Array
    high: Array


class Sample:
    """The scores of one algorithm, from one list of its runs' scores for each game."""

    def __init__(self, games: Sequence[Sequence[float]]) -> None:
        self._sizes = np.array([len(scores) for scores in games])
        self._starts = np.cumsum(self._sizes) - self._sizes
        # Sorted within each game too, so that the intervals do not depend on the order of the runs.
        self._by_game = np.concatenate([np.sort(scores) for scores in games])
        self._order = np.argsort(self._by_game, kind="stable")
        self.scores: Array = self._by_game[self._order]
        self._weights = np.repeat(1 / (self._sizes * len(games)), self._sizes)

    def aggregates(self, seed: int, resamples: int = 50_000) -> Estimate:
        return self._estimate(self._aggregates, seed, resamples)

    def profile(self, thresholds: Array, seed: int, resamples: int = 2_000) -> Estimate:
        """The share of the runs whose score is above each of ``thresholds``."""
        above = self._by_game[:, None] > thresholds
        return self._estimate(lambda weights: weights @ above, seed, resamples)

    def _aggregates(self, weights: Array) -> Array:
        """A row of aggregates for each row of ``weights``."""
        game_means = np.add.reduceat(weights * self._by_game, self._starts, axis=1) * len(self._sizes)
        # A quarter of the runs goes at each end, rounded down to whole runs.
        cut = len(self.scores) // 4 / len(self.scores)
        middle = np.diff(weights[:, self._order].cumsum(axis=1).clip(cut, 1 - cut), axis=1, prepend=cut)
        iqm = middle @ self.scores / (1 - 2 * cut)
        gap = weights @ np.maximum(1 - self._by_game, 0)
        return np.stack([iqm, np.median(game_means, axis=1), game_means.mean(axis=1), gap], axis=1)

    def _estimate(self, statistics: Callable[[Array], Array], seed: int, resamples: int) -> Estimate:
        [value] = statistics(self._weights[None])
        if self._sizes.max() == 1:  # every resample is the same, which would claim certainty
            return Estimate(value, value * np.nan, value * np.nan)
        generator = np.random.default_rng(seed)
        drawn = [statistics(self._resampled(generator)) for _ in range(resamples // _BATCH)]
        return Estimate(value, *np.percentile(np.concatenate(drawn), [2.5, 97.5], axis=0))

    def _resampled(self, generator: np.random.Generator) -> Array:
        """A batch of rows of weights. A run weighs as many times its share as it was drawn."""
        count = len(self.scores)
        within = generator.integers(np.repeat(self._sizes, self._sizes), size=(_BATCH, count))
        places = within + np.repeat(self._starts, self._sizes) + count * np.arange(_BATCH)[:, None]
        weights: Array = (
            np.bincount(places.ravel(), minlength=places.size).reshape(places.shape) * self._weights
        )
        return weights
