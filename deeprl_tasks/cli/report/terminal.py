"""Prints tables and sentences within the terminal's width. No name or number is ever cut short."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

import click
from rich.cells import cell_len, chop_cells

from deeprl_tasks.cli.report.sheets import Sheet
from deeprl_tasks.common.text import printable


def print_sentence(text: str, indent: str = "", *, err: bool = False) -> None:
    lines = textwrap.wrap(
        printable(text),
        _width(),
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
    )
    _print(lines, err)


def print_sheet(sheet: Sheet) -> None:
    """If the rows are too wide, each has its names on a line of their own, above its numbers."""
    if sheet.caption:
        click.echo()
        print_sentence(sheet.caption)
        click.echo()
    # A heading of several words takes two lines, which keeps its column narrow.
    upper, _, lower = zip(*(heading.rpartition(" ") for heading in sheet.headings), strict=True)
    table: list[Sequence[str]] = [upper, lower, *sheet.rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    head, body = _layout(table, widths, sheet.labels)
    rule = "-" * min(max(map(cell_len, head + body)), _width())
    _print([*(line for line in head if line.strip()), rule, *body])


def _layout(table: list[Sequence[str]], widths: list[int], labels: int) -> tuple[list[str], list[str]]:
    """The lines of the two rows of headings, and those of the other rows."""
    padded = [[_padded(cell, widths[i], left=i < labels) for i, cell in enumerate(row)] for row in table]
    for gap in ("  ", " "):
        lines = [gap.join(row) for row in padded]
        if cell_len(lines[0]) <= _width():
            return lines[:2], lines[2:]
    names = ["  ".join(row[:labels]) for row in padded]
    if cell_len(names[0]) > _width():
        names = ["  ".join(row[:labels]) for row in table]
    gap = "  " if sum(width + 2 for width in widths[labels:]) <= _width() else " "
    numbers = [gap + gap.join(row[labels:]) for row in padded]
    body = [line for pair in zip(names[2:], numbers[2:], strict=True) for line in pair]
    return [names[1], *numbers[:2]], body


def _padded(cell: str, width: int, left: bool) -> str:
    space = " " * (width - cell_len(cell))  # some characters take two columns
    return cell + space if left else space + cell


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 20)


def _print(lines: list[str], err: bool = False) -> None:
    text = "\n".join(piece for line in lines for piece in chop_cells(line.rstrip(), _width()))
    print_text(text, err)


def print_text(text: str, err: bool = False) -> None:
    """Print ``text``, with escapes for what the stream's encoding lacks."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=err)
