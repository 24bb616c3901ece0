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

from deeprl_tasks.common.files import replace_file
from deeprl_tasks.monitor.cells import to_cell

LogDir: TypeAlias = str | os.PathLike[str] | None

SUFFIX = ".monitor.csv"
FORMAT_VERSION = 1
#: The columns that follow the keywords: in a file for evaluations, and in a pool's file.
EVALUATION_START, GLOBAL_STEP = "evaluation_start", "global_step"
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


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


class EvaluationSwitch:
    """For the owner of episode files: whether its episodes are those of ``evaluate``."""

    #: When the evaluation under way began, in seconds since 1970. That tells it from the others.
    evaluation_start: float | None = None

    @property
    def evaluating(self) -> bool:
        return self.evaluation_start is not None

    @evaluating.setter
    def evaluating(self, value: bool) -> None:
        self.evaluation_start = (self.evaluation_start or time.time()) if value else None


class EpisodeFile:
    """One new episode file, with a random name. If ``lazy``, it is created by its first row.

    Rows reach the operating system before ``write`` returns, so they outlive a killed process.
    No descriptor stays open between writes, so there can be any number of these.
    With a ``first_step``, each row has the step at which it was delivered.
    A cell after the time that ends a row is quoted, so that a reader can see that the row is whole.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        env_id: str,
        keywords: Sequence[str] = (),
        resumes: Mapping[str, Any] | None = None,
        *,
        first_step: int | None = None,
        beside: "EpisodeFile | None" = None,
        lazy: bool = False,
    ) -> None:
        self.t_start: float = beside.t_start if beside else time.time()
        self.clock_start: float = beside.clock_start if beside else time.monotonic()
        self.env_id, self.keywords, self.first_step = env_id, keywords, first_step
        self._own_columns = [EVALUATION_START] * bool(beside) + [GLOBAL_STEP] * (first_step is not None)
        self._evaluation_start: list[float] = []
        header: dict[str, Any] = {"t_start": self.t_start, "env_id": env_id, "format": FORMAT_VERSION}
        if resumes:
            header["resumes"] = resumes
        if beside:
            header.update(evaluation=True, beside=beside.path.name)
        if first_step is not None:
            header["first_step"] = first_step
        name = f"{safe_name(env_id)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}{SUFFIX}"
        self.path: Path = Path(folder).expanduser().absolute() / name
        self._header = json.dumps(header)
        if first_step is not None and not beside:
            self._header = f"{self._header[:-1]}, {_last_step('null')}"
        self.end = FileEnd(0, 0)
        self._may_be_torn = self._has_header = False
        if not lazy:
            self._create()

    @property
    def rows(self) -> int:
        return self.end.rows

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.clock_start

    @property
    def _head(self) -> bytes:
        names = (f"info.{name}" if name in self._own_columns else name for name in self.keywords)
        columns = _csv_line(["r", "l", "t", *map(to_cell, names), *self._own_columns]) + "\n"
        return f"#{self._header}\n{columns}".encode(errors="backslashreplace")

    def add_columns(self, keywords: Sequence[str]) -> None:
        """Add the columns that the first episode shows to be needed. A file with rows keeps those it has."""
        if not self.rows and (new := [keyword for keyword in keywords if keyword not in self.keywords]):
            # The next write replaces the file.
            self.keywords, self._has_header = [*self.keywords, *new], False

    def for_evaluation(self, start: float) -> "EpisodeFile":
        """The file for the episodes of ``evaluate``. It is created on first use, and shares this clock."""
        self._evaluations._evaluation_start = [start]  # noqa: SLF001
        return self._evaluations

    @functools.cached_property
    def _evaluations(self) -> "EpisodeFile":
        folder = self.path.parent
        return EpisodeFile(folder, self.env_id, self.keywords, first_step=self.first_step, beside=self)

    def write(
        self,
        returns: Sequence[float],
        lengths: Sequence[int],
        extras: Sequence[Sequence[Any]] = (),
        steps: int | Sequence[int] | None = None,
    ) -> None:
        """Append one row per episode, or none if this raises. ``extras`` has each one's keyword values."""
        now = f"{self.elapsed:.6f}"
        if self.keywords or self._evaluation_start:
            each = [steps] * len(returns) if steps is None or isinstance(steps, int) else steps
            rows = zip(returns, lengths, extras or [()] * len(returns), each, strict=True)
            text = "".join(
                _row([f"{total:.6f}", length, now, *map(to_cell, values), *self._evaluation_start], step)
                for total, length, values, step in rows
            )
        elif steps is None or isinstance(steps, int):
            end = "" if steps is None else f',"{steps}"'
            text = "".join(map(f"%.6f,%d,{now}{end}\n".__mod__, zip(returns, lengths, strict=True)))
        else:
            text = "".join(map(f'%.6f,%d,{now},"%d"\n'.__mod__, zip(returns, lengths, steps, strict=True)))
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

    def record_last_step(self, step: int) -> None:
        """Write ``step`` into the gap in the header, unless the file has been removed or edited."""
        header = f"#{self._header}".encode()
        with suppress(OSError), self.path.open("r+b") as file:
            if file.read(len(header)) == header:
                file.seek(len(header) - len(_last_step(step)))
                file.write(_last_step(step).encode())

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
        descriptor = os.open(str(self.path), _APPEND)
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
            replace_file(draft, self.path)
            self.end, self._has_header = FileEnd(0, len(self._head)), True
        except OSError as error:
            problem = f"Cannot write episode files to {self.path.parent} ({error.strerror})"
            raise OSError(error.errno, f"{problem}. Give log_dir a folder that you can write to.") from error
        finally:
            with suppress(OSError):
                draft.unlink()


def _last_step(step: int | str) -> str:
    """The end of a header. Its width is fixed, so that it can be overwritten."""
    return f'"last_step": {step:<16}}}'


def _row(cells: list[Any], step: int | None) -> str:
    *others, last = cells if step is None else [*cells, step]
    return f"{_csv_line(others)},{_csv_line([last], csv.QUOTE_ALL)}\n"


def _csv_line(cells: Iterable[Any], quoting: Any = csv.QUOTE_MINIMAL) -> str:
    # The csv module quotes both kinds of line break only if its own line ending is "\r\n".
    line = io.StringIO()
    csv.writer(line, quoting=quoting).writerow(cells)
    return line.getvalue()[:-2]
