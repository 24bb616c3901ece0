"""Failures in words for somebody who has started a command or a check, and holds no pool."""

import re
import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_ADVICE_ON_THE_POOL = re.compile(r"\s*(Call reset\(\) to go on|The pool is as it was).*")


def without_advice(error: Exception) -> str:
    """A pool's message, less what it says about the next call on that pool."""
    return _ADVICE_ON_THE_POOL.sub("", str(error))


def traced(error: BaseException) -> str:
    """The error's type and message, and below them its frames outside this library."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not _is_plumbing(frame.filename)
    ]
    return "".join([*traceback.format_exception_only(error), *traceback.format_list(frames)]).rstrip()


def _is_plumbing(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE) or "importlib" in file
