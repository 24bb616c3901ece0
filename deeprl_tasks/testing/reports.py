"""Errors as text for someone who has started a command or a check, and has no pool to call."""

import importlib
import traceback
from pathlib import Path

from deeprl_tasks.errors import TaskError

_PACKAGE = Path(__file__).parents[1]
# Frames in these files only pass the call on to the user's task, policy or module.
_PASSING_ON = (
    "<string>",
    "<frozen importlib",
    Path(importlib.__file__).parent,
    *(_PACKAGE / part for part in ("cli", "evaluation", "pool", "testing")),
    *(_PACKAGE / "tasks" / part for part in ("base", "gym", "registry", "state")),
)
# faulthandler ends its report with a long list of modules.
_LEFT_OUT = (*(f'  File "{path}' for path in _PASSING_ON), "Extension modules:")


def explained(error: Exception) -> str:
    """The message, without a pool's advice on the next call and without the pool's own frames."""
    if not isinstance(error, TaskError):
        return str(error)
    return with_frames(error.summary, error.trace and f"\nIn the worker:\n{error.trace}")


def traced(error: BaseException) -> str:
    """The error's type and message, and below them its frames."""
    lines = [f"{type(error).__name__}: {error}".removesuffix(": "), *getattr(error, "__notes__", ())]
    return with_frames("\n".join(lines), "".join(traceback.format_tb(error.__traceback__)))


def with_frames(message: str, trace: str) -> str:
    """``message`` above those frames of a Python traceback that are the user's."""
    lines, kept = [message], True
    for line in trace.splitlines():
        if not line.startswith("    "):  # source lines belong to the frame above them
            kept = not line.startswith(_LEFT_OUT)
        if kept:
            lines.append(line)
    return "\n".join(lines).rstrip()
