"""A file in memory through which a worker's log records and prints reach its caller.

Unlike a reply, it can be read while the worker is busy and after it has crashed. Unlike a pipe, it never
makes the worker wait, so the caller needs no thread to empty it.
"""

import io
import mmap
import os
import pickle
import threading
from contextlib import suppress

from deeprl_tasks.pool.protocol.output import Output, deliver
from deeprl_tasks.pool.protocol.shared_memory import SharedMemory

# The file starts with three counts of bytes: those written, those read, and those that have been overwritten.
_WRITTEN, _READ, _DROPPED = range(3)
_HEADER_BYTES = 24


class SpoolWriter:
    """The worker's end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._counts = memoryview(mmap.mmap(descriptor, _HEADER_BYTES)).cast("q")
        self._lock = threading.RLock()

    def send(self, output: Output) -> None:
        data, counts = pickle.dumps(output), self._counts
        with self._lock, suppress(OSError):
            if counts[_READ] == counts[_WRITTEN]:
                counts[_DROPPED] = counts[_WRITTEN]
            os.lseek(self._descriptor, _HEADER_BYTES + counts[_WRITTEN] - counts[_DROPPED], os.SEEK_SET)
            if os.write(self._descriptor, data) == len(data):
                counts[_WRITTEN] += len(data)


class SpoolReader:
    """The caller's end, which makes the file."""

    def __init__(self) -> None:
        self.memory = SharedMemory()
        self._counts = memoryview(bytes(_HEADER_BYTES)).cast("q")
        try:
            self._counts = memoryview(self.memory.reserve(_HEADER_BYTES)).cast("q")
        except BaseException:
            self.memory.close()
            raise

    def deliver(self) -> None:
        """Print and log what has come since the last call."""
        counts = self._counts
        if (written := counts[_WRITTEN]) == counts[_READ]:
            return
        start, stop = (_HEADER_BYTES + count - counts[_DROPPED] for count in (counts[_READ], written))
        with mmap.mmap(self.memory.descriptor, stop, access=mmap.ACCESS_READ) as memory:
            stream = io.BytesIO(memory[start:stop])
        counts[_READ] = written
        while stream.tell() < stop - start:
            deliver(pickle.load(stream))

    def close(self) -> None:
        self._counts = memoryview(bytes(_HEADER_BYTES)).cast("q")
        self.memory.close()
