"""A table as CSV, Markdown or LaTeX, or within a terminal's width.

In each, users' names stay plain text, and no name or number is cut short.
"""

import csv
import io
import math
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import click
from rich.cells import cell_len, chop_cells

from deeprl_tasks.cli.report.sheets import Rows, Sheet
from deeprl_tasks.common.text import printable
from deeprl_tasks.monitor.cells import without_formula

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?! )")
_LATEX_TEXT = str.maketrans(
    {each: f"\\{each}" for each in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r'\texttt{"}',
        # At the start of a row, these would be arguments of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)


def as_csv(rows: Rows) -> str:
    """With every digit. An interval takes two columns, such as ``iqm_low`` and ``iqm_high``."""
    flat = [dict(_csv_cells(row)) for row in rows]
    text = io.StringIO()
    csv.writer(text).writerows([flat[0], *(row.values() for row in flat)])
    return text.getvalue()


def _csv_cells(row: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, tuple):
            name = key.removesuffix("_interval")
            yield from _csv_cells({f"{name}_low": value[0], f"{name}_high": value[1]})
        elif isinstance(value, float) and math.isnan(value):
            yield key, ""
        else:
            yield key, without_formula("; ".join(value) if isinstance(value, list) else value)


def as_markdown(sheet: Sheet) -> str:
    rule = [":--" if index < sheet.labels else "--:" for index in range(len(sheet.headings))]
    rows = [[*map(_markdown, row[: sheet.labels]), *row[sheet.labels :]] for row in sheet.rows]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [list(map(_markdown, sheet.headings)), rule, *rows])
    return f"{table}\n{_markdown(sheet.caption)}\n" if sheet.caption else table


def _markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def as_latex(sheet: Sheet) -> str:
    """A ``tabular`` that needs no package. The caption is a comment, since a paper words its own."""
    alignment = "l" * sheet.labels + "r" * (len(sheet.headings) - sheet.labels)
    headings = [_latex(heading).replace("±", r"$\pm$") for heading in sheet.headings]
    rows = [
        [*map(_latex, row[: sheet.labels]), *map(_latex_numbers, row[sheet.labels :])] for row in sheet.rows
    ]
    top, *body = (" & ".join(row) + r" \\" for row in [headings, *rows])
    caption = [f"% {sheet.caption}"] if sheet.caption else []
    lines = [*caption, rf"\begin{{tabular}}{{{alignment}}}", r"\hline", top, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _latex(text: str) -> str:
    # Two dashes or two commas would merge into one sign.
    return re.sub(r"([-,])(?=\1)", r"\1{}", text.translate(_LATEX_TEXT))


def _latex_numbers(text: str) -> str:
    return re.sub(r"-(?=[\di])", "$-$", text)  # a hyphen is too short for a minus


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
    click.echo("\n".join(piece for line in lines for piece in chop_cells(line.rstrip(), _width())), err=err)
