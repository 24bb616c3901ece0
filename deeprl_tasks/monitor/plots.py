"""Learning curves: a panel per game, and a line per group of seeds."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.extras import require
from deeprl_tasks.monitor.patterns import Labels
from deeprl_tasks.monitor.runs import NEARLY, Run, checked_runs, grouped, natural_order, trailing_means

AXES = ("steps", "episodes", "time")
FORMATS = (".png", ".svg", ".pdf")

_POINTS = 500
_PANEL_INCHES = (4.2, 3.1)
_LONE_PANEL_INCHES = (6.8, 4.0)
# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_STYLE = {
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "grid.color": "#EAEAEA",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # a "$" in a folder's name is a "$"
    "xtick.color": "#555555",
    "ytick.color": "#555555",
}


class _Curve(NamedTuple):
    """The points of one line: the mean and the standard deviation over a group's seeds."""

    x: NDArray[Any]
    mean: NDArray[Any]
    std: NDArray[Any]
    #: How many points have all seeds in them.
    complete: int


def plot_curves(
    runs: Iterable[Run],
    path: str | os.PathLike[str] | None = None,
    *,
    x: str = "steps",
    column: str = "r",
    window: int = 100,
) -> Any:
    """Draw the mean of ``column`` over the last ``window`` episodes, against "steps", "episodes" or "time".

    Seeds make one line with a band of one standard deviation, dotted from where some have ended.
    Returns the matplotlib ``Figure``, and saves it if there is a ``path`` (PNG, SVG or PDF).
    """
    one_of("x", x, AXES)
    window = whole_number("window", window, 1)
    if path is not None:
        one_of("The picture's extension", Path(path).suffix.lower(), FORMATS)
    played = [run for run in checked_runs(runs) if len(run.results)]
    if not played:
        raise ValueError("There is no curve to draw, since no run has finished an episode yet.")
    with require("matplotlib", "plot").rc_context(_STYLE):
        figure = _figure(played, x, column, window)
        if path is not None:
            path = Path(path).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150)
    return figure


def _figure(runs: list[Run], x: str, column: str, window: int) -> Any:
    groups = grouped(runs)
    games = sorted({labels["game"] for labels, _ in groups}, key=natural_order)
    names = _line_names([labels for labels, _ in groups])
    figure, panels = _panels(games)
    colours = _colours(list(dict.fromkeys(names)))
    x_label, unit = _time_unit(runs) if x == "time" else (x.capitalize(), 1.0)
    lines: dict[str, Any] = {}
    seed_counts: dict[str, set[int]] = {}
    dotted = False
    for name, (labels, seeds) in zip(names, groups, strict=True):
        curve = _curve(seeds, x, column, window)
        lines[name] = _draw(panels[labels["game"]], curve._replace(x=curve.x / unit), colours[name])
        seed_counts.setdefault(name, set()).add(len(seeds))
        dotted |= curve.complete < len(curve.x)
    for panel in panels.values():
        panel.set(xlabel=x_label, ylabel={"r": "Return", "l": "Episode length"}.get(column, column))
        panel.set_xlim(left=0)
        panel.xaxis.set_major_formatter(_short_number)
        panel.locator_params(axis="x", nbins=6, integer=x != "time")
    note = f"Mean of the last {window:,} episodes" if window > 1 else "Single episodes"
    if any(len(seeds) > 1 for _, seeds in groups):
        note += "; band: ±1 standard deviation over seeds"
    if dotted:
        note += "; dotted: some seeds have ended"
    figure.supxlabel(note, fontsize=8, color="#666666")
    _legend(figure, {_with_seeds(name, seed_counts[name]): line for name, line in lines.items()})
    return figure


def _panels(games: list[str]) -> tuple[Any, dict[str, Any]]:
    columns = len(games) if len(games) <= 3 else math.ceil(math.sqrt(len(games)))
    rows = math.ceil(len(games) / columns)
    width, height = _PANEL_INCHES if len(games) > 1 else _LONE_PANEL_INCHES
    # Not through pyplot, which would want a display and keep the figure alive.
    figure = require("matplotlib.figure", "plot").Figure(
        (width * columns, height * rows), layout="constrained"
    )
    return figure, {game: figure.add_subplot(rows, columns, i, title=game) for i, game in enumerate(games, 1)}


