"""Whole messages between two processes that take turns to speak.

They go through a pair of pipes, or a socket on Windows, whose pipes cannot be polled. But a system call
costs as much as a cheap env's step, so each end also has a mailbox in shared memory. A short message is
left there, and the pipe then only rings a reader that has gone to sleep.
"""

import mmap
import os
import platform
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
# Other processors may show a mailbox's length before its contents. There, the pipe orders memory.
USE_MAILBOXES = platform.machine().lower() in ("x86_64", "amd64")

_MAILBOX_BYTES = 1 << 15
#: The shared memory that a channel needs.
MEMORY_BYTES = 2 * _MAILBOX_BYTES

# A mailbox starts with three numbers: the length of its message, whether its reader is asleep, and when the
# message was sent.
_LENGTH, _ASLEEP, _SENT = range(3)
_EMPTY, _IN_PIPE = 0, -1
_TEXT = 24

_HEADER = struct.Struct("<Q")
_RING = _HEADER.pack(0)
_FIRST_READ_BYTES = 1 << 14
_PIPE_BYTES = 1 << 20
_FIRST_SLEEP_SECONDS = 0.05
_yield: Callable[[], None] = getattr(os, "sched_yield", partial(time.sleep, 0))
_now, _now_ns = time.perf_counter, time.perf_counter_ns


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


class Channel:
    """End 0 or 1. It never blocks longer than it is told to, even in the middle of a message."""

    def __init__(self, handles: tuple[int, int], memory: mmap.mmap, end: int) -> None:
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
        self._memory: Any = memory
        mine, theirs = end * _MAILBOX_BYTES, (1 - end) * _MAILBOX_BYTES
        self._inbox: Any = memoryview(memory)[mine : mine + _TEXT].cast("q")
        self._outbox: Any = memoryview(memory)[theirs : theirs + _TEXT].cast("q")
        self._in_text, self._out_text = mine + _TEXT, theirs + _TEXT
        self._capacity = _MAILBOX_BYTES - _TEXT if USE_MAILBOXES else 0
        #: Bytes moved through the pipe so far, which shows that a slow transfer is not a stall.
        self.traffic = 0
        #: True from when `receive` starts to take a message until it waits again, or `send` is called.
        #: An interrupt in that time may have lost some of it.
        self.taking = False

    @property
    def has_news(self) -> bool:
        """Whether ``receive`` would find anything, be it only a part of a message or the end."""
        return bool(self._inbox[_LENGTH] > 0 or self._pipe_has_news())

    def delay(self, now: float) -> float:
        """How long before ``now``, by ``time.perf_counter``, the latest message was sent."""
        sent: int = self._inbox[_SENT]
        return now - sent * 1e-9

    def send(self, message: bytes, keep_trying: Callable[[], bool] = lambda: True) -> bool:
        """Send ``message``, and return whether the other end was asleep.

        While that end takes nothing, this goes on for as long as ``keep_trying()``.
        """
        outbox, length, self.taking = self._outbox, len(message), False
        outbox[_SENT] = _now_ns()
        if length > self._capacity:
            asleep, outbox[_LENGTH] = outbox[_ASLEEP], _IN_PIPE
            if length < _PIPE_BYTES:
                self._write_all(_HEADER.pack(length) + message, keep_trying)
            else:
                _widen(self.handles[1])
                self._write_all(_HEADER.pack(length), keep_trying)
                self._write_all(message, keep_trying)
            return bool(asleep)
        start = self._out_text
        self._memory[start : start + length] = message
        outbox[_LENGTH] = length
        if outbox[_ASLEEP]:
            self._write_all(_RING, keep_trying)
            return True
        return False

    def receive(self, spin: float, sleep: float | None) -> bytes | bytearray | None:
        """The next message, or None if it is not whole after polling, then sleeping, for so many seconds.

        Waking from sleep takes longer than a cheap step. Yielding between polls leaves the core to whoever
        has work, without which polling collapses when processes outnumber cores. Raises EOFError at the end.
        """
        inbox = self._inbox
        if spin and not inbox[_LENGTH]:
            until = _now() + spin
            _yield()
            while not inbox[_LENGTH] and _now() < until:
                _yield()
        while (length := inbox[_LENGTH]) <= 0:
            if not self._sleep(sleep) and inbox[_LENGTH] <= 0:
                return None
            self.taking = True
            if (piped := self._read_pipe()) is not None:
                inbox[_LENGTH] = _EMPTY
                return piped
            self.taking = False
        self.taking = True
        inbox[_LENGTH] = _EMPTY
        start = self._in_text
        message: bytes = self._memory[start : start + length]
        return message

    def close(self) -> None:
        handles, self.handles = self.handles, (-1, -1)
        # The numbers may be given to other files, so nothing may use them again.
        self._read, self._write = partial(os.read, -1), partial(os.write, -1)
        self._readable, self._memory = lambda wait: True, None
        self._inbox, self._outbox, self._capacity = [_EMPTY, 0, 0], [_EMPTY, 0, 0], 0
        if self._socket is not None:
            self._socket.close()
        else:
            close_handles(handles)

    def _pipe_has_news(self) -> bool:
        # With a poller of its own: a signal handler that closes the pool may have interrupted a sleep.
        return self.handles[0] == -1 or bool(_watcher(self.handles[:1])(0))

    def _sleep(self, seconds: float | None) -> bool:
        """Whether the pipe has something. It may return early for a message in the mailbox."""
        if seconds == 0:
            return self._pipe_has_news()
        inbox = self._inbox
        inbox[_ASLEEP] = 1
        try:
            # A message that comes just as the flag goes up may not ring, so the first sleep is bounded.
            if inbox[_LENGTH] <= 0 and self._readable(1000 * (seconds or _FIRST_SLEEP_SECONDS)):
                return True
            return seconds is None and inbox[_LENGTH] <= 0 and bool(self._readable(None))
        finally:
            inbox[_ASLEEP] = 0

    def _read_pipe(self) -> bytearray | None:
        try:
            data = self._read(_PIPE_BYTES if self._unread else _FIRST_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            raise EOFError from error
        if not data:
            if self._inbox[_LENGTH] > 0:
                return None  # its last words are in the mailbox
            raise EOFError
        unread = self._unread
        unread += data
        self.traffic += len(data)
        while unread.startswith(_RING):
            del unread[: len(_RING)]
        if len(unread) < _HEADER.size or _HEADER.unpack_from(unread)[0] > len(unread) - _HEADER.size:
            return None
        self._unread = bytearray()
        del unread[: _HEADER.size]
        return unread

    def _write_all(self, data: bytes, keep_trying: Callable[[], bool]) -> None:
        rest, writable = memoryview(data), None
        while True:
            with suppress(BlockingIOError):
                sent = self._write(rest)
                self.traffic += sent
                if not (rest := rest[sent:]):
                    return
            writable = writable or _watcher(self.handles[1:], writing=True)
            if not writable(50) and not keep_trying():
                return


def wait_for_any(channels: Sequence[Channel], seconds: float) -> None:
    """Sleep until one of these has news."""
    inboxes, handles = [each._inbox for each in channels], [each.handles[0] for each in channels]
    try:
        for inbox in inboxes:
            inbox[_ASLEEP] = 1
        if -1 not in handles and all(inbox[_LENGTH] <= 0 for inbox in inboxes):
            _watcher(handles)(seconds * 1000)
    finally:
        for inbox in inboxes:
            inbox[_ASLEEP] = 0
