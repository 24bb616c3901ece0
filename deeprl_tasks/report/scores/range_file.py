"""Reads a user's CSV file of reference scores, as a program or a spreadsheet has saved it."""

import csv
import io
from pathlib import Path

from deeprl_tasks.report.reader import as_utf8
from deeprl_tasks.report.rows import DELIMITERS, decimal_mark, read_number

# The names that each of the three columns may have.
_COLUMNS = (("game", "task", "env"), ("low", "min", "random"), ("high", "max", "human"))


def read_ranges(path: Path) -> dict[str, tuple[float, float]]:
    """Each game's low and high. What cannot be read is a ``ValueError`` that names the file and the cause."""
    try:
        return _ranges(*_rows(as_utf8(path.read_bytes()).decode()))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _rows(text: str) -> tuple[dict[int, list[str]], str]:
    """The game, low and high in each row below the column names, by line number, and the delimiter."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for names in reader:  # a title may stand above the names
            if places := _places([name.strip().lower() for name in names]):
                rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
                return {line: _cells(line, row, places, len(names)) for line, row in rows}, delimiter
    first = text.strip().partition("\n")[0].strip()
    raise ValueError(
        f"expected a line with the column names game, low and high, but it starts {first[:60]!r}."
    )


def _places(names: list[str]) -> list[int] | None:
    """Where the three columns are, if ``names`` has them all."""
    found = [[place for place, name in enumerate(names) if name in choices] for choices in _COLUMNS]
    if not all(found):
        return None
    for places, choices in zip(found, _COLUMNS, strict=True):
        if len(places) > 1:
            both = " and ".join(names[place] for place in places)
            raise ValueError(f"the columns {both} could each be the {choices[0]}. Rename all but one.")
    return [place for [place] in found]


def _cells(line: int, row: list[str], places: list[int], width: int) -> list[str]:
    # A comma inside an unquoted number would otherwise shift the cells without a sign of it.
    if "".join(row[width:]).strip():
        raise ValueError(f"expected {width} cells in line {line}, but found {len(row)}. Correct that line.")
    return [row[place].strip() if place < len(row) else "" for place in places]


def _ranges(rows: dict[int, list[str]], delimiter: str) -> dict[str, tuple[float, float]]:
    if not rows:
        raise ValueError("it has no rows below the column names.")
    mark = decimal_mark([cell for _, *scores in rows.values() for cell in scores], delimiter)
    ranges: dict[str, tuple[float, float]] = {}
    for line, (game, *cells) in rows.items():
        low, high = (read_number(cell, mark) for cell in cells)
        if not game or low is None or high is None:
            raise ValueError(
                f"expected a game and two numbers in line {line}, but found {[game, *cells]}. "
                "Correct or delete that line."
            )
        if ranges.setdefault(game, (low, high)) != (low, high):
            raise ValueError(f"line {line} gives {game} a second range. Keep one.")
    return ranges
