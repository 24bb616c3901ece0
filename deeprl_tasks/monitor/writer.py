"""Writes episode files in the format that Stable-Baselines3 reads."""

import csv
import io
import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

LogDir: TypeAlias = str | os.PathLike[str] | None

SUFFIX = ".monitor.csv"
FORMAT_VERSION = 1

# A spreadsheet runs a cell that starts with one of these. A leading apostrophe keeps it text.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def safe_name(name: object) -> str:
    """``name`` with everything replaced that a file system or a shell could misread."""
    return re.sub(r"[^\w.+-]+", "-", str(name)).strip(".-")[:60] or "task"


def text_cell(value: Any) -> Any:
    """``value`` as a CSV cell that no spreadsheet will take for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def plain_text(cell: str) -> str:
    """The text that ``text_cell`` was given."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


class EpisodeFile:
    """One new episode file.

    Rows reach the operating system before ``write`` returns, so they outlive a killed process.
    No descriptor stays open between writes, so there can be any number of these.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        env_id: str,
        keywords: Sequence[str] = (),
        resumes: Mapping[str, Any] | None = None,
    ) -> None:
        self.t_start = time.time()
        self.rows = 0
        self._clock_start = time.monotonic()
        header: dict[str, Any] = {"t_start": self.t_start, "env_id": env_id, "format": FORMAT_VERSION}
        if resumes:
            header["resumes"] = resumes
        directory = Path(folder).expanduser().absolute()
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.t_start))
        self.path = directory / f"{safe_name(env_id)}-{stamp}-{os.urandom(6).hex()}{SUFFIX}"
        columns = _csv_lines([["r", "l", "t", *map(text_cell, keywords)]])
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # Readers choke on an empty file, so it gets its name only once it has a header.
            draft = self.path.with_suffix(".new")
            draft.write_bytes(f"#{json.dumps(header)}\n{columns}".encode())
            draft.rename(self.path)
        except OSError as error:
            problem = f"Cannot write episode files to {directory} ({error.strerror})"
            raise OSError(error.errno, f"{problem}. Give log_dir a folder that you can write to.") from error

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._clock_start

    def write(
        self, returns: Sequence[float], lengths: Sequence[int], extras: Sequence[Sequence[Any]] = ()
    ) -> None:
        """Append one row per episode. ``extras`` has, for each, the values of the keyword columns."""
        now = f"{self.elapsed:.6f}"
        if extras:
            text = _csv_lines(
                [f"{total:.6f}", length, now, *map(text_cell, cells)]
                for total, length, cells in zip(returns, lengths, extras, strict=True)
            )
        else:
            text = "".join(map(f"%.6f,%d,{now}\n".__mod__, zip(returns, lengths, strict=True)))
        data = text.encode(errors="backslashreplace")
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)
        self.rows += len(returns)


def _csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    lines = []
    for row in rows:
        # Only with its own "\r\n" ending does the csv module quote both kinds of line break.
        line = io.StringIO()
        csv.writer(line).writerow(row)
        lines.append(line.getvalue()[:-2] + "\n")
    return "".join(lines)
