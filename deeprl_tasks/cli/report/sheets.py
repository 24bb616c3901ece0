"""Each table as people read it: with a caption, headings and rounded numbers."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from deeprl_tasks.common.text import printable
from deeprl_tasks.report.scores.bootstrap import AGGREGATES
from deeprl_tasks.report.scoring import scored_episodes

Rows: TypeAlias = list[dict[str, Any]]


class Sheet(NamedTuple):
    """A table of text. Its first ``labels`` columns hold names, and the others numbers."""

    caption: str
    headings: list[str]
    rows: list[list[str]]
    labels: int


def runs_sheet(rows: Rows, window: int, evaluation: bool) -> Sheet:
    recent = "latest" if evaluation else f"last {window}"
    labels = ["run", "game", *(["status"] if any(row["status"] for row in rows) else [])]
    headings = {
        "episodes": "episodes",
        "steps": "steps",
        "seconds": "seconds",
        "mean_return": "mean return",
        "recent_return": recent,
        "best_return": "best",
        "mean_length": "mean length",
        **({"success_rate": f"success, {recent}"} if rows and "success_rate" in rows[0] else {}),
    }
    return _sheet(
        "", rows, labels, headings.values(), [[_shown(row[key]) for key in headings] for row in rows]
    )


def groups_sheet(rows: Rows, title: str, window: int, evaluation: bool) -> Sheet:
    last, where = ("last_step", "of each run") if "last_step" in rows[0] else ("step", "up to the step")
    cells = [
        [
            " to ".join(dict.fromkeys(map(_shown, [row["step"], row[last]]))),
            *map(_shown, [row["mean"], row["ci95"], row["std"], row["seeds"], len(row["unfinished"])]),
        ]
        for row in rows
    ]
    return _sheet(
        f"{title} over the {scored_episodes(evaluation, window)} {where}, across seeds.",
        rows,
        _keys_before("step", rows),
        ["step", "mean", "±95%", "std", "seeds", "unfinished"],
        cells,
    )


def aggregates_sheet(rows: Rows, title: str) -> Sheet:
    """A row for each algorithm, as papers print it."""
    cells = [
        [*(f"{_score(row[key])} {_interval(row, key)}".strip() for key in AGGREGATES), _shown(row["runs"])]
        for row in rows
    ]
    labels = _keys_before("iqm", rows)
    return _sheet(_across_games(rows, title), rows, labels, [*AGGREGATES.values(), "runs"], cells)


def narrow_aggregates_sheet(rows: Rows, title: str) -> Sheet:
    """A row for each aggregate of each algorithm, which fits a terminal."""
    pairs = [(key, row) for key in AGGREGATES for row in rows]
    return _sheet(
        _across_games(rows, title),
        [{**row, "": AGGREGATES[key]} for key, row in pairs],
        ["", *_keys_before("iqm", rows)],
        ["value", "interval", "runs"],
        [[_score(row[key]), _interval(row, key) or "-", _shown(row["runs"])] for key, row in pairs],
    )


def _sheet(
    caption: str, rows: Rows, labels: list[str], headings: Iterable[str], cells: list[list[str]]
) -> Sheet:
    lines = [[*(printable(row[key]) for key in labels), *own] for row, own in zip(rows, cells, strict=True)]
    return Sheet(printable(caption), [*labels, *headings], lines, len(labels))


def _keys_before(key: str, rows: Rows) -> list[str]:
    keys = list(rows[0])
    return keys[: keys.index(key)]


def _across_games(rows: Rows, title: str) -> str:
    games = rows[0]["games"]
    return f"{title} across {games} game{'s' * (games != 1)}, with 95% stratified bootstrap intervals."


def _interval(row: dict[str, Any], key: str) -> str:
    low, high = row[f"{key}_interval"]
    return "" if math.isnan(low) else f"[{_score(low)}, {_score(high)}]"


def _score(value: float) -> str:
    """Normalised scores lie around 1, where two decimals would hide differences."""
    return f"{value:z.3f}" if abs(value) < 10 else _shown(value)


def _shown(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return "-"
    return f"{value:,.2f}" if 1 <= abs(value) < 1e12 or value == 0 else f"{value:#.3g}"
