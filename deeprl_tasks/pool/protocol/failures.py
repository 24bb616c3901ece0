"""A task's failure: caught in a worker, carried over the pipe, and raised in the caller."""

import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.program import NO_DEBUGGER


class WorkerTraceback(Exception):
    """Shows, under an exception from a worker, the traceback that it had there."""


class GivenUp(KeyboardInterrupt):
    """Raised in a task that is stuck while its pool closes. Like a Ctrl-C, it ends the whole request."""


class UnpicklableError(Exception):
    """Stands in for an exception that could not cross the pipe."""

    #: The original's class, if that could.
    kind: type[BaseException] | None = None


@dataclass
class Failure:
    """What went wrong with task ``index``."""

    index: int
    #: Completes the sentence "Task 3 (Pong) ...".
    problem: str
    #: A traceback or a stack.
    trace: str = ""
    cause: BaseException | None = None
    error_class: type[TaskError] = TaskError
    #: Whether the worker is gone, and all its tasks with it.
    lost: bool = False
    #: False if the worker was lost between tasks, so that ``index`` is only the first that it held.
    was_running: bool = True
    #: False if rebuilding the task would not help, as when the caller's policy raised.
    recoverable: bool = True

    @classmethod
    def caught(cls, index: int, activity: str, error: BaseException) -> "Failure":
        """For use in ``except BaseException``. A Ctrl-C, which an inline worker can get, is raised again."""
        if isinstance(error, KeyboardInterrupt):
            raise error
        trace = "".join(traceback.format_exception(error))
        hint = f". {NO_DEBUGGER}" if type(error).__name__ == "BdbQuit" else ""
        return cls(index, f"failed in {activity}: {_summary(error)}{hint}", trace, error)

    def headline(self, name: str | None) -> str:
        return f"Task {self.index}{f' ({name})' if name else ''} {self.problem}"

    def error(self, name: str | None, advice: str = "") -> TaskError:
        error = self.error_class.from_fields(self.headline(name), self.index, advice, self.trace)
        error.problem, error.__cause__ = self.problem, self.cause
        return error

    def __getstate__(self) -> dict[str, Any]:
        if self.cause is None:
            return vars(self)
        pickled = kind = b""
        with suppress(Exception):
            kind = pickling.dump_code(type(self.cause))
            pickled = pickling.dump_code(self.cause)
        return {**vars(self), "cause": (pickled, kind, _summary(self.cause))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["cause"] is None:
            return
        pickled, kind, summary = state["cause"]
        in_worker = WorkerTraceback(f"\n{self.trace}")
        try:
            self.cause = pickling.load(pickled)
            # This raises if what was unpickled is no exception, and works on a frozen dataclass.
            BaseException.__setattr__(self.cause, "__cause__", in_worker)
        except Exception:
            self.cause = UnpicklableError(summary)
            self.cause.__cause__ = in_worker
            with suppress(Exception):
                self.cause.kind = pickling.load(kind)


def _summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
