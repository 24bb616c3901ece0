"""Kinds of values on the command line: counts, time limits, lists and tasks."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import click

from deeprl_tasks.cli.options import split_arguments
from deeprl_tasks.common.cores import usable_cores

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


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


def step_path_line(path: str) -> str:
    """What ``list`` and ``bench`` say of the pool's ``step_path()``."""
    return f"Pools use the {'compiled' if path == 'compiled' else 'plain Python'} step path."
