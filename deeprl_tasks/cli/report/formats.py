"""A table as CSV, Markdown or LaTeX. In each, users' names stay plain text."""

import csv
import io
import math
import re
from collections.abc import Iterator
from typing import Any

from deeprl_tasks.cli.report.sheets import Rows, Sheet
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
