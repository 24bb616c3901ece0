"""Reads one episode file: ours, Stable-Baselines3's or OpenAI Baselines'.

Rows as programs write them go through pandas' parser. If that fails, they are read one by one, which
makes sense of what a spreadsheet has done to them or names the line that is wrong.
"""

import csv
import io
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.cells import TRUTH, from_cell, is_text
from deeprl_tasks.monitor.results import UNKNOWN_GAME, Results
from deeprl_tasks.monitor.writer import FORMAT_VERSION, GLOBAL_STEP
from deeprl_tasks.report import spreadsheets
from deeprl_tasks.report.spreadsheets import DELIMITERS, Table, decimal_mark, read_number

Columns: TypeAlias = dict[str, NDArray[Any]]

# The columns that every file has, and what they hold.
_CORE = {"r": "a return", "l": "a whole number of steps", "t": "a time in seconds"}
# The column names as `EpisodeFile` writes them. A quoted name may hold a line break.
_OWN_NAMES = re.compile(rb'r,l,t(?:,(?:"[^"]*")+|,[^",\r\n]+)*\r?\n')
# One row, with line breaks allowed inside quotes. Early Pythons 3.11 match a possessive group wrongly.
_OWN_ROW = re.compile(rb'(?>[^"\n]+|(?<=[,"])"[^"]*"|(?<![,"])")*\n')
_SB3_NAME = re.compile(r"(\d+\.)?monitor\.csv")


class Resumes(NamedTuple):
    """A file goes on after the first ``rows`` of ``file``, from ``t`` seconds after that one's start."""

    file: str
    rows: int
    t: float
    #: The start of ``file``, if its name is not random and so may since have become another run's.
    t_start: float | None = None


@dataclass(frozen=True)
class Log:
    """One episode file. Its times count from ``t_start``, which is None if the file has lost it."""

    path: Path
    game: str
    episodes: Results
    t_start: float | None
    resumes: Resumes | None
    #: The run's steps where the file begins and where it ends.
    first_step: int
    last_step: int
    #: Whether a pool has counted the steps. If not, they are those of the file's finished episodes.
    has_steps: bool
    #: Whether it holds the episodes of ``evaluate``, and then the name of the file whose clock it shares.
    evaluation: bool
    beside: str
    #: Whether another library's monitor counted the episodes.
    foreign: bool
    #: From ``unbroken_run``: a name that all files of its run share, and when it begins in the folder's time.
    chain: str = ""
    start: float = 0.0

    @property
    def has_played(self) -> bool:
        return bool(self.episodes) or self.last_step > self.first_step