def _line_names(groups: list[Labels]) -> list[str]:
    """A name for each group that is the same in every game's panel."""
    names = []
    for labels in groups:
        shown = {field: label for field, label in labels.items() if field != "game"}
        if "name" in shown:
            shown["name"] = "/".join(part for part in shown["name"].split("/") if part != labels["game"])
        # A bare number says nothing without its field.
        names.append(", ".join(f"{f}={text}" if text[:1].isdigit() else text for f, text in shown.items()))
    if len(set(zip(names, (labels["game"] for labels in groups), strict=True))) < len(groups):
        names = [", ".join(labels.values()) for labels in groups]
    while all("/" in name for name in names) and len({name.partition("/")[0] for name in names}) == 1:
        names = [name.partition("/")[2] for name in names]
    return names


def _colours(names: list[str]) -> dict[str, Any]:
    if len(names) <= len(_COLOURS):
        return dict(zip(names, _COLOURS, strict=False))
    rainbow = require("matplotlib", "plot").colormaps["turbo"]
    return dict(zip(names, map(tuple, rainbow(np.linspace(0.03, 0.97, len(names)))), strict=True))


def _time_unit(runs: list[Run]) -> tuple[str, float]:
    longest = max(run.results.times[-1] for run in runs)
    units = (("Hours", 3600.0), ("Minutes", 60.0))
    return next((unit for unit in units if longest >= 3 * unit[1]), ("Seconds", 1.0))


def _positions(run: Run, x: str) -> NDArray[Any]:
    if x == "episodes":
        return np.arange(1, len(run.results) + 1)
    return run.results.steps if x == "steps" else run.results.times


def _curve(seeds: list[Run], x: str, column: str, window: int) -> _Curve:
    positions = [_positions(run, x) for run in seeds]
    # A mean of the very first episodes is mostly noise, and would set the scale of the picture.
    start = max(places[min(window - 1, len(places) // 100)] for places in positions)
    end = max(places[-1] for places in positions)
    if sum(map(len, positions)) <= _POINTS:
        grid = np.unique(np.concatenate(positions))
        grid = grid[grid >= start]
    else:
        grid = np.linspace(start, end, _POINTS)
    ends = [end if places[-1] >= NEARLY * end else places[-1] for places in positions]
    scores = np.ma.masked_array(
        [
            trailing_means(run, column, np.searchsorted(places, grid, side="right"), window)
            for run, places in zip(seeds, positions, strict=True)
        ],
        mask=[grid > last for last in ends],
    )
    with np.errstate(invalid="ignore"):  # infinite scores
        mean, std = scores.mean(axis=0), scores.std(axis=0, ddof=1)
    return _Curve(grid, mean.filled(np.nan), std.filled(np.nan), int((grid <= min(ends)).sum()))


def _draw(panel: Any, curve: _Curve, colour: Any) -> Any:
    x, mean, std, complete = curve
    style = {"color": colour, "linewidth": 1.7}
    [line] = panel.plot(x[:complete], mean[:complete], marker="o" if len(x) == 1 else "", **style)
    if complete < len(x):
        rest = slice(max(complete - 1, 0), None)
        panel.plot(x[rest], mean[rest], linestyle=":", **style)
    if np.isfinite(std).any():
        panel.fill_between(x, mean - std, mean + std, color=colour, alpha=0.17, linewidth=0)
    return line


def _with_seeds(name: str, counts: set[int]) -> str:
    if counts == {1}:
        return name
    seeds = f"{min(counts)} to {max(counts)} seeds" if len(counts) > 1 else f"{min(counts)} seeds"
    return f"{name} ({seeds})" if name else seeds


def _legend(figure: Any, lines: dict[str, Any]) -> None:
    """Above the panels, where it hides no curve. The figure grows to make room."""
    width, height = figure.get_size_inches()
    entry_inches = 0.75 + 0.08 * max(map(len, lines))
    columns = min(max(int(width / entry_inches), 1), len(lines))
    figure.set_size_inches(max(width, entry_inches), height + 0.3 + 0.22 * math.ceil(len(lines) / columns))
    if any(lines):
        # Older versions of matplotlib drop a label that starts with an underscore.
        labels = [f" {name}" if name.startswith("_") else name for name in lines]
        figure.legend(list(lines.values()), labels, loc="outside upper center", ncols=columns)


def _short_number(value: float, _position: Any) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{letter}"
    return f"{value:g}"
