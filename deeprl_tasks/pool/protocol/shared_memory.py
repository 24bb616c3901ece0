"""Memory that a parent shares with its workers. It has no name on disk, so it cannot outlive them."""

import itertools
import mmap
import os
import tempfile
from contextlib import suppress

import psutil

from deeprl_tasks.common.cores import cgroups

# For cgroups of version 2 and of version 1: the file with the limit, and the statistics of what the kernel
# cannot take back, as it can the file cache.
_LIMITS = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


def anonymous_file() -> int:
    """A descriptor of a new, empty file that vanishes with its last user."""
    if hasattr(os, "memfd_create"):
        with suppress(OSError):  # some sandboxes forbid it
            return os.memfd_create("deeprl_tasks")  # not bounded by the size of /dev/shm
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedMemory:
    """Made empty, so that workers can inherit it before anyone knows the size. It can grow."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = anonymous_file() if descriptor is None else descriptor
        self._map: mmap.mmap | None = None

    def reserve(self, size: int) -> mmap.mmap:
        """Get all ``size`` bytes now. A page that is found missing later would be a SIGBUS."""
        if self._map is not None and len(self._map) >= size:
            return self._map
        available = _available_bytes() + len(self._map or b"")
        try:
            if size > available:
                raise OSError(f"only {available / 2**20:,.0f} MiB are available")
            os.ftruncate(self.descriptor, size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, 0, size)
            else:
                for offset in range(0, size, 1 << 20):
                    os.write(self.descriptor, bytes(min(1 << 20, size - offset)))
            return self.open(size)
        except OSError as error:
            raise MemoryError(
                f"The pool needs {size / 2**20:,.1f} MiB of shared memory for its states, and cannot get it: "
                f"{error}. Use fewer tasks or smaller states."
            ) from error

    def open(self, size: int) -> mmap.mmap:
        """At least the first ``size`` bytes, which have been reserved."""
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self.descriptor, size)
        return self._map

    def open_privately(self, place: range) -> memoryview:
        """On Linux: these reserved bytes as they are now. What this process writes to them stays its own."""
        if self._map is None or len(self._map) < place.stop:
            self._map = mmap.mmap(self.descriptor, place.stop, access=mmap.ACCESS_COPY)
        self._map.madvise(mmap.MADV_DONTNEED)  # drops the pages that were written to last time
        return memoryview(self._map)[place.start : place.stop]

    def close(self) -> None:
        if self._map is not None:
            with suppress(BufferError):  # the caller still has views; the last of them frees it
                self._map.close()
            self._map = None
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _available_bytes() -> int:
    available = [psutil.virtual_memory().available]
    for folder, (limit, held) in itertools.product(cgroups("memory"), _LIMITS.items()):
        with suppress(OSError, ValueError):
            allowed, lines = int((folder / limit).read_text()), (folder / "memory.stat").read_text()
            used = sum(int(size) for name, size in map(str.split, lines.splitlines()) if name in held)
            available.append(allowed - used)
    return int(max(0, min(available)))
