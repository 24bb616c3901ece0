"""Values that wait on disk for a reader who may never come."""

import pickle
import tempfile
import weakref
from typing import IO, Generic, TypeVar

T = TypeVar("T")


class Backlog(Generic[T]):
    """Its file has no name, and is made for the first value."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._count = 0
        #: A full disk must not stop a run that never asks for the values, so only `take` raises this.
        self._error: OSError | None = None

    def add(self, value: T) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            pickle.dump(value, self._file, protocol=5)
            self._file.flush()
            self._count += 1
        except OSError as error:
            self._error = error

    def take(self) -> list[T]:
        """The values since the last call."""
        file, count, error = self._file, self._count, self._error
        self._count, self._error, values = 0, None, []
        if file is not None and (count or error):
            file.seek(0)
            values = [] if error else [pickle.load(file) for _ in range(count)]
            file.truncate(file.seek(0))
        if error:
            raise OSError(
                f"The episodes since the last call are lost, since their temporary file failed: {error}. "
                "Ask for them more often, or set TMPDIR to a folder with room."
            ) from error
        return values
