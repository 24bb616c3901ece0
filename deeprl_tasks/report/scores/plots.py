"""The picture of the aggregates: a panel of intervals for each, beside the performance profiles."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.text import printable
from deeprl_tasks.report.figures import add_legend, add_note, colours_for, line_names, picture
from deeprl_tasks.report.runs import Run, checked_runs
from deeprl_tasks.report.scores.aggregates import Algorithm, algorithms
from deeprl_tasks.report.scores.bootstrap import AGGREGATES, Array
from deeprl_tasks.report.scoring import ScoringStep, column_title

# The profiles stop at the score that this share of the runs stays below, if the rest lie far beyond it.
_SHOWN = 0.9


def plot_aggregates(
    runs: Iterable[Run],
    path: str | os.PathLike[str] | None = None,
    *,
    step: ScoringStep = None,
    column: str = "r",
    window: int = 100,
    seed: int = 0,
) -> Any:
    """Draw the numbers of ``aggregate_table`` with their intervals, beside performance profiles.

    A profile shows, for each score, the share of an algorithm's runs that score higher.
    Returns the matplotlib ``Figure``, and saves it if there is a ``path`` (PNG, SVG or PDF).
    """
    runs, seed = checked_runs(runs), whole_number("seed", seed)
    found = algorithms(runs, step, column, window)
    return picture(lambda figure: _fill(figure, found, printable(column_title(runs, column)), seed), path)


def _fill(figure: Any, found: list[Algorithm], title: str, seed: int) -> None:
    names = line_names([algorithm.labels for algorithm in found])
    colours = colours_for(names)
    figure.set_size_inches(10 + 0.08 * max(map(len, names)), max(3.8, 2 + 0.4 * len(found)))
    layout = [["iqm", "median", "profile"], ["mean", "optimality_gap", "profile"]]
    panels = figure.subplot_mosaic(layout, width_ratios=[1, 1, 1.8])
    thresholds = _thresholds(np.concatenate([algorithm.sample.scores for algorithm in found]))
    lines = {}
    for row, (name, (_, _, sample)) in enumerate(zip(names, found, strict=True)):
        for key, value, low, high in zip(AGGREGATES, *sample.aggregates(seed), strict=True):
            panels[key].barh(row, high - low, 0.6, low, color=colours[name], alpha=0.6)
            panels[key].vlines(value, row - 0.3, row + 0.3, color="black", linewidth=1.3)
        share, lows, highs = sample.profile(thresholds, seed)
        [lines[name]] = panels["profile"].step(thresholds, share, where="post", color=colours[name])
        panels["profile"].fill_between(
            thresholds, lows, highs, step="post", color=colours[name], alpha=0.17, linewidth=0
        )
    for key, heading in AGGREGATES.items():
        panel = panels[key]
        panel.set(title=heading, ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), names if key in ("iqm", "mean") else [""] * len(names))
        panel.use_sticky_edges = False  # a bar would touch the axis otherwise
        panel.locator_params(axis="x", nbins=4)
        panel.grid(False, axis="y")
    panels["profile"].set(
        title="Performance profiles",
        xlabel=title,
        ylabel="Share of runs that score higher",
        ylim=(-0.02, 1.02),
    )
    games = f"{found[0].games} game{'s' * (found[0].games != 1)}"
    add_note(figure, f"{title} across {games}; bars and bands: 95% stratified bootstrap intervals")
    add_legend(figure, lines)


def _thresholds(scores: Array) -> Array:
    """The scores at which a profile steps down. On Atari, a few runs are hundreds of times the rest."""
    low, most = scores.min(), np.quantile(scores, _SHOWN)
    limit = most + (most - low) if most > low else scores.max()
    steps = np.unique(scores.clip(max=limit))
    margin = 0.03 * (steps[-1] - low) or 0.5
    return np.concatenate([[low - margin], steps, [steps[-1] + margin]])
