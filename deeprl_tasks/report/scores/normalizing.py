"""Rescales each game's scores, so that one reference score becomes 0 and another becomes 1."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from deeprl_tasks.common.text import first_few
from deeprl_tasks.monitor.results import changed
from deeprl_tasks.monitor.writer import safe_name
from deeprl_tasks.report import spreadsheets
from deeprl_tasks.report.atari import RANDOM_AND_HUMAN
from deeprl_tasks.report.runs import Run, checked_runs
from deeprl_tasks.report.scoring import column_of

#: For each game, the scores that become 0 and 1.
Ranges: TypeAlias = Mapping[str, tuple[float, float]]

PUBLISHED = ("atari", "procgen", "procgen-easy", "procgen-hard", "dmc", "metaworld")

# The names that each of the three columns of a user's file may have.
_COLUMNS = (("game", "task", "env"), ("low", "min", "random"), ("high", "max", "human"))
# What the ids of one game add to its name, as in ALE/Pong-v5, PongNoFrameskip-v4 and procgen:coinrun.
_AROUND_NAME = re.compile(
    r"^(ale_py-)?ale-|^((procgen|metaworld|dmc|dm_control)-)+|(-ram)?(noframeskip|deterministic)?(-v\d+)?$"
)


def normalize_scores(
    runs: Iterable[Run], ranges: str | os.PathLike[str] | Ranges, *, column: str = "r"
) -> list[Run]:
    """Copies of ``runs`` in which ``column`` is (score - low) / (high - low), for any table or picture.

    ``ranges`` gives each game's low and high. It is "atari" for the published random and human scores,
    "procgen-easy" or "procgen-hard" for Procgen's ranges, the path of a CSV file with the columns game, low
    and high, or a dict from game to ``(low, high)``. "procgen" takes the mode from the runs' records.
    "dmc" stands for the lowest and the highest return in dm_control's suite.
    """
    runs = checked_runs(runs)
    if column == "l":
        raise ValueError("Episode lengths cannot be normalised, since they also count the steps.")
    if any(run.normalized for run in runs):
        raise ValueError("These runs are normalised already. Pass the runs that load_runs gave.")
    if ranges in PUBLISHED and column != "r":
        raise ValueError(f"The published scores are returns, so they do not fit the column {column!r}.")
    table = _table(ranges, runs)
    found = [_range_of(run, table) for run in runs]
    if missing := [run.labels["game"] for run, scores in zip(runs, found, strict=True) if scores is None]:
        source = "ranges" if isinstance(ranges, Mapping) else ranges
        raise ValueError(
            f"Cannot normalise {first_few(missing)}, since {source} has scores only for {first_few(table)}. "
            "Leave those runs out, or give a CSV file with a row of game, low and high for every game."
        )
    return [_rescaled(run, column, *scores) for run, scores in zip(runs, found, strict=True) if scores]


def _table(ranges: str | os.PathLike[str] | Ranges, runs: list[Run]) -> Ranges:
    if ranges == "atari":
        return RANDOM_AND_HUMAN
    if ranges == "dmc":
        from deeprl_tasks.tasks.families.dmc import NAMES

        # Each of 1,000 steps gives a reward from 0 to 1. Those of lqr have no lower bound.
        return {name.partition(":")[2]: (0.0, 1000.0) for name in NAMES if "lqr" not in name}
    if ranges == "metaworld":
        from deeprl_tasks.tasks.families.metaworld import MetaWorld

        # Each of 500 steps gives a reward from 0 to 10.
        return {name.partition(":")[2]: (0.0, 5000.0) for name in MetaWorld.MT50}
    if ranges in PUBLISHED:
        from deeprl_tasks.tasks.families.procgen.games import GAMES

        mode = _procgen_mode(str(ranges).partition("-")[2], runs)
        return {name: getattr(game, mode) for name, game in GAMES.items()}
    if isinstance(ranges, Mapping):
        return {str(game): _checked_range(game, scores) for game, scores in ranges.items()}
    if not isinstance(ranges, str | os.PathLike):
        raise TypeError(f"ranges must be a name, a path or a dict, but is {ranges!r:.80}.")
    path = Path(os.path.expanduser(ranges))
    if not path.exists():
        raise FileNotFoundError(
            f"Expected {', '.join(PUBLISHED)} or a CSV file, but there is no file {path}."
        )
    return _table(read_ranges(path), runs)


def read_ranges(path: Path) -> Ranges:
    """Each game's low and high. What cannot be read is a ``ValueError`` that names the file and the cause."""
    with spreadsheets.reading(path) as data:
        for line in spreadsheets.top_lines(data):
            if table := spreadsheets.table_at(*line, lambda names: all(map(names.intersection, _COLUMNS))):
                return _ranges_in(table._replace(spaced=True))  # its rows may be typed, whatever its names
        first = data.decode().strip().partition("\n")[0].strip()[:60]
        raise ValueError(
            f"expected a line with the column names game, low and high, but it starts {first!r}."
        )