def read_log(path: Path) -> Log:
    """What cannot be read is a ``ValueError`` that names the file and the cause."""
    with spreadsheets.reading(path) as data:
        header, columns = _parse(path, data)
        t_start, resumes = _start_in(header), _resumes_in(header)
    if (np.diff(columns["t"]) < 0).any():
        notice(
            f"The times in {path} go backwards: its rows were sorted, or a second run was appended. "
            "They are read in the order of their times."
        )
        order = np.argsort(columns["t"], kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
    returns, lengths, times = map(columns.pop, _CORE)
    # Stable-Baselines3 writes "None" for an env that has no id.
    game = UNKNOWN_GAME if header.get("env_id") in (None, "None", "") else str(header["env_id"])
    has_steps = _is_number(header.get("first_step"))
    first, last = (
        int(header[key]) if _is_number(header.get(key)) else 0 for key in ("first_step", "last_step")
    )
    named = [name for name in columns if name.lower().replace(" ", "_") == GLOBAL_STEP]
    steps = columns.pop(named[-1]) if named and has_steps else None
    # Someone may have deleted the column, or added rows that lack it.
    if steps is None or steps.dtype == object or not np.isfinite(steps).all():
        steps = first + np.cumsum(lengths)
    episodes = Results(returns, lengths, times, game, columns, steps)
    last = int(steps.max(initial=last or first))
    # Pools once wrote the file of Stable-Baselines3's monitor in our format, under that monitor's name.
    foreign = "format" not in header or bool(_SB3_NAME.fullmatch(path.name))
    evaluation, beside = header.get("evaluation") is True, str(header.get("beside", ""))
    return Log(path, game, episodes, t_start, resumes, first, last, has_steps, evaluation, beside, foreign)


def _parse(path: Path, data: bytes) -> tuple[dict[str, Any], Columns]:
    header: dict[str, Any] = {}
    unexpected, header_is_cells = None, False
    for number, match in spreadsheets.top_lines(data):
        line = match[1].decode().strip()
        if "format" in header and not header_is_cells and (own := _OWN_NAMES.match(data, match.start())):
            names, first_line = next(csv.reader([own[0].decode()])), number + own[0].count(b"\n")
            return header, _read_rows(path, Table(names, data[own.end() :], first_line), own=True)
        if table := spreadsheets.table_at(number, match, set(_CORE).issubset):
            lower = {name.upper(): name for name in _CORE if name not in table.names}
            table = table._replace(names=[lower.get(name, name) for name in table.names])
            return header, _read_rows(path, table, resaved=header_is_cells or table.delimiter != ",")
        if not match[2] and unexpected is None and (line.startswith("#") or "r,l,t".startswith(line)):
            return header, dict.fromkeys(_CORE, np.empty(0))  # the writer has not got further yet
        if re.match(r"""["']?#?\s*\{""", line) and not header:
            header, header_is_cells = _header_in(line), not line.endswith("}")
            if line.startswith("{") and path.suffix == ".json":
                return header, _read_json_rows(path, data[match.end() :])
        elif unexpected is None and line.strip(DELIMITERS):
            unexpected = f"line {number} is {line[:60]!r}"
    raise ValueError(f"expected a line with the column names r, l and t, but {unexpected or 'found none'}.")


def _header_in(line: str) -> dict[str, Any]:
    # A spreadsheet splits the line into cells at its commas, quotes them, and pads it with empty ones.
    rejoined = (",".join(next(csv.reader([line], delimiter=delimiter))) for delimiter in DELIMITERS)
    for text in (line, *rejoined):
        with suppress(ValueError):
            header: dict[str, Any] = json.loads(text[text.index("{") : text.rindex("}") + 1])
            break
    else:
        raise ValueError(f"expected # and a JSON object as its header, but found {line[:200]!r}.")
    if isinstance(version := header.get("format"), int) and version > FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, and this deeprl_tasks reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return header


def _start_in(header: dict[Any, Any]) -> float | None:
    t_start = header.get("t_start")
    if t_start is not None and not _is_number(t_start):
        raise ValueError(f"expected seconds since 1970 as t_start, but found {t_start!r}.")
    return t_start


def _resumes_in(header: dict[str, Any]) -> Resumes | None:
    match header.get("resumes"):
        case None:
            return None
        case {"file": str(file), "rows": int(rows), "t": t, **rest} if rows >= 0 and _is_number(t):
            return Resumes(file, rows, t, _start_in(rest))
        case other:
            raise ValueError(f'expected a file, rows and t under "resumes", but found {other!r}.')


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_json_rows(path: Path, body: bytes) -> Columns:
    """Baselines' early files have one JSON object per episode."""
    episodes = []
    for number, line in enumerate(body.splitlines(keepends=True), 2):
        try:
            if line.strip():
                episode = json.loads(line)
                episodes.append(episode | {name: float(episode[name]) for name in _CORE})
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):
                raise ValueError(f"expected a JSON object with r, l and t in line {number}.") from None
            _notice_torn(path, number)
    names = dict.fromkeys([*_CORE, *(name for episode in episodes for name in episode)])
    return {name: _extra_column([str(episode.get(name, "")) for episode in episodes]) for name in names}


def _read_rows(path: Path, table: Table, own: bool = False, resaved: bool = False) -> Columns:
    """In a file that is still as this library wrote it, its ``own``, a cell such as "3,100" is text.

    One that a spreadsheet has ``resaved`` may end no last row, and its numbers have lost their zeros.
    """
    if repeated := next((name for name in table.names if name and table.names.count(name) > 1), None):
        raise ValueError(f"it has two columns named {repeated!r}. Rename one.")
    table = table._replace(body=_without_torn_row(path, table, own, resaved))
    if not table.body or table.body.isspace():
        return dict.fromkeys(_CORE, np.empty(0))
    columns = _read_quickly(table, own) or _read_carefully(table, own)
    return {from_cell(name): values for name, values in columns.items() if name}


