"""The exceptions that the library raises, beside ``ValueError`` and ``TypeError`` for bad arguments."""


class TaskError(RuntimeError):
    """A task in a pool failed. ``index`` is the task that was running; ``__cause__`` is what it raised."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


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
