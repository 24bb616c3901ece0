"""What the commands share: ``NAME key=value`` arguments, ``--json`` and the progress display."""

import ast
import ctypes
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from deeprl_tasks.common.json_values import plain
from deeprl_tasks.errors import MissingDependency, TaskError, UnknownTask
from deeprl_tasks.testing.reports import traced

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SECONDS_BETWEEN_LINES = 5.0

#: Gives a command the parameter ``as_json``.
json_option = click.option("--json", "as_json", is_flag=True, help="Put only JSON on stdout.")


def split_arguments(arguments: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """``NAME... key=value...`` as the names and the task options."""
    names: list[str] = []
    options: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            names.append(argument)
        elif not key.isidentifier():
            raise click.UsageError(f"Expected key=value, such as frame_skip=4, but found {argument!r}.")
        elif key in options:
            raise click.UsageError(f"The option {key} is given twice. Keep one.")
        else:
            options[key] = _typed(text)
    return names, options


def one_task(arguments: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """``NAME key=value...`` as the name and the task options."""
    names, options = split_arguments(arguments)
    if len(names) != 1:
        found = ", ".join(map(repr, names)) or "none"
        raise click.UsageError(f"Expected one task name, such as CartPole-v1, but found {found}.")
    return names[0], options


def _typed(text: str) -> Any:
    """The Python literal that ``text`` spells, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if "#" in text and text[0] not in "'\"[({":  # Python would drop the rest as a comment
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # the parser warns of text such as "1or"
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


@contextmanager
def building(name: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Report a wrong name or option as wrong usage, and any other failure to build as a failed job."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, TaskError) else error
        if isinstance(cause, UnknownTask):
            raise click.UsageError(str(cause)) from error
        if isinstance(cause, TypeError | ValueError) and options:
            raise click.UsageError(f"Cannot build {name} with these options: {cause}") from error
        if isinstance(cause, MissingDependency):
            raise click.ClickException(f"Cannot build {name}. {cause}") from error
        if isinstance(error, TaskError | OSError):
            raise
        raise click.ClickException(f"Building {name} raised {traced(error)}") from error


def print_json(report: Any) -> None:
    """Print ``report`` as strict JSON. Numpy values become plain ones, and NaN and infinity null."""
    click.echo(json.dumps(plain(report), indent=2, default=str))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send to stderr what Python, C code or a subprocess prints in this block, so that reports stay clean."""
    _flush_stdout()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush_stdout()
        os.dup2(kept, 1)
        os.close(kept)


def _flush_stdout() -> None:
    sys.stdout.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)


@contextmanager
def progress(title: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Show progress on stderr: a bar on a terminal, else a line every few seconds.

    Yields ``update(done, note="")``, which is cheap enough to call in every step. Only that call draws,
    so no thread disturbs a timing or a fork.
    """
    on_terminal = sys.stderr.isatty()
    interval = 0.1 if on_terminal else _SECONDS_BETWEEN_LINES
    due = time.monotonic() + interval

    with (_bar if on_terminal else _lines)(title, total) as draw:

        def update(done: float, note: str = "") -> None:
            nonlocal due
            if time.monotonic() >= due:
                draw(done, note)
                due = time.monotonic() + interval

        yield update


@contextmanager
def _bar(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        row = bar.add_task(title, total=total, note="")
        yield lambda done, note: bar.update(row, completed=done, note=note, refresh=True)


@contextmanager
def _lines(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    out_of = "" if total is None else f" of {total:,.0f}"
    yield lambda done, note: click.echo(f"{title}: {done:,.0f}{out_of}  {note}".rstrip(), err=True)
