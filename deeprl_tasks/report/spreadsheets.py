"""Reads CSV as programs, people and spreadsheets save it: in any usual encoding, delimiter and numbers."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

DELIMITERS = ",;\t|"

# How far down the column names may stand, below a title that someone added.
_MOST_TOP_LINES = 20
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r|\Z)")
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_UNSURE_AT_THE_END = bytes([0, 0x1A, *range(0x80, 0x100)])
# Spaces and apostrophes between digits can only group thousands.
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_STYLES = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}


class Table(NamedTuple):
    """The names of a file's columns, and all the text below them."""

    names: list[str]
    body: bytes
    first_line: int
    delimiter: str = ","
    #: Whether a space follows each delimiter, as in a file that was typed.
    spaced: bool = False

    def rows(self) -> dict[int, list[str]]:
        """The rows that hold anything, by line number, with one cell for each column."""
        text, width, rows = io.StringIO(self.body.decode(), newline=""), len(self.names), {}
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=self.spaced)
        for row in reader:
            line = self.first_line + reader.line_num - 1
            if not "".join(row).strip():
                continue
            if row[0].startswith(("#{", "# {")) or [cell.strip() for cell in row] == self.names:
                raise ValueError(f"line {line} starts a second header. Keep each table in a file of its own.")
            # A comma inside an unquoted number would otherwise shift the cells without a sign of it.
            if "".join(row[width:]).strip():
                raise ValueError(
                    f"expected {width} cells in line {line}, but found {len(row)}: "
                    f"{self.delimiter.join(row)[:80]!r}. Correct or delete that line."
                )
            rows[line] = row + [""] * (width - len(row))
        return rows


@contextmanager
def reading(path: Path) -> Iterator[bytes]:
    """Gives the file's text as UTF-8. A ``ValueError`` in this block gains the file's name."""
    try:
        yield _as_utf8(path.read_bytes())
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _as_utf8(data: bytes) -> bytes:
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


def top_lines(data: bytes) -> Iterator[tuple[int, re.Match[bytes]]]:
    """The numbered lines that could hold the column names. Their groups are the text and the line end."""
    return zip(range(1, _MOST_TOP_LINES + 1), _LINE.finditer(data), strict=False)


def table_at(number: int, line: re.Match[bytes], fits: Callable[[set[str]], bool]) -> Table | None:
    """The table that ``line`` heads, if with some delimiter its cells in lower case are what ``fits``."""
    text = line[1].decode()
    for delimiter in DELIMITERS:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        if fits({cell.strip().lower() for cell in cells}):
            body = line.string[line.end() :].replace(b"\r\r\n", b"\n")  # Baselines' line end on Windows
            return Table(
                [cell.strip() for cell in cells], body, number + 1, delimiter, f"{delimiter} " in text
            )
    return None


def decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark of the first number that can be read in one way only."""
    for cell in map(_ungrouped, cells):
        marks = [mark for mark, style in _STYLES.items() if style.fullmatch(cell)]
        if len(marks) == 1:
            return marks[0]
    if unclear := next((cell for cell in cells if "," in cell or ("." in cell and delimiter == ";")), None):
        raise ValueError(
            f"{unclear!r} could have decimals or thousands. Save the file with commas between cells, "
            "decimal points and no thousands separators."
        )
    return "."


def read_number(cell: str, mark: str) -> float | None:
    """The number in a cell whose decimal mark is ``mark``, or None if there is none."""
    text = _ungrouped(cell)
    if _STYLES[mark].fullmatch(text) or text.lower().lstrip("+-") in ("nan", "inf"):
        with suppress(ValueError):  # the styles also match text without a digit
            return float(text.replace("," if mark == "." else ".", "").replace(mark, "."))
    return None


def _ungrouped(cell: str) -> str:
    return _GROUPING.sub("", cell.strip()).replace("\u2212", "-")