def _ranges_in(table: spreadsheets.Table) -> Ranges:
    names, places = [name.lower() for name in table.names], []
    for choices in _COLUMNS:
        if len(found := [name for name in names if name in choices]) > 1:
            raise ValueError(
                f"the columns {' and '.join(found)} could each be the {choices[0]}. Rename all but one."
            )
        places.append(names.index(found[0]))
    rows = {line: [row[place].strip() for place in places] for line, row in table.rows().items()}
    if not rows:
        raise ValueError("it has no rows below the column names.")
    mark = spreadsheets.decimal_mark([cell for row in rows.values() for cell in row[1:]], table.delimiter)
    ranges: dict[str, tuple[float, float]] = {}
    for line, (game, *cells) in rows.items():
        low, high = (spreadsheets.read_number(cell, mark) for cell in cells)
        if not game or low is None or high is None:
            raise ValueError(
                f"expected a game and two numbers in line {line}, but found {[game, *cells]}. "
                "Correct or delete that line."
            )
        if ranges.setdefault(game, (low, high)) != (low, high):
            raise ValueError(f"line {line} gives {game} a second range. Keep one.")
    return ranges


def _checked_range(game: str, scores: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, scores)
    except (TypeError, ValueError):
        low = high = math.nan
    if low == high or not math.isfinite(high - low):
        raise ValueError(f"Expected two different numbers as low and high for {game}, but found {scores!r}.")
    return low, high


def _procgen_mode(asked: str, runs: list[Run]) -> str:
    """The mode whose ranges apply. The episode files do not say it, but a run's record does."""
    recorded = {str(run.record.options.get("distribution_mode", "hard")) for run in runs if run.record}
    if not asked and not all(run.record for run in runs):
        raise ValueError(
            "The logs do not say which Procgen mode was played. Use procgen-easy or procgen-hard."
        )
    mode = asked or min(recorded)
    if recorded - {mode} or mode not in ("easy", "hard"):
        raise ValueError(
            f"Expected runs that were all played in the mode {asked or 'easy, or all in hard'}, "
            f"but their records say {' and '.join(sorted(recorded))}."
        )
    return mode


def _range_of(run: Run, table: Ranges) -> tuple[float, float] | None:
    """By the game's label or its name in the logs: as written, in any spelling, or else without a version."""
    names = [run.labels["game"], *run.results.games[:1]]
    for wanted in (*names, *map(_letters, names), *(_letters(_bare(name)) for name in names)):
        if wanted in table:
            return table[wanted]
        if fitting := {table[game] for game in table if _letters(game) == wanted}:
            if len(fitting) > 1:
                raise ValueError(f"Several ranges fit {names[0]}. Spell one game's name exactly like that.")
            return fitting.pop()
    return None


def _bare(name: str) -> str:
    return _AROUND_NAME.sub("", safe_name(name).lower())


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold() or name


def _rescaled(run: Run, column: str, low: float, high: float) -> Run:
    scores = (column_of(run, column) - low) / (high - low)
    arrays = {"returns": scores} if column == "r" else {"columns": run.results.columns | {column: scores}}
    return replace(run, results=changed(run.results, **arrays), normalized=column)
