"""The table and the picture that sum up each algorithm across games."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.text import first_few, printable
from deeprl_tasks.report.figures import add_legend, add_note, colours_for, line_names, picture
from deeprl_tasks.report.patterns import Labels, without_game
from deeprl_tasks.report.runs import Run, checked_runs
from deeprl_tasks.report.scores.bootstrap import AGGREGATES, Array, Sample
from deeprl_tasks.report.scoring import ScoredGroup, ScoringStep, column_title, is_return, scored_groups
from deeprl_tasks.report.tables import as_frame, labelled_row

# The profiles stop at the score that this share of the runs stays below, if the rest lie far beyond it.
_SHOWN = 0.9


class Algorithm(NamedTuple):
    """The runs whose labels differ only in the game and the seed."""

    labels: Labels
    games: int
    sample: Sample


def aggregate_table(
    runs: Iterable[Run], step: ScoringStep = None, *, column: str = "r", window: int = 100, seed: int = 0
) -> Any:
    """A pandas ``DataFrame`` with a row per algorithm: its labels, ``iqm``, ``median``, ``mean`` and
    ``optimality_gap`` across games, and the numbers of ``games`` and ``runs``.

    Each aggregate has a 95% stratified bootstrap interval, such as ``iqm_interval``, which ``seed`` makes
    repeatable. Runs are scored as by ``paper_table``, on the games for which every algorithm has a score.
    """
    seed = whole_number("seed", seed)
    rows = []
    for labels, games, sample in _algorithms(checked_runs(runs), step, column, window):
        values: dict[str, Any] = {}
        for name, value, low, high in zip(AGGREGATES, *sample.aggregates(seed), strict=True):
            values |= {name: float(value), f"{name}_interval": (float(low), float(high))}
        rows.append(labelled_row(labels, {**values, "games": games, "runs": len(sample.scores)}))
    return as_frame(rows)


def _algorithms(runs: list[Run], step: ScoringStep, column: str, window: int) -> list[Algorithm]:
    """Each algorithm with its scores on the games that all of them have."""
    found: dict[tuple[tuple[str, str], ...], dict[str, list[float]]] = {}
    groups = scored_groups(runs, step, column, window)
    for group in groups:
        scores = found.setdefault(tuple(without_game(group.labels).items()), {})
        if group.scores:
            scores.setdefault(group.labels["game"], []).extend(group.scores)
    played = {group.labels["game"] for group in groups}
    games = sorted(played.intersection(*found.values()))
    if not games:
        some = (
            f"{_name(dict(labels))} has {first_few(scores) or 'none'}" for labels, scores in found.items()
        )
        raise ValueError(
            f"No game has a score from every algorithm: {first_few(some)}. If the paths name the games, give "
            "a pattern such as '{algo}/{game}/{seed}'. If runs are unfinished, choose an earlier step."
        )
    if others := sorted(played.difference(games)):
        notice(f"The aggregates leave out {first_few(others)}, for which some algorithm has no score.")
    _check([group for group in groups if group.labels["game"] in games])
    if any(run.normalized != column for run in runs) and is_return(column):
        notice(
            "The aggregates are of raw returns, so games with large returns dominate them, and the "
            "optimality gap is measured from a return of 1. Use --normalize (in Python, normalize_scores)."
        )
    return [
        Algorithm(dict(labels), len(games), Sample([scores[game] for game in games]))
        for labels, scores in found.items()
    ]


def _check(groups: list[ScoredGroup]) -> None:
    if faulty := [_name(group.labels) for group in groups if not all(map(math.isfinite, group.scores))]:
        raise ValueError(
            f"Expected finite scores to aggregate, but {first_few(faulty)} has NaN or infinity. "
            "The table of runs shows which run to leave out."
        )
    if unfinished := [run for group in groups for run in group.unfinished]:
        notice(f"Some of the runs for the aggregates are unfinished: {first_few(unfinished)}.")
    if lone := [_name(group.labels) for group in groups if len(group.scores) == 1]:
        notice(f"There is only one seed of {first_few(lone)}, so no interval shows how much it varies.")


def _name(labels: Labels) -> str:
    """Such as "ppo on Pong"."""
    algorithm = "/".join(without_game(labels).values()) or "the algorithm"
    return f"{algorithm} on {labels['game']}" if "game" in labels else algorithm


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
    found = _algorithms(runs, step, column, window)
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
