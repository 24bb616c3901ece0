"""Lists of requests that may grow without end, and the temporary file that takes their older parts."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import IO, Any

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.messages import Access, Request, Step, Steps

#: The most of one list that stays in memory.
MEMORY_BYTES = 2**20
_BLOCK_BYTES = 2**16
# Roughly what a request takes beside its actions or its payload.
_REQUEST_BYTES = 256


class SpillFile:
    """A file without a name, opened on first use. Its blocks are used again once nothing refers to them."""

    def __init__(self) -> None:
        self.file: IO[bytes] | None = None
        self.free: list[int] = []
        self.offsets = count(0, _BLOCK_BYTES)

    def close(self) -> None:
        if self.file:
            self.file.close()


class Spilled:
    """A list in the file."""

    def __init__(self, spill: SpillFile, values: list[Any]) -> None:
        self._free, self._offsets = spill.free, list[int]()
        self._file = file = spill.file = spill.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        data = memoryview(pickling.dump_data(values))
        for start in range(0, len(data), _BLOCK_BYTES):
            self._offsets.append(file.seek(next(spill.offsets) if not self._free else self._free.pop()))
            if file.write(bytes(data[start : start + _BLOCK_BYTES]).ljust(_BLOCK_BYTES)) < _BLOCK_BYTES:
                raise OSError("The disk is full.")

    def __iter__(self) -> Iterator[Any]:
        data = bytearray()
        for offset in self._offsets:
            self._file.seek(offset)
            data += self._file.read(_BLOCK_BYTES)
        yield from pickle.loads(data)

    def __del__(self) -> None:
        self._free += self._offsets


class RequestList:
    """One task's requests. A change replaces one to the same place, unless a step or a call came between."""

    def __init__(self, spill: SpillFile) -> None:
        self._spill = spill
        self._spilled: tuple[Spilled, ...] = ()
        self._recent: list[Request[Any]] = []
        self._size = 0
        self._replaceable: dict[Any, Request[Any]] = {}
        self.steps = 0

    def __iter__(self) -> Iterator[Request[Any]]:
        return chain(*self._spilled, self._recent, self._replaceable.values())

    def copy(self) -> "RequestList":
        other = RequestList(self._spill)
        vars(other).update(vars(self), _recent=self._recent[:], _replaceable=dict(self._replaceable))
        return other

    def extend(self, requests: Iterable[Request[Any]]) -> None:
        for request in requests:
            if isinstance(request, Access) and (key := request.operation.key):
                self._replaceable.pop(key, None)
                self._replaceable[key] = request
                continue
            settled, self._replaceable = [*self._replaceable.values(), request], {}
            self._recent += settled
            self._size += sum(map(size_of, settled))
            self.steps += len(request.actions) if isinstance(request, Steps) else 0
            if self._size > MEMORY_BYTES:
                self._size = 0
                with suppress(OSError):  # without room on the disk, they stay in memory
                    self._spilled, self._recent = (*self._spilled, Spilled(self._spill, self._recent)), []


def size_of(request: Request[Any]) -> int:
    if isinstance(request, Step | Steps):
        actions = request.actions
        return _REQUEST_BYTES + (
            len(pickling.dump_data(actions)) if isinstance(actions, list) else actions.nbytes
        )
    return _REQUEST_BYTES + (len(request.operation.payload) if isinstance(request, Access) else 0)
