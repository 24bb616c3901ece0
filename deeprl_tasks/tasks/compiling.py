"""How every kernel is compiled and cached. Importing this loads numba, so do it on first use."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


def compiled(function: Any) -> Any:
    """``function`` in machine code. It is cached on disk if possible; no fault of the cache is an error."""
    dispatcher = numba.njit(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        dispatcher._cache = _OptionalCache(function)
    return dispatcher


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, except that a full disk or a bad file only costs a compilation."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedEntries(self._cache_file)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CheckedEntries:
    """Stores each entry with a checksum and with what it was compiled for.

    numba runs whatever machine code it finds, so a damaged entry could crash the process. It also ignores
    numpy's version, though the kernels' arithmetic follows it.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def load(self, key: Any) -> Any:
        entry = self._files.load((key, np.__version__))
        if entry is None or zlib.crc32(entry[1]) != entry[0]:
            return None
        # A damaged index, or two processes that saved at once, may lead to another key's file.
        saved_key, data = pickle.loads(entry[1])
        return data if saved_key == (key, np.__version__) else None

    def save(self, key: Any, data: Any) -> None:
        key = (key, np.__version__)
        pickled = dumps((key, data))
        entry = (zlib.crc32(pickled), pickled)
        try:
            self._files.save(key, entry)
        except Exception:  # saving starts by reading the index, so an unreadable one has to go
            self._files.flush()
            self._files.save(key, entry)
