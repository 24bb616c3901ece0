"""Learning curves: a panel per game, and a line per group of seeds."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.text import printable
from deeprl_tasks.report.figures import add_legend, add_note, colours_for, line_names, picture
from deeprl_tasks.report.runs import NEARLY, Run, checked_runs, grouped, natural_order
from deeprl_tasks.report.scoring import column_title, scored_episodes, trailing_means
from deeprl_tasks.report.tables import ci95

AXES = ("steps", "episodes", "time")
BANDS = {"std": "±1 standard deviation", "ci95": "95% confidence interval"}

_POINTS = 500
_PANEL_INCHES = (4.2, 3.1)
_LONE_PANEL_INCHES = (6.8, 4.0)


class _Curve(NamedTuple):
    """The points of one line: the mean over a group's seeds, and how far the band reaches from it."""

    x: NDArray[Any]
    mean: NDArray[Any]
    spread: NDArray[Any]
    #: How many points have all seeds in them.
    complete: int


def plot_curves(
    runs: Iterable[Run],
    path: str | os.PathLike[str] | None = None,
    *,
    x: str = "steps",
    column: str = "r",
    window: int = 100,
    band: str = "std",
) -> Any:
    """Draw the mean of ``column`` over the last ``window`` episodes, against "steps", "episodes" or "time".

    Seeds make one line, dotted from where some have ended. Its ``band`` is one standard deviation ("std"),
    or the confidence interval that ``paper_table`` gives ("ci95").
    Returns the matplotlib ``Figure``, and saves it if there is a ``path`` (PNG, SVG or PDF).
    """
    one_of("x", x, AXES)
    window = whole_number("window", window, 1)
    one_of("band", band, BANDS)
    played = [run for run in checked_runs(runs) if len(run.results)]
    if not played:
        raise ValueError("There is no curve to draw, since no run has finished an episode yet.")
    if played[0].evaluation and x != "steps":
        raise ValueError(
            f'Evaluations are drawn against the steps of training, so x must be "steps", but is {x!r}.'
        )
    return picture(lambda figure: _fill(figure, played, x, column, window, band), path)


def _fill(figure: Any, runs: list[Run], x: str, column: str, window: int, band: str) -> None:
    groups = grouped(runs)
    games = sorted({labels["game"] for labels, _ in groups}, key=natural_order)
    names = line_names([labels for labels, _ in groups])
    panels = _panels(figure, games)
    colours = colours_for(list(dict.fromkeys(names)))
    x_label, unit = _time_unit(runs) if x == "time" else (x.capitalize(), 1.0)
    lines: dict[str, Any] = {}
    seed_counts: dict[str, set[int]] = {}
    dotted = False
    for name, (labels, seeds) in zip(names, groups, strict=True):
        curve = _curve(seeds, x, column, window, band)
        lines[name] = _draw(panels[labels["game"]], curve._replace(x=curve.x / unit), colours[name])
        seed_counts.setdefault(name, set()).add(len(seeds))
        dotted |= curve.complete < len(curve.x)
    for panel in panels.values():
        panel.set(xlabel=x_label, ylabel=printable(column_title(runs, column)))
        panel.set_xlim(left=0)
        panel.xaxis.set_major_formatter(_short_number)
        panel.locator_params(axis="x", nbins=6, integer=x != "time")
    evaluation = runs[0].evaluation
    note = (
        f"Mean of the {scored_episodes(evaluation, window)}"
        if window > 1 or evaluation
        else "Single episodes"
    )
    if any(len(seeds) > 1 for _, seeds in groups):
        note += f"; band: {BANDS[band]} over seeds"
    if dotted:
        note += "; dotted: some seeds have ended"
    add_note(figure, note)
    add_legend(figure, {_with_seeds(name, seed_counts[name]): line for name, line in lines.items()})


def _panels(figure: Any, games: list[str]) -> dict[str, Any]:
    columns = len(games) if len(games) <= 3 else math.ceil(math.sqrt(len(games)))
    rows = math.ceil(len(games) / columns)
    width, height = _PANEL_INCHES if len(games) > 1 else _LONE_PANEL_INCHES
    figure.set_size_inches(width * columns, height * rows)
    return {
        game: figure.add_subplot(rows, columns, i, title=printable(game)) for i, game in enumerate(games, 1)
    }


def _time_unit(runs: list[Run]) -> tuple[str, float]:
    longest = max(run.results.times[-1] for run in runs)
    units = (("Hours", 3600.0), ("Minutes", 60.0))
    return next((unit for unit in units if longest >= 3 * unit[1]), ("Seconds", 1.0))


def _positions(run: Run, x: str) -> NDArray[Any]:
    if x == "episodes":
        return np.arange(1, len(run.results) + 1)
    return run.results.global_steps if x == "steps" else run.results.times


def _curve(seeds: list[Run], x: str, column: str, window: int, band: str) -> _Curve:
    positions = [_positions(run, x) for run in seeds]
    # A mean of the very first episodes is mostly noise, and would set the scale of the picture.
    skipped = 0 if seeds[0].evaluation else window - 1
    start = max(places[min(skipped, len(places) // 100)] for places in positions)
    end = max(places[-1] for places in positions)
    grid = np.unique(np.concatenate(positions))
    grid = grid[grid >= start] if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
    ends = [end if places[-1] >= NEARLY * end else places[-1] for places in positions]
    scores = np.ma.masked_array(
        [
            trailing_means(run, column, np.searchsorted(places, grid, side="right"), window)
            for run, places in zip(seeds, positions, strict=True)
        ],
        mask=[grid > last for last in ends],
    )
    with np.errstate(invalid="ignore"):  # infinite scores
        mean, spread = scores.mean(axis=0).filled(np.nan), scores.std(axis=0, ddof=1).filled(np.nan)
    if band == "ci95":
        spread = np.array(list(map(ci95, spread, scores.count(axis=0))))
    return _Curve(grid, mean, spread, int((grid <= min(ends)).sum()))


def _draw(panel: Any, curve: _Curve, colour: Any) -> Any:
    x, mean, spread, complete = curve
    style = {"color": colour, "linewidth": 1.7}
    [line] = panel.plot(x[:complete], mean[:complete], marker="o" if len(x) == 1 else "", **style)
    if complete < len(x):
        rest = slice(max(complete - 1, 0), None)
        panel.plot(x[rest], mean[rest], linestyle=":", **style)
    if np.isfinite(spread).any():
        panel.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.17, linewidth=0)
    return line


def _with_seeds(name: str, counts: set[int]) -> str:
    if counts == {1}:
        return name
    seeds = f"{min(counts)} to {max(counts)} seeds" if len(counts) > 1 else f"{min(counts)} seeds"
    return f"{name} ({seeds})" if name else seeds


def _short_number(value: float, _position: Any) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{letter}"
    return f"{value:g}"
