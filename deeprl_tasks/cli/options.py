"""What the commands share: kinds of arguments and options, a clean stdout, and the progress display."""

import ast
import ctypes
import json
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from decimal import Decimal
from typing import Any

import click

from deeprl_tasks.common.cores import usable_cores
from deeprl_tasks.common.json_values import plain
from deeprl_tasks.errors import MissingDependency, TaskError, UnknownTask
from deeprl_tasks.testing.reports import traced

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_SECONDS_BETWEEN_LINES = 5.0
#: What asks a command to stop. On Windows, another process can send only Ctrl-Break.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]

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
            options[key] = typed(text)
    return names, options


def one_task(arguments: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """``NAME key=value...`` as the name and the task options."""
    names, options = split_arguments(arguments)
    if len(names) != 1:
        found = ", ".join(map(repr, names)) or "none"
        raise click.UsageError(f"Expected one task name, such as CartPole-v1, but found {found}.")
    return names[0], options


def some_tasks(arguments: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """``NAME... key=value...`` as one or more different names, and the options of all."""
    names, options = split_arguments(arguments)
    if not names:
        raise click.UsageError("Expected a task's name, such as CartPole-v1. `deeprl-tasks list` shows them.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise click.UsageError(f"The task {twice} is given twice. Keep one.")
    if "log_dir" in options:
        raise click.UsageError("log_dir is not a task option here. `deeprl-tasks run` takes it as --log-dir.")
    return names, options


def typed(text: str) -> Any:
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
    with ExitStack() as undo:
        # Closing descriptor 1 of a Windows console would also close the handle that click writes to.
        if not (sys.platform == "win32" and os.isatty(1)):
            _flush_stdout()
            undo.callback(os.close, kept := os.dup(1))
            undo.callback(os.dup2, kept, 1)
            undo.callback(_flush_stdout)
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield


def _flush_stdout() -> None:
    sys.stdout.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)


@contextmanager
def progress(title: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Show progress on stderr: a bar on a terminal, else a line every few seconds.

    Yields ``update(done, note="")``, which is cheap enough to call in every step. Only that call draws,
    so no thread disturbs a timing or a fork.
    """
    bar = _bar(title, total) if sys.stderr.isatty() else None
    interval = 0.1 if bar else _SECONDS_BETWEEN_LINES
    due, out_of = time.monotonic() + interval, "" if total is None else f" of {total:,.0f}"

    def update(done: float, note: str = "") -> None:
        nonlocal due
        if time.monotonic() >= due:
            if bar:
                bar.update(bar.task_ids[0], completed=done, note=note, refresh=True)
            else:
                click.echo(f"{title}: {done:,.0f}{out_of}  {note}".rstrip(), err=True)
            due = time.monotonic() + interval

    with bar or nullcontext():
        yield update


def _bar(title: str, total: float | None) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    name, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
    columns = name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), note
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    bar.add_task(title, total=total, note="")
    return bar


def count(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    """An option's callback that reads a whole number above 0, also as 500k, 1M or 1e6."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmb]?)", re.sub(r"[_,](?=\d{3})", "", text.lower()))
    number = Decimal(match[1]) * _FACTORS[match[2]] if match else Decimal(0)
    if not 1 <= number < 2**63 or number != int(number):
        raise click.BadParameter(f"expected a count such as 500000, 500k or 1e6, but found {text!r}.")
    return int(number)


def time_limit(_context: click.Context, _option: click.Parameter, seconds: float | None) -> float | None:
    """An option's callback. ``click.FloatRange`` would let NaN through."""
    if seconds is not None and not 0 < seconds < float("inf"):
        raise click.BadParameter(f"expected a number of seconds above 0, but found {seconds:g}.")
    return seconds


def list_of(convert: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], list[Any]]:
    """An option's callback that takes items separated by commas, from one or more uses of the option."""

    def callback(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> list[Any]:
        return list(dict.fromkeys(convert(item.strip()) for text in texts for item in text.split(",")))

    return callback


def cores() -> int:
    """``usable_cores``, with a wrong figure in the user's variable as wrong usage."""
    try:
        return usable_cores()
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def step_path_line(path: str) -> str:
    """What ``list`` and ``bench`` say of the pool's ``step_path()``."""
    return f"Pools use the {'compiled' if path == 'compiled' else 'plain Python'} step path."
