"""Failures in words for somebody who has started a command or a check, and holds no pool."""

import re
import traceback

_ASIDES = re.compile(r"\s*(Call reset\(\) to go on|The pool is as it was|\nExtension modules:).*")
# A frame, with its source lines, that only passes the call on to a task, a policy or a module.
_PLUMBING = re.compile(
    r'\n  File "(<string>|<frozen importlib[^"]*|[^"\n]*\b(importlib|deeprl_tasks[/\\]'
    r'(cli|pool|testing|tasks[/\\](base|gym|registry)))\b[^"\n]*)".*(\n    .*)*'
)


def explained(error: Exception) -> str:
    """A pool's message, less the pool's own frames and what it says about the next call on it."""
    return _PLUMBING.sub("", _ASIDES.sub("", str(error)))


def traced(error: BaseException) -> str:
    """The error's type and message, and below them its frames."""
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    lines = [f"{line}\n" for line in (summary, *getattr(error, "__notes__", ()))]
    lines += traceback.format_tb(error.__traceback__)
    return _PLUMBING.sub("", "".join(lines)).rstrip()
