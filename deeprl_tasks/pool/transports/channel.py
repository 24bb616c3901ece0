"""Whole messages between two processes, through a pair of pipes; or a socket on Windows, for polling."""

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
#: A message of up to this size is written at once, whether or not the other end reads.
SHORT_BYTES = 4000
#: How long a wait may poll before it sleeps.
POLL_SECONDS = 0.002

_HEADER = struct.Struct("<Q")
_FIRST_READ_BYTES = 1 << 14
_PIPE_BYTES = 1 << 20
_LONGEST_PAUSE_SECONDS = 0.25
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))
_paused_until = 0.0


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


def _widen(pipe: int) -> None:
    """Let a pipe hold more, for long messages. Not every pipe, since a user's total is limited."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError, ValueError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _watcher(handles: Sequence[int], writing: bool = False) -> Callable[[float | None], Any]:
    """A function that waits that many milliseconds at most, and is true if one of ``handles`` is ready."""
    if USE_SOCKETS:
        readers, writers = ((), handles) if writing else (handles, ())
        return lambda wait: any(select.select(readers, writers, (), None if wait is None else wait / 1000))
    poller = select.poll()  # select() cannot take descriptors above 1023
    for handle in handles:
        poller.register(handle, select.POLLOUT if writing else select.POLLIN)
    return poller.poll


def _wait(is_ready: Callable[[float | None], Any], seconds: float | None, polls: bool) -> Any:
    """With ``polls``, look for a while before sleeping, since waking takes longer than a cheap step."""
    global _paused_until
    now = began = time.perf_counter() if polls else 0
    while polls and _paused_until <= now < began + POLL_SECONDS:
        if is_ready(0):
            return True
        _yield_core()
        before, now = now, time.perf_counter()
        if now - before > POLL_SECONDS:  # a busy program has had its whole turn, where a sleeper goes first
            _paused_until = now + min(20 * (now - before), _LONGEST_PAUSE_SECONDS)
    return is_ready(seconds and 1000 * seconds)


class Channel:
    """One end. It never blocks longer than it is told to, even in the middle of a message."""

    def __init__(self, handles: tuple[int, int], streams: bool = False) -> None:
        """If the other end ``streams``, it may send a message before the last one has been answered."""
        self._streams = streams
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
        self._readable = _watcher([reading])
        self._unread = bytearray()
        #: Bytes moved through the pipe so far, which shows that a slow transfer is not a stall.
        self.traffic = 0
        #: True from when `receive` starts to take a message until it waits again, or `send` is called.
        #: An interrupt in that time may have lost some of it.
        self.taking = False

    @property
    def has_news(self) -> bool:
        """Whether ``receive`` would find anything, be it only a part of a message or the end."""
        # With a poller of its own: a signal handler that closes the pool may have interrupted the usual one.
        return self.handles[0] == -1 or bool(_watcher(self.handles[:1])(0))

    def send(self, message: bytes, keep_trying: Callable[[], bool] = lambda: True) -> None:
        """Send ``message``. If the other end takes nothing, this goes on while ``keep_trying()``."""
        self.taking = False
        if len(message) < _PIPE_BYTES:
            self._write_all(_HEADER.pack(len(message)) + message, keep_trying)
        else:
            _widen(self.handles[1])
            self._write_all(_HEADER.pack(len(message)), keep_trying)
            self._write_all(message, keep_trying)

    def receive(self, seconds: float | None, polls: bool = False) -> bytearray | None:
        """The next message, or None if the pipe is silent for ``seconds``. At its end, EOFError."""
        while self.has_news if seconds == 0 else _wait(self._readable, seconds, polls):
            self.taking = True
            if (message := self._read_some()) is not None:
                return message
            self.taking = False
        return None

    def close(self) -> None:
        handles, self.handles = self.handles, (-1, -1)
        # The numbers may be given to other files, so nothing may use them again.
        self._read, self._write = partial(os.read, -1), partial(os.write, -1)
        self._readable = lambda wait: True
        if self._socket is not None:
            self._socket.close()
        else:
            close_handles(handles)

    def _read_some(self) -> bytearray | None:
        unread = self._unread
        size = _PIPE_BYTES if unread else _FIRST_READ_BYTES
        if self._streams:  # the next message must stay in the pipe
            body = _HEADER.unpack_from(unread)[0] if len(unread) >= _HEADER.size else 0
            size = min(size, _HEADER.size + body - len(unread))
        try:
            data = self._read(size)
        except BlockingIOError:
            return None
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        unread += data
        self.traffic += len(data)
        if len(unread) < _HEADER.size or _HEADER.unpack_from(unread)[0] > len(unread) - _HEADER.size:
            return None
        self._unread = bytearray()
        del unread[: _HEADER.size]
        return unread

    def _write_all(self, data: bytes, keep_trying: Callable[[], bool]) -> None:
        rest: bytes | memoryview = data
        while True:
            try:
                sent = self._write(rest)
            except BlockingIOError:
                sent = 0
            self.traffic += sent
            if sent == len(rest) or not (_watcher(self.handles[1:], writing=True)(50) or keep_trying()):
                return
            rest = memoryview(rest)[sent:]


def wait_for_any(channels: Sequence[Channel], seconds: float, polls: bool = False) -> None:
    """Sleep until one of these has news."""
    handles = [each.handles[0] for each in channels]
    if -1 not in handles:
        _wait(_watcher(handles), seconds, polls)
