"""What all pictures share: the style, a colour and a name for each algorithm, the legend and the file."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import one_of
from deeprl_tasks.common.extras import require
from deeprl_tasks.common.text import printable
from deeprl_tasks.report.patterns import Labels, without_game

FORMATS = (".png", ".svg", ".pdf")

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


def picture(draw: Callable[[Any], None], path: str | os.PathLike[str] | None) -> Any:
    """A matplotlib ``Figure`` that ``draw`` has filled. It is saved if there is a ``path``."""
    if path is not None:
        one_of("The picture's extension", Path(path).suffix.lower(), FORMATS)
    with require("matplotlib", "plot").rc_context(_STYLE):
        # Not through pyplot, which would want a display and keep the figure alive.
        figure = require("matplotlib.figure", "plot").Figure(layout="constrained")
        draw(figure)
        if path is not None:
            path = Path(os.path.expanduser(path))
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150)
    return figure


def line_names(groups: list[Labels]) -> list[str]:
    """A name for each group that is the same in every game's panel."""
    names = [
        # A bare number says nothing without its field.
        ", ".join(f"{field}={text}" if text[:1].isdigit() else text for field, text in shown.items())
        for shown in map(without_game, groups)
    ]
    if len(set(zip(names, (labels.get("game") for labels in groups), strict=True))) < len(groups):
        names = [", ".join(labels.values()) for labels in groups]
    while all("/" in name for name in names) and len({name.partition("/")[0] for name in names}) == 1:
        names = [name.partition("/")[2] for name in names]
    return list(map(printable, names))


def colours_for(names: list[str]) -> dict[str, Any]:
    if len(names) <= len(_COLOURS):
        return dict(zip(names, _COLOURS, strict=False))
    rainbow = require("matplotlib", "plot").colormaps["turbo"]
    return dict(zip(names, map(tuple, rainbow(np.linspace(0.03, 0.97, len(names)))), strict=True))


def add_note(figure: Any, note: str) -> None:
    """A line of small print below the panels."""
    figure.supxlabel(note, fontsize=8, color="#666666")


def add_legend(figure: Any, lines: dict[str, Any]) -> None:
    """Above the panels, where it hides no curve. The figure grows to make room."""
    width, height = figure.get_size_inches()
    entry_inches = 0.75 + 0.08 * max(map(len, lines))
    columns = min(max(int(width / entry_inches), 1), len(lines))
    figure.set_size_inches(max(width, entry_inches), height + 0.3 + 0.22 * math.ceil(len(lines) / columns))
    if any(lines):
        # Older versions of matplotlib drop a label that starts with an underscore.
        labels = [f" {name}" if name.startswith("_") else name for name in lines]
        figure.legend(list(lines.values()), labels, loc="outside upper center", ncols=columns)
