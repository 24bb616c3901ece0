"""Each table as people read it: with a caption, headings and rounded numbers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from deeprl_tasks.common.text import counted, printable
from deeprl_tasks.report.scores.bootstrap import AGGREGATES
from deeprl_tasks.report.scoring import scored_episodes

Row: TypeAlias = dict[str, Any]
Rows: TypeAlias = list[Row]


class Sheet(NamedTuple):
    """A table of text. Its first ``labels`` columns hold names, and the others numbers."""

    caption: str
    headings: list[str]
    rows: list[list[str]]
    labels: int


def runs_sheet(rows: Rows, window: int, evaluation: bool) -> Sheet:
    recent = "latest" if evaluation else f"last {window}"
    headings = {"recent_return": recent, "best_return": "best", "success_rate": f"success, {recent}"}

    def numbers(row: Row) -> dict[str, str]:
        keys = (key for key in row if key not in ("run", "game", "status"))
        return {headings.get(key, key.replace("_", " ")): _shown(row[key]) for key in keys}

    return _sheet("", rows, ["run", "game", *["status"] * any(row["status"] for row in rows)], numbers)


def groups_sheet(rows: Rows, title: str, window: int, evaluation: bool) -> Sheet:
    last, where = ("last_step", "of each run") if "last_step" in rows[0] else ("step", "up to the step")

    def numbers(row: Row) -> dict[str, str]:
        steps = " to ".join(dict.fromkeys(map(_shown, [row["step"], row[last]])))
        values = {
            "±95%" if key == "ci95" else key: _shown(row[key]) for key in ("mean", "ci95", "std", "seeds")
        }
        return {"step": steps, **values, "unfinished": _shown(len(row["unfinished"]))}

    caption = f"{title} over the {scored_episodes(evaluation, window)} {where}, across seeds."
    return _sheet(caption, rows, _keys_before("step", rows), numbers)


def aggregates_sheet(rows: Rows, title: str, narrow: bool) -> Sheet:
    """A row for each algorithm, as papers print it, or for a terminal a ``narrow`` one for each aggregate."""
    caption = f"{title} across {counted(rows[0]['games'], 'game')}, with 95% stratified bootstrap intervals."
    labels = _keys_before("iqm", rows)
    if narrow:
        rows, labels = [{**row, "": name} for name in AGGREGATES.values() for row in rows], ["", *labels]

    def numbers(row: Row) -> dict[str, str]:
        pairs = {name: (_score(row[key]), _interval(row, key)) for key, name in AGGREGATES.items()}
        if narrow:
            value, interval = pairs[row[""]]
            return {"value": value, "interval": interval or "-", "runs": _shown(row["runs"])}
        return {name: " ".join(pair).strip() for name, pair in pairs.items()} | {"runs": _shown(row["runs"])}

    return _sheet(caption, rows, labels, numbers)


def _sheet(caption: str, rows: Rows, labels: list[str], numbers: Callable[[Row], dict[str, str]]) -> Sheet:
    lines = [[*(printable(row[key]) for key in labels), *numbers(row).values()] for row in rows]
    return Sheet(printable(caption), [*labels, *numbers(rows[0])], lines, len(labels))


def _keys_before(key: str, rows: Rows) -> list[str]:
    keys = list(rows[0])
    return keys[: keys.index(key)]


def _interval(row: Row, key: str) -> str:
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
