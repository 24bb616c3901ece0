"""How a value becomes a cell of an episode file, such that text reads back as the same text."""

import re
from numbers import Number
from typing import Any

import numpy as np

#: The words that read as numbers, in lower case.
TRUTH = {"true": 1.0, "false": 0.0}

# A spreadsheet runs a cell that starts with one of these. A leading apostrophe keeps it text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
# What pandas or `rows` would read as a number or as a gap.
_NOT_TEXT = re.compile(
    r"\s*([+-]?((\d+\.?\d*|\.\d+)(e\s*[+-]?\d+)?|nan|inf|infinity)|true|false)?\s*", re.IGNORECASE
)


def without_formula(value: Any) -> Any:
    """``value`` as a CSV cell that no spreadsheet will take for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def to_cell(value: Any) -> str:
    """A number or a truth value as it is, None as an empty cell, and anything else as text."""
    if value is None:
        return ""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    text = str.__str__(value) if isinstance(value, str) else str(value)  # a str enum stands for its value
    if not is_text(text):
        return text if isinstance(value, Number | np.bool_) else f"'{text}"
    return str(without_formula(text))


def is_text(cell: str) -> bool:
    """Whether ``cell`` is neither empty, nor a number or a truth value as Python writes them."""
    return not _NOT_TEXT.fullmatch(cell)


def from_cell(cell: str) -> str:
    """The text that ``to_cell`` was given."""
    text = cell[1:]
    return text if cell.startswith("'") and (text.startswith(_FORMULA_STARTS) or not is_text(text)) else cell
