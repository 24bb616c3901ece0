"""Finds episode files and reads one: ours, Stable-Baselines3's or OpenAI Baselines'."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.results import UNKNOWN_GAME
from deeprl_tasks.monitor.writer import FORMAT_VERSION, GLOBAL_STEP
from deeprl_tasks.report.rows import CORE, DELIMITERS, Columns, Dialect, no_rows, read_json_rows, read_rows

# Early versions of Baselines wrote one JSON object per line.
_SUFFIXES = ("monitor.csv", "monitor.json")
# How far down the column names may stand, below a title that someone added.
_MOST_HEADER_LINES = 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_UNSURE_AT_THE_END = bytes([0, 0x1A, *range(0x80, 0x100)])
# The column names as `EpisodeFile` writes them. A quoted name may hold a line break.
_OWN_NAMES = re.compile(rb'r,l,t(?:,(?:"[^"]*")+|,[^",\r\n]+)*\r?\n')
_SB3_NAME = re.compile(r"(\d+\.)?monitor\.csv")
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r|\Z)")


class Resumes(NamedTuple):
    """A file goes on after the first ``rows`` of ``file``, from ``t`` seconds after that one's start."""

    file: str
    rows: int
    t: float
    #: The start of ``file``, if its name is not random and so may since have become another run's.
    t_start: float | None = None


@dataclass(frozen=True)
class Log:
    """One episode file. ``times`` count from ``t_start``, which is None if the file has lost it."""

    path: Path
    game: str
    t_start: float | None
    resumes: Resumes | None
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    times: NDArray[np.float64]
    columns: Columns
    #: The run's steps where the file begins, at each row, and where it ends.
    first_step: int
    steps: NDArray[np.int64]
    last_step: int
    #: Whether a pool has counted these. If not, they are the steps of the file's finished episodes.
    has_steps: bool
    #: Whether it holds the episodes of ``evaluate``, and then the name of the file whose clock it shares.
    evaluation: bool = False
    beside: str = ""
    #: Whether another library's monitor counted the episodes.
    foreign: bool = False
    #: From ``unbroken_run``: a name that all files of its run share, and when it begins in the folder's time.
    chain: str = ""
    start: float = 0.0

    @property
    def has_played(self) -> bool:
        return bool(len(self.returns)) or self.last_step > self.first_step


def episode_files(folder: Path) -> list[Path]:
    named = (folder / name for name in sorted(os.listdir(folder)) if _is_episode_file(name))
    return [path for path in named if not path.is_dir()]


def folders_with_logs(root: Path) -> Iterator[Path]:
    """``root`` and the folders below it, linked ones too, as far as they hold episode files."""
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        visible = (name for name in subfolders if not name.startswith("."))
        # Real folders first, so that a run keeps its name beside a link such as `latest`.
        subfolders[:] = sorted(visible, key=lambda name: (Path(folder, name).is_symlink(), name))
        if any(map(_is_episode_file, files)):
            yield Path(folder)


def _is_episode_file(name: str) -> bool:
    # macOS and Excel leave companions with these prefixes.
    return name.lower().endswith(_SUFFIXES) and not name.startswith((".", "~$"))


def read_log(path: Path) -> Log:
    """Read one file. What cannot be read is a ``ValueError`` that names the file and the cause."""
    try:
        header, columns = _parse(path, as_utf8(path.read_bytes()))
        t_start, resumes = _start_in(header), _resumes_in(header)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    if (np.diff(columns["t"]) < 0).any():
        notice(
            f"The times in {path} go backwards: its rows were sorted, or a second run was appended. "
            "They are read in the order of their times."
        )
        order = np.argsort(columns["t"], kind="stable")
        columns = {name: values[order] for name, values in columns.items()}
    returns, lengths, times = (columns.pop(name) for name in CORE)
    # Stable-Baselines3 writes "None" for an env that has no id.
    game = UNKNOWN_GAME if header.get("env_id") in (None, "None", "") else str(header["env_id"])
    # Pools once wrote the file of Stable-Baselines3's monitor in our format, under that monitor's name.
    foreign = "format" not in header or bool(_SB3_NAME.fullmatch(path.name))
    marks = header.get("evaluation") is True, str(header.get("beside", "")), foreign
    lengths = lengths.astype(np.int64)
    steps = _steps_in(header, columns, lengths)
    return Log(path, game, t_start, resumes, returns, lengths, times, columns, *steps, *marks)


