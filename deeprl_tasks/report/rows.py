"""Turns the rows of an episode file into arrays.

Rows as programs write them go through pandas' parser. If that fails, they are read one by one, which
makes sense of what a spreadsheet has done to them or names the line that is wrong.
"""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.cells import TRUTH, from_cell, is_text

Columns: TypeAlias = dict[str, NDArray[Any]]

CORE = ("r", "l", "t")
DELIMITERS = ",;\t|"

_MEANINGS = {"r": "a return", "l": "a whole number of steps", "t": "a time in seconds"}
# Spaces and apostrophes between digits can only group thousands.
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
# One row, with line breaks allowed inside quotes. Early Pythons 3.11 match a possessive group wrongly.
_OWN_ROW = re.compile(rb'(?>[^"\n]+|(?<=[,"])"[^"]*"|(?<![,"])")*\n')
_STYLES = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}


class Dialect(NamedTuple):
    """The columns of a file, and how its rows are written."""

    names: list[str]
    delimiter: str
    first_line: int
    #: Whether a space follows each delimiter, as in a file that was typed.
    spaced: bool
    #: Whether a spreadsheet has saved the file. Some end no last row, and all drop zeros from numbers.
    resaved: bool
    #: Whether it is still as this library wrote it. A cell such as "3,100" is then text, not a number.
    own: bool = False


def no_rows() -> Columns:
    return {name: np.empty(0) for name in CORE}


def read_rows(path: Path, body: bytes, dialect: Dialect) -> Columns:
    """The columns in ``body``, which is all that follows the line of column names."""
    named = [name for name in dialect.names if name]
    if repeated := next((name for name in named if named.count(name) > 1), None):
        raise ValueError(f"it has two columns named {repeated!r}. Rename one.")
    body = _without_torn_row(path, body, dialect)
    if not body or body.isspace():
        return no_rows()
    columns = _read_quickly(body, dialect) or _read_carefully(body, dialect)
    return {from_cell(name): values for name, values in columns.items() if name}


def read_json_rows(path: Path, body: bytes) -> Columns:
    """The same for Baselines' early files, which have one JSON object per episode."""
    episodes = []
    for number, line in enumerate(body.splitlines(keepends=True), 2):
        try:
            if line.strip():
                episode = json.loads(line)
                episodes.append({**episode, **{name: float(episode[name]) for name in CORE}})
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):
                raise ValueError(f"expected a JSON object with r, l and t in line {number}.") from None
            _notice_torn(path, number)
    names = dict.fromkeys([*CORE, *(name for episode in episodes for name in episode)])
    return {name: _extra_column([str(episode.get(name, "")) for episode in episodes]) for name in names}


def _without_torn_row(path: Path, body: bytes, dialect: Dialect) -> bytes:
    """A last row without a line end was cut short, or an editor has saved the file. Its last cell tells."""
    end = max(body.rfind(b"\n"), body.rfind(b"\r")) + 1
    if dialect.own and b'"' in body and (end < len(body) or body.count(b'"') % 2):
        end = 0  # that line end may be inside quotes
        while row := _OWN_ROW.match(body, end):
            end = row.end()
    last = body[end:].decode()
    if not last.strip(DELIMITERS + " "):
        return body[:end]
    cells = next(csv.reader(io.StringIO(last, newline=""), delimiter=dialect.delimiter))
    cut_in_text = last.count('"') % 2 or last.endswith("\N{REPLACEMENT CHARACTER}")
    if len(cells) >= len(dialect.names) and not cut_in_text:
        # This library's rows end in a quote or in a time with six decimals.
        if dialect.resaved or last.endswith('"') or _precision(last, dialect) >= 6:
            return body
        # Other rows have no such mark. All but their last cell are whole, so the episode counts.
        above = [line for line in body[:end].decode().splitlines() if line.strip()]
        if _precision(last, dialect) >= min((_precision(line, dialect) for line in above), default=1):
            if dialect.names[-1] != "t":
                notice(
                    f"The last row of {path} has no line end, so its {dialect.names[-1]!r} may be cut short."
                )
            return body
    _notice_torn(path, dialect.first_line + len(body[:end].splitlines()))
    return body[:end]


def _precision(line: str, dialect: Dialect) -> int:
    """The decimals of the time that ends a row. For any other last cell, whether it has begun."""
    cell = line.rpartition(dialect.delimiter)[2].strip()
    return len(cell.partition(".")[2]) if dialect.names[-1] == "t" else bool(cell)


def _notice_torn(path: Path, line: int) -> None:
    notice(
        f"The last row of {path}, from line {line} on, is incomplete and was left out. Its run was killed, "
        "or is still going. If the row is whole, add its line end."
    )


