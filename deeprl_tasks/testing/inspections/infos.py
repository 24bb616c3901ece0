"""Compares the infos of two plays. Infos may be large or unpicklable, so only summaries leave the worker."""

import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from deeprl_tasks.testing.inspections.parts import parts_of

#: A short text for each number, text and array in an info, by its path.
Summary: TypeAlias = Mapping[str, str]


def summary_of(info: Any) -> Summary:
    # Monitors put the time into each episode's record.
    parts = (each for each in parts_of(info or {}, "info") if not each[0].endswith("['episode']['t']"))
    return {path: text for path, part in parts if (text := _text(part))}


def _text(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"an array with the checksum {zlib.crc32(value.tobytes()):08x}"
    return f"{value!r:.100}" if isinstance(value, float | int | str | np.generic | None) else None


def summaries_differ(expected: Summary, found: Summary) -> str | None:
    for path in {**expected, **found}:
        if expected.get(path) != found.get(path):
            return f"{path} is {found.get(path, 'absent')} instead of {expected.get(path, 'absent')}"
    return None
