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
_NEXT_ROW = re.compile(rb"\n-?\d+\.\d+,\d+,")
_STYLES = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}


class Layout(NamedTuple):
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


def read_rows(path: Path, body: bytes, layout: Layout) -> Columns:
    """The columns in ``body``, which is all that follows the line of column names."""
    named = [name for name in layout.names if name]
    if repeated := next((name for name in named if named.count(name) > 1), None):
        raise ValueError(f"it has two columns named {repeated!r}. Rename one.")
    body = _without_torn_row(path, body, layout)
    if not body or body.isspace():
        return no_rows()
    columns = _read_quickly(body, layout) or _read_carefully(body, layout)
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
            _notice_torn(path)
    names = dict.fromkeys([*CORE, *(name for episode in episodes for name in episode)])
    return {name: _extra_column([str(episode.get(name, "")) for episode in episodes]) for name in names}


def _without_torn_row(path: Path, body: bytes, layout: Layout) -> bytes:
    """Every writer ends its rows, so a last one without an end was cut short, or saved by an editor."""
    ends_outside_quotes = b'"' not in body or (body.endswith(b"\n") and not body.count(b'"') % 2)
    if layout.own and not ends_outside_quotes:
        end = 0
        while whole := _OWN_ROW.match(body, end):
            end = whole.end()
        rest = body[end:]
        # Cut after a line break inside quotes. If rows follow, it is an error for the parser to report.
        if (b"\n" in rest or b"\r" in rest) and not _NEXT_ROW.search(rest):
            _notice_torn(path)
            return body[:end]
    if not body or body.endswith((b"\n", b"\r")):
        return body
    start = max(body.rfind(b"\n"), body.rfind(b"\r")) + 1
    last_line = body[start:].decode()
    if not last_line.strip(DELIMITERS + " "):
        return body[:start]
    lines_above = body[max(start - 4096, 0) : start].decode(errors="ignore").splitlines()[-20:]
    *above, last = (
        next(csv.reader([line], delimiter=layout.delimiter)) for line in [*lines_above, last_line]
    )
    above = [row for row in above if len(row) == len(layout.names)]
    cut_in_text = last_line.count('"') % 2 or last_line.endswith("\N{REPLACEMENT CHARACTER}")
    if cut_in_text or len(last) < len(layout.names) or _looks_cut(last, above, layout):
        _notice_torn(path)
        return body[:start]
    if layout.names[-1] not in ("t", "") and not layout.resaved:
        notice(f"The last row of {path} has no line end, so its {layout.names[-1]!r} may be cut short.")
    return body


def _looks_cut(last: list[str], above: list[list[str]], layout: Layout) -> bool:
    """Whether the last cell has fewer digits than any of those above it, before or after the point."""

    def digits(row: list[str]) -> tuple[int, int]:
        whole, _, fraction = row[-1].strip().replace(",", ".").partition(".")
        return len(whole), len(fraction)

    if layout.names[-1] != "t" or layout.resaved:
        return not last[-1] and all(row[-1] for row in above)
    whole, fraction = digits(last)
    if not above:
        return not fraction
    return whole < digits(above[-1])[0] or fraction < min(digits(row)[1] for row in above)


def _notice_torn(path: Path) -> None:
    notice(f"The last row of {path} is incomplete and was left out. Its run was killed, or is still going.")


def _read_quickly(body: bytes, layout: Layout) -> Columns | None:
    import pandas

    core = [layout.names.index(name) for name in CORE]
    extra = [index for index in range(len(layout.names)) if index not in core]
    if layout.delimiter != ",":
        return None  # a spreadsheet's, in which "1.234" may be over a thousand
    if extra and b"\0" in body:
        return None  # pandas would end a cell there
    try:
        frame = pandas.read_csv(
            io.BytesIO(body),
            header=None,
            skipinitialspace=layout.spaced,
            dtype=dict.fromkeys(core, np.float64),
            keep_default_na=False,
            na_values={core[0]: ["nan"]} | {index: ["", "nan"] for index in extra},
            low_memory=not extra,  # in chunks, one column could get several types
        )
    except ValueError:
        return None
    if frame.shape[1] != len(layout.names):
        return None
    columns = {name: frame[index].to_numpy() for index, name in enumerate(layout.names)}
    if not all(np.all(_fits(name, columns[name])) for name in CORE):
        return None
    for name in (layout.names[index] for index in extra):
        if columns[name].dtype == object:
            codes, cells = pandas.factorize(columns[name])
            # A missing cell has the code -1.
            columns[name] = _extra_column([*map(str, cells), ""], own=layout.own)[codes]
        else:
            columns[name] = columns[name].astype(np.float64)
    return columns


def _fits(name: str, value: Any) -> Any:
    """Whether a number, or each in an array, can stand in the column ``name``."""
    if name == "l":
        return (value >= 0) & (value < 2**53) & (value == np.floor(value))
    return name == "r" or abs(value) < math.inf


def _read_carefully(body: bytes, layout: Layout) -> Columns:
    rows = _numbered_rows(body, layout)
    cells = {name: [row[index] for row in rows.values()] for index, name in enumerate(layout.names)}
    mark = decimal_mark([*cells["t"], *cells["r"]], layout.delimiter)
    # If someone has formatted the returns or times, they have formatted the other numbers too.
    own = layout.own and not any(is_text(cell) for name in CORE for cell in cells[name])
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


def _numbered_rows(body: bytes, layout: Layout) -> dict[int, list[str]]:
    """The rows that hold anything, by line number, with one cell for each column."""
    # Baselines on Windows ends its rows with "\r\r\n".
    text = io.StringIO(body.decode() if layout.own else body.decode().replace("\r\r\n", "\n"), newline="")
    reader = csv.reader(text, delimiter=layout.delimiter, skipinitialspace=layout.spaced)
    width, rows = len(layout.names), {}
    for row in reader:
        line = layout.first_line + reader.line_num - 1
        if not "".join(row).strip():
            continue
        if "t_start" in row[0] or [cell.strip() for cell in row] == layout.names:
            raise ValueError(f"line {line} starts a second header. Keep each log in a file of its own.")
        if "".join(row[width:]).strip():
            raise ValueError(
                f"expected {width} cells in line {line}, but found {len(row)}: "
                f"{layout.delimiter.join(row)[:80]!r}. Correct or delete that line."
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
