"""Whole messages over a pair of pipes, or over a socket on Windows, whose pipes cannot be polled."""

import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

USE_SOCKETS = sys.platform == "win32"

_HEADER = struct.Struct("<Q")
_FIRST_READ = 16384
_LATER_READS = 1 << 20
_yield: Callable[[], None] = getattr(os, "sched_yield", partial(time.sleep, 0))


def open_pair() -> tuple[tuple[int, int], tuple[int, int]]:
    """The (read, write) handles of two channels that face each other."""
    if USE_SOCKETS:
        near, far = (end.detach() for end in socket.socketpair())
        return (near, near), (far, far)
    near_read, far_write = os.pipe()
    try:
        far_read, near_write = os.pipe()
    except OSError:
        close_handles((near_read, far_write))
        raise
    return (near_read, near_write), (far_read, far_write)


def close_handles(handles: Sequence[int]) -> None:
    for handle in set(handles):
        with suppress(OSError):
            (socket.close if USE_SOCKETS else os.close)(handle)


def _watcher(handles: Sequence[int], writing: bool = False) -> Callable[[float | None], Any]:
    """A function that waits that many milliseconds at most, and is true if one of ``handles`` is ready."""
    if USE_SOCKETS:
        sets = ((), handles, ()) if writing else (handles, (), ())
        return lambda wait: any(select.select(*sets, None if wait is None else wait / 1000))
    poller = select.poll()  # select() cannot take descriptors above 1023
    for handle in handles:
        poller.register(handle, select.POLLOUT if writing else select.POLLIN)
    return poller.poll


class Channel:
    """One end. It never blocks longer than it is told to, even in the middle of a message.

    The two ends take turns, so a read never holds more than one message.
    """

    def __init__(self, handles: tuple[int, int]) -> None:
        self.handles = reading, writing = handles
        self._socket = None
        if USE_SOCKETS:
            self._socket = socket.socket(fileno=reading)
            self._socket.setblocking(False)
            self._socket.set_inheritable(False)
            if self._socket.family == socket.AF_INET:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._read: Callable[[int], bytes] = self._socket.recv
            self._write: Callable[[Any], int] = self._socket.send
        else:
            for handle in handles:
                os.set_blocking(handle, False)
                os.set_inheritable(handle, False)
            self._read, self._write = partial(os.read, reading), partial(os.write, writing)
        self.readable = _watcher([reading])
        self._partial = bytearray()
        #: Bytes of long messages moved so far, which shows that a slow transfer is not a stall.
        self.traffic = 0

    def send(self, message: bytes, keep_trying: Callable[[], bool] = lambda: True) -> None:
        """Send ``message``. While the other end takes nothing, go on for as long as ``keep_trying()``."""
        data = _HEADER.pack(len(message)) + message
        sent = self._write(data)  # there is room: the other end has read all before
        if sent == len(data):
            return
        rest, writable = memoryview(data)[sent:], _watcher(self.handles[1:], writing=True)
        while rest:
            if writable(50):
                with suppress(BlockingIOError):
                    sent = self._write(rest)
                    self.traffic += sent
                    rest = rest[sent:]
            elif not keep_trying():
                return

    def wait(self, spin: float, block: float | None) -> bool:
        """Whether there is something to read, after polling for ``spin`` and sleeping for ``block`` seconds.

        Waking from sleep takes longer than a cheap step. Yielding between polls leaves the core to
        whoever has work, without which polling collapses when processes outnumber cores.
        """
        readable = self.readable
        if spin:
            until = time.perf_counter() + spin
            while not readable(0):
                if time.perf_counter() > until:
                    break
                _yield()
            else:
                return True
        return bool(readable(None if block is None else block * 1000))

    def read(self) -> bytes | None:
        """Take what has come: a message, or None if it is not whole yet. Raises EOFError at the end."""
        partial = self._partial
        try:
            data = self._read(_LATER_READS if partial else _FIRST_READ)
        except BlockingIOError:
            return None
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        if not partial and len(data) > 8 and _HEADER.unpack_from(data)[0] == len(data) - 8:
            return data[8:]
        partial += data
        self.traffic += len(data)
        if len(partial) <= 8 or _HEADER.unpack_from(partial)[0] > len(partial) - 8:
            return None
        self._partial = bytearray()
        return bytes(memoryview(partial)[8:])

    def close(self) -> None:
        handles, self.handles = self.handles, (-1, -1)
        # The numbers may be given to other files, so nothing may use them again.
        self._read, self._write = partial(os.read, -1), partial(os.write, -1)
        self.readable = lambda wait: True
        if self._socket is not None:
            self._socket.close()
        else:
            close_handles(handles)


def wait_for_any(channels: Sequence[Channel], seconds: float) -> None:
    handles = [channel.handles[0] for channel in channels]
    if -1 not in handles:
        _watcher(handles)(seconds * 1000)