def _without_torn_row(path: Path, table: Table, own: bool, resaved: bool) -> bytes:
    """A last row without a line end was cut short, or an editor has saved the file. Its last cell tells."""
    body, last_name = table.body, table.names[-1]
    end = max(body.rfind(b"\n"), body.rfind(b"\r")) + 1
    if own and b'"' in body and (end < len(body) or body.count(b'"') % 2):
        end = 0  # that line end may be inside quotes
        while row := _OWN_ROW.match(body, end):
            end = row.end()
    last = body[end:].decode()
    if not last.strip(DELIMITERS + " "):
        return body[:end]

    def precision(line: str) -> int:
        """The decimals of the time that ends a row. For any other last cell, whether it has begun."""
        cell = line.rpartition(table.delimiter)[2].strip()
        return len(cell.partition(".")[2]) if last_name == "t" else bool(cell)

    cells = next(csv.reader(io.StringIO(last, newline=""), delimiter=table.delimiter))
    cut_in_text = last.count('"') % 2 or last.endswith("\N{REPLACEMENT CHARACTER}")
    if len(cells) >= len(table.names) and not cut_in_text:
        # This library's rows end in a quote or in a time with six decimals.
        if resaved or last.endswith('"') or precision(last) >= 6:
            return body
        # Other rows have no such mark. All but their last cell are whole, so the episode counts.
        above = filter(str.strip, body[:end].decode().splitlines())
        if precision(last) >= min(map(precision, above), default=1):
            if last_name != "t":
                notice(f"The last row of {path} has no line end, so its {last_name!r} may be cut short.")
            return body
    _notice_torn(path, table.first_line + len(body[:end].splitlines()))
    return body[:end]


def _notice_torn(path: Path, line: int) -> None:
    notice(
        f"The last row of {path}, from line {line} on, is incomplete and was left out. Its run was killed, "
        "or is still going. If the row is whole, add its line end."
    )


def _read_quickly(table: Table, own: bool) -> Columns | None:
    import pandas

    # With another delimiter, "1.234" may be over a thousand. And pandas would end a cell at a zero byte.
    if table.delimiter != "," or b"\0" in table.body:
        return None
    places = dict(enumerate(table.names))
    try:
        frame = pandas.read_csv(
            io.BytesIO(table.body),
            header=None,
            skipinitialspace=table.spaced,
            dtype={place: np.float64 for place, name in places.items() if name in _CORE},
            keep_default_na=False,
            na_values={place: ["nan"] if name in _CORE else ["nan", ""] for place, name in places.items()},
            low_memory=len(places) == len(_CORE),  # in chunks, a further column could get several types
        )
        columns = {name: frame[place].to_numpy() for name, place in zip(table.names, frame, strict=True)}
    except ValueError:
        return None
    for name, values in columns.items():
        if values.dtype == object:
            codes, cells = pandas.factorize(values)
            values = _extra_column([*map(str, cells), ""], own=own)[codes]  # a missing cell has the code -1
        columns[name] = values if values.dtype == object else values.astype(np.float64, copy=False)
    return columns if all(np.all(_fits(name, columns[name])) for name in _CORE) else None


def _read_carefully(table: Table, own: bool) -> Columns:
    rows = table.rows()
    cells = {name: [row[place] for row in rows.values()] for place, name in enumerate(table.names)}
    mark = decimal_mark([*cells["t"], *cells["r"]], table.delimiter)
    # If someone has formatted the returns or times, they have formatted the other numbers too.
    own = own and not any(is_text(cell) for name in _CORE for cell in cells[name])
    columns = {name: _extra_column(column, mark, own) for name, column in cells.items() if name not in _CORE}
    for name, meaning in _CORE.items():
        values = [read_number(cell, mark) for cell in cells[name]]
        for line, cell, value in zip(rows, cells[name], values, strict=True):
            if value is None or not _fits(name, value):
                raise ValueError(
                    f"expected {meaning} in column {name} of line {line}, but found {cell!r}. "
                    "Correct or delete that line."
                )
        columns[name] = np.array(values, np.float64)
    return columns


def _fits(name: str, value: Any) -> Any:
    """Whether a number, or each in an array, can stand in the column ``name``."""
    if name == "l":
        return (value >= 0) & (value < 2**53) & (value == np.floor(value))
    return name == "r" or abs(value) < math.inf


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
