"""Writes episode files in the format that Stable-Baselines3 reads."""

import csv
import functools
import io
import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from deeprl_tasks.monitor.cells import to_cell

LogDir: TypeAlias = str | os.PathLike[str] | None

SUFFIX = ".monitor.csv"
FORMAT_VERSION = 1


def safe_name(name: object) -> str:
    """``name`` with everything replaced that a file system or a shell could misread."""
    return re.sub(r"[^\w.+-]+", "-", str(name)).strip(".-")[:60] or "task"


def log_folder(log_dir: LogDir) -> str | None:
    """``log_dir`` as a path that means the same after a change of the working directory."""
    return None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir))


class FileEnd(NamedTuple):
    """Where a file's whole rows end. It is one value, so that no interrupt can change half of it."""

    rows: int
    size: int


class EpisodeFile:
    """One new episode file, with a random name.

    Rows reach the operating system before ``write`` returns, so they outlive a killed process.
    No descriptor stays open between writes, so there can be any number of these.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        env_id: str,
        keywords: Sequence[str] = (),
        resumes: Mapping[str, Any] | None = None,
        *,
        beside: "EpisodeFile | None" = None,
    ) -> None:
        self.t_start: float = beside.t_start if beside else time.time()
        self.clock_start: float = beside.clock_start if beside else time.monotonic()
        self.env_id, self.keywords = env_id, keywords
        header: dict[str, Any] = {"t_start": self.t_start, "env_id": env_id, "format": FORMAT_VERSION}
        if resumes:
            header["resumes"] = resumes
        if beside:
            header.update(evaluation=True, beside=beside.path.name)
        name = f"{safe_name(env_id)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}{SUFFIX}"
        self.path: Path = Path(folder).expanduser().absolute() / name
        self._header = json.dumps(header)
        self.end = FileEnd(0, 0)
        self._may_be_torn = False
        self._create()

    @property
    def rows(self) -> int:
        return self.end.rows

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.clock_start

    @property
    def _head(self) -> bytes:
        columns = _csv_lines([["r", "l", "t", *map(to_cell, self.keywords)]])
        return f"#{self._header}\n{columns}".encode(errors="backslashreplace")

    def add_columns(self, keywords: Sequence[str]) -> None:
        """Add the columns that the first episode shows to be needed. A file with rows keeps those it has."""
        if not self.rows and (new := [keyword for keyword in keywords if keyword not in self.keywords]):
            self.keywords, self._has_header = (
                [*self.keywords, *new],
                False,
            )  # the next write replaces the file

    @functools.cached_property
    def for_evaluation(self) -> "EpisodeFile":
        """The file for the episodes of ``evaluate``. It is created on first use, and shares this clock."""
        return EpisodeFile(self.path.parent, self.env_id, self.keywords, beside=self)

    def write(
        self, returns: Sequence[float], lengths: Sequence[int], extras: Sequence[Sequence[Any]] = ()
    ) -> None:
        """Append one row per episode, or none if this raises. ``extras`` has each one's keyword values."""
        now = f"{self.elapsed:.6f}"
        if extras:
            text = _csv_lines(
                [f"{total:.6f}", length, now, *map(to_cell, values)]
                for total, length, values in zip(returns, lengths, extras, strict=True)
            )
        else:
            text = "".join(map(f"%.6f,%d,{now}\n".__mod__, zip(returns, lengths, strict=True)))
        if not self._has_header:
            self._create()
        data, before = text.encode(errors="backslashreplace"), self.end
        try:
            self._append(data)
            self.end = FileEnd(before.rows + len(returns), before.size + len(data))
            self._may_be_torn = False
        except BaseException as error:
            self.roll_back(before)
            if isinstance(error, OSError):
                error.filename = str(self.path)
                error.add_note("No part of the episode was logged. Make the file writable, or free space.")
            raise

    def roll_back(self, end: FileEnd) -> None:
        """Remove what was written since ``self.end`` was ``end``. If that fails, the next write does it."""
        self._may_be_torn, self.end = True, end if end.rows else FileEnd(0, len(self._head))
        with suppress(OSError):
            self._trim()

    def _trim(self) -> None:
        if self._has_header and os.path.getsize(self.path) > self.end.size:
            os.truncate(self.path, self.end.size)

    def _append(self, data: bytes) -> None:
        if self._may_be_torn:
            self._trim()
        self._may_be_torn = True
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)

    def _create(self) -> None:
        # Readers fail on an empty file, so it gets its name only once it has a header.
        draft = self.path.with_suffix(".new")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._head)
            draft.replace(self.path)
            self.end, self._has_header = FileEnd(0, len(self._head)), True
        except OSError as error:
            problem = f"Cannot write episode files to {self.path.parent} ({error.strerror})"
            raise OSError(error.errno, f"{problem}. Give log_dir a folder that you can write to.") from error
        finally:
            with suppress(OSError):
                draft.unlink()


def _csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    lines = []
    for row in rows:
        # The csv module quotes both kinds of line break only if its own line ending is "\r\n".
        line = io.StringIO()
        csv.writer(line).writerow(row)
        lines.append(line.getvalue()[:-2] + "\n")
    return "".join(lines)