def _read_quickly(body: bytes, dialect: Dialect) -> Columns | None:
    import pandas

    core = [dialect.names.index(name) for name in CORE]
    extra = [index for index in range(len(dialect.names)) if index not in core]
    if dialect.delimiter != ",":
        return None  # a spreadsheet's, in which "1.234" may be over a thousand
    if extra and b"\0" in body:
        return None  # pandas would end a cell there
    try:
        frame = pandas.read_csv(
            io.BytesIO(body),
            header=None,
            skipinitialspace=dialect.spaced,
            dtype=dict.fromkeys(core, np.float64),
            keep_default_na=False,
            na_values={core[0]: ["nan"]} | {index: ["", "nan"] for index in extra},
            low_memory=not extra,  # in chunks, one column could get several types
        )
    except ValueError:
        return None
    if frame.shape[1] != len(dialect.names):
        return None
    columns = {name: frame[index].to_numpy() for index, name in enumerate(dialect.names)}
    if not all(np.all(_fits(name, columns[name])) for name in CORE):
        return None
    for name in (dialect.names[index] for index in extra):
        if columns[name].dtype == object:
            codes, cells = pandas.factorize(columns[name])
            # A missing cell has the code -1.
            columns[name] = _extra_column([*map(str, cells), ""], own=dialect.own)[codes]
        else:
            columns[name] = columns[name].astype(np.float64)
    return columns


def _fits(name: str, value: Any) -> Any:
    """Whether a number, or each in an array, can stand in the column ``name``."""
    if name == "l":
        return (value >= 0) & (value < 2**53) & (value == np.floor(value))
    return name == "r" or abs(value) < math.inf


def _read_carefully(body: bytes, dialect: Dialect) -> Columns:
    rows = _numbered_rows(body, dialect)
    cells = {name: [row[index] for row in rows.values()] for index, name in enumerate(dialect.names)}
    mark = decimal_mark([*cells["t"], *cells["r"]], dialect.delimiter)
    # If someone has formatted the returns or times, they have formatted the other numbers too.
    own = dialect.own and not any(is_text(cell) for name in CORE for cell in cells[name])
    columns = {name: _extra_column(column, mark, own) for name, column in cells.items() if name not in CORE}
    for name in CORE:
        values = []
        for line, cell in zip(rows, cells[name], strict=True):
            value = read_number(cell, mark)
            if value is None or not _fits(name, value):
                raise ValueError(
                    f"expected {_MEANINGS[name]} in column {name} of line {line}, but found {cell!r}. "
                    "Correct or delete that line."
                )
            values.append(value)
        columns[name] = np.array(values, np.float64)
    return columns


def _numbered_rows(body: bytes, dialect: Dialect) -> dict[int, list[str]]:
    """The rows that hold anything, by line number, with one cell for each column."""
    # Baselines on Windows ends its rows with "\r\r\n".
    text = io.StringIO(body.decode() if dialect.own else body.decode().replace("\r\r\n", "\n"), newline="")
    reader = csv.reader(text, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced)
    width, rows = len(dialect.names), {}
    for row in reader:
        line = dialect.first_line + reader.line_num - 1
        if not "".join(row).strip():
            continue
        if "t_start" in row[0] or [cell.strip() for cell in row] == dialect.names:
            raise ValueError(f"line {line} starts a second header. Keep each log in a file of its own.")
        if "".join(row[width:]).strip():
            raise ValueError(
                f"expected {width} cells in line {line}, but found {len(row)}: "
                f"{dialect.delimiter.join(row)[:80]!r}. Correct or delete that line."
            )
        rows[line] = row + [""] * (width - len(row))
    return rows


def decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark of the first number that can be read in one way only."""
    for cell in map(_ungrouped, cells):
        marks = [mark for mark, style in _STYLES.items() if style.fullmatch(cell)]
        if len(marks) == 1:
            return marks[0]
    unclear = next((cell for cell in cells if "," in cell or ("." in cell and delimiter == ";")), None)
    if unclear:
        raise ValueError(
            f"{unclear!r} could have decimals or thousands. Save the file with commas between cells, "
            "decimal points and no thousands separators."
        )
    return "."


def _ungrouped(cell: str) -> str:
    return _GROUPING.sub("", cell.strip()).replace("\u2212", "-")


def read_number(cell: str, mark: str) -> float | None:
    """The number in a cell whose decimal mark is ``mark``, or None if there is none."""
    text = _ungrouped(cell)
    if _STYLES[mark].fullmatch(text):
        text = text.replace("," if mark == "." else ".", "").replace(mark, ".")
    elif text.lower().lstrip("+-") not in ("nan", "inf"):
        return None
    try:
        return float(text)
    except ValueError:  # the styles also match text without a digit
        return None


def _extra_column(cells: list[str], mark: str = ".", own: bool = False) -> NDArray[Any]:
    """Floats if all cells are numbers or truth values, else text. Empty cells are NaN in both."""
    numbers = []
    for cell in cells:
        word = cell.strip().lower()
        number = TRUTH.get(word, read_number(cell, mark)) if word else math.nan
        if number is None or (own and is_text(cell)):
            return np.array([from_cell(cell) if cell else math.nan for cell in cells], object)
        numbers.append(number)
    return np.array(numbers, np.float64)
