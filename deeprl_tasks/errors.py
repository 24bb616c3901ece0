"""The exceptions that the library raises, beside ``ValueError`` and ``TypeError`` for bad arguments."""

from typing import Self


class TaskError(RuntimeError):
    """A task in a pool failed. ``__cause__`` is what it raised. The message joins the fields below."""

    #: What the caller can do next with the pool, if anything.
    advice: str = ""
    #: The summary without the task that it starts with, as in "failed in step: ...". Empty if it names none.
    problem: str = ""
    #: The traceback or the stack from the worker, if there is one.
    trace: str = ""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        #: The task that was running.
        self.index = index
        #: What went wrong.
        self.summary = message

    @classmethod
    def from_fields(cls, summary: str, index: int | None, advice: str = "", trace: str = "") -> Self:
        """An error with these fields."""
        parts = (summary, advice, trace and f"\nIn the worker:\n{trace.rstrip()}")
        error = cls("\n".join(filter(None, parts)), index)
        error.summary, error.advice, error.trace = summary, advice, trace
        return error


class WorkerDied(TaskError):
    """A worker process ended without being asked to."""


class TaskTimeout(TaskError, TimeoutError):
    """A task took longer than ``timeout`` or ``start_timeout`` allows."""


class UnknownTask(ValueError):
    """No family knows this name."""


class MissingDependency(ImportError):
    """A simulator or an optional library is not installed. The message has the command that installs it."""


class NotReady(RuntimeError, ValueError):
    """The pool cannot do this now: it is closed, or a task is pending or needs a reset. Nothing has moved."""


class SnapshotError(TaskError, ValueError):
    """A snapshot cannot be made or loaded. ``index`` is the task at fault, or None if it is the whole."""
