"""Users' names as they appear in messages, tables and pictures."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """``text`` with escapes for line breaks, control characters and bytes that were not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first_few(names: Iterable[object], shown: int = 3) -> str:
    """Such as "a, b, c and 7 more"."""
    listed = list(dict.fromkeys(map(str, names)))
    more = f" and {len(listed) - shown:,} more" if listed[shown:] else ""
    return ", ".join(listed[:shown]) + more


def counted(count: int, noun: str) -> str:
    """Such as "1 step", "2,000 steps" or "3 processes"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"