def _steps_in(header: dict[str, Any], columns: Columns, lengths: Any) -> tuple[int, Any, int, bool]:
    """The fields of a ``Log`` about steps. Their column is taken out of ``columns``."""
    first, last = (
        int(header[key]) if _is_number(header.get(key)) else None for key in ("first_step", "last_step")
    )
    names = [name for name in columns if name.lower().replace(" ", "_") == GLOBAL_STEP]
    steps = columns.pop(names[-1]) if names and first is not None else None
    # Someone may have deleted the column, or added rows that lack it.
    is_whole = steps is not None and steps.dtype != object and np.isfinite(steps).all()
    steps = steps.astype(np.int64) if steps is not None and is_whole else (first or 0) + np.cumsum(lengths)
    return first or 0, steps, int(steps.max(initial=last or first or 0)), first is not None


def as_utf8(data: bytes) -> bytes:
    """The contents of a text file in any of the usual encodings, as UTF-8 without a BOM."""
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("it is a spreadsheet's own file or an archive. Save it as CSV.")
    # The end of a torn row may be half a character, which would rule out the file's true encoding.
    # The length stays even for UTF-16.
    intact = data[: len(data.rstrip(_UNSURE_AT_THE_END)) // 2 * 2]
    # An empty sample turns off the scoring, which is meant for prose and takes some UTF-8 for Windows-1252.
    # The first of the encodings that can decode the file then wins.
    found = charset_normalizer.from_bytes(
        intact, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if found is None:
        raise ValueError("expected text with a line of column names, but found other data.")
    # A machine that lost power may leave zeros at the end of a file.
    return data.decode(found.encoding, "replace").removeprefix("\ufeff").rstrip("\0\x1a").encode()


def _parse(path: Path, data: bytes) -> tuple[dict[str, Any], Columns]:
    header: dict[str, Any] = {}
    unexpected, header_is_cells = None, False
    for number, match in zip(range(1, _MOST_HEADER_LINES + 1), _LINE.finditer(data), strict=False):
        line = match[1].decode().strip()
        if "format" in header and not header_is_cells and (own := _OWN_NAMES.match(data, match.start())):
            return header, _read_own_rows(path, own, number)
        if dialect := _dialect_in(line, number, header_is_cells):
            return header, read_rows(path, data[match.end() :], dialect)
        if not match[2] and unexpected is None and (line.startswith("#") or "r,l,t".startswith(line)):
            return header, no_rows()  # the writer has not got further yet
        if re.match(r"""["']?#?\s*\{""", line) and not header:
            header, header_is_cells = _header_in(line), not line.endswith("}")
            _check_version(header)
            if line.startswith("{") and path.suffix == ".json":
                return header, read_json_rows(path, data[match.end() :])
        elif unexpected is None and line.strip(DELIMITERS):
            unexpected = f"line {number} is {line[:60]!r}"
    raise ValueError(f"expected a line with the column names r, l and t, but {unexpected or 'found none'}.")


def _read_own_rows(path: Path, names: re.Match[bytes], number: int) -> Columns:
    cells = next(csv.reader([names[0].decode()]))
    dialect = Dialect(cells, ",", number + names[0].count(b"\n"), spaced=False, resaved=False, own=True)
    return read_rows(path, names.string[names.end() :], dialect)


def _dialect_in(line: str, number: int, header_is_cells: bool) -> Dialect | None:
    for delimiter in DELIMITERS:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        names = [
            cell.lower() if cell.lower() in CORE and cell.lower() not in cells else cell for cell in cells
        ]
        if set(CORE) <= set(names):
            resaved = header_is_cells or delimiter != ","
            return Dialect(names, delimiter, number + 1, spaced=f"{delimiter} " in line, resaved=resaved)
    return None


def _header_in(line: str) -> dict[str, Any]:
    # A spreadsheet splits the line into cells at its commas, quotes them, and pads it with empty ones.
    rejoined = (",".join(next(csv.reader([line], delimiter=delimiter))) for delimiter in DELIMITERS)
    for text in (line, *rejoined):
        try:
            return dict(json.loads(text[text.index("{") : text.rindex("}") + 1]))
        except ValueError:
            continue
    raise ValueError(f"expected # and a JSON object as its header, but found {line[:200]!r}.")


def _check_version(header: dict[str, Any]) -> None:
    version = header.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, and this deeprl_tasks reads up to {FORMAT_VERSION}. Upgrade it."
        )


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
