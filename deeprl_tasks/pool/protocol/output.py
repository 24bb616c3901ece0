"""Brings a worker's log records to the caller's handlers, and its prints to streams such as Jupyter's."""

import copy
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

_STREAMS = {"stdout": 1, "stderr": 2}
_PLAIN = (str, int, float, bool, type(None))


class Printed(NamedTuple):
    """Text for the caller's ``sys.stdout`` or ``sys.stderr``."""

    stream: str
    text: str


class Logged(NamedTuple):
    """The attributes of a log record, and the handlers that have had it in the worker."""

    attributes: dict[str, Any]
    handled_by: set[tuple[str, ...]]


Output: TypeAlias = Printed | Logged
Send: TypeAlias = Callable[[Output], None]


class _LoggerSettings(NamedTuple):
    """One of the caller's loggers."""

    level: int
    propagate: bool
    disabled: bool
    has_handlers: bool


@dataclass(frozen=True)
class OutputSettings:
    """What the caller logs, and where it prints."""

    #: By name, which is empty for the root. Those with the default settings are left out.
    loggers: dict[str, _LoggerSettings]
    disabled_level: int
    captures_warnings: bool
    #: The streams that the program has replaced, so that writing to their descriptors would miss them.
    replaced_streams: list[str]

    @classmethod
    def of_this_process(cls) -> "OutputSettings":
        loggers = {
            name: _LoggerSettings(each.level, each.propagate, each.disabled, bool(_real_handlers(each)))
            for name, each in _loggers()
        }
        return cls(
            {name: each for name, each in loggers.items() if not name or each != (0, True, False, False)},
            logging.root.manager.disable,
            vars(logging).get("_warnings_showwarning") is not None,
            [name for name in _STREAMS if getattr(sys, name) is not getattr(sys, f"__{name}__")],
        )

    def apply(self, send: Send, forked: bool) -> None:
        """In a worker: log what the caller does, and pass it on with ``send``."""
        forwarder = _Forwarder(send)
        for name, settings in self.loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(settings.level)
            logger.propagate, logger.disabled = settings.propagate, settings.disabled
            if settings.has_handlers:
                # A fork has copies of the caller's handlers, whose streams and lists the caller never sees.
                logger.handlers = [forwarder] if forked or not name else [*logger.handlers, forwarder]
        logging.disable(self.disabled_level)
        if self.captures_warnings:
            logging.captureWarnings(True)
        for name in _STREAMS:
            if name in self.replaced_streams:
                raw: Any = _ForwardingStream(name, send)
                setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "replace", "\n", line_buffering=True))
            else:
                # A whole line is one write, so the lines of several workers do not mix.
                with suppress(AttributeError):
                    getattr(sys, name).reconfigure(line_buffering=True, write_through=False)


def deliver(output: Output) -> None:
    """In the caller: print or log what a worker has sent."""
    if isinstance(output, Printed):
        with suppress(AttributeError, OSError, ValueError):  # the stream is None, or closed
            stream = getattr(sys, output.stream)
            stream.write(output.text)
            stream.flush()
        return
    record = logging.makeLogRecord(output.attributes)
    logger = logging.getLogger(record.name)
    if logger.filter(record):
        for key, handler in _handlers_above(logger):
            # A module that adds a handler as it is imported has done so in both processes.
            if record.levelno >= handler.level and key not in output.handled_by:
                handler.handle(record)


class _Forwarder(logging.Handler):
    """Stands in a worker wherever the caller has handlers."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()
        self._latest: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record is self._latest:  # it has come here through a logger further down
            return
        self._latest = record
        try:
            if os.getpid() != self._pid:  # a task has forked
                sys.stderr.write(f"{self.format(record)}\n")
                return
            own = _handlers_above(logging.getLogger(record.name))
            handled_by = {key for key, each in own if each is not self and record.levelno >= each.level}
            self._send(Logged(self._attributes(record), handled_by))
        except Exception:
            self.handleError(record)

    def _attributes(self, record: logging.LogRecord) -> dict[str, Any]:
        """Only plain data, so that the caller can surely load it."""
        record = copy.copy(record)
        self.format(record)  # sets `message` and `exc_text`
        record.msg, record.args, record.exc_info = record.message, None, None
        return {name: _plain(value) for name, value in vars(record).items()}


class _ForwardingStream(io.RawIOBase):
    """Sends what is written to it. Code that asks for the descriptor gets the process's own."""

    def __init__(self, name: str, send: Send) -> None:
        self.name, self._send, self._pid = name, send, os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STREAMS[self.name]

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # a task has forked
            return os.write(self.fileno(), data)
        self._send(Printed(self.name, bytes(data).decode(errors="replace")))
        return len(data)


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    return _plain(value.tolist()) if hasattr(type(value), "tolist") else str(value)


def _loggers() -> list[tuple[str, logging.Logger]]:
    named = list(logging.root.manager.loggerDict.items())
    return [("", logging.root), *((name, each) for name, each in named if isinstance(each, logging.Logger))]


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]


def _handlers_above(logger: logging.Logger | None) -> Iterator[tuple[tuple[str, ...], logging.Handler]]:
    """The handlers that a record of ``logger`` reaches, each with a key that its twin elsewhere has too."""
    while logger is not None:
        for handler in _real_handlers(logger):
            target = getattr(getattr(handler, "stream", None), "name", "")
            target = getattr(handler, "baseFilename", str(target).strip("<>"))
            yield (logger.name, type(handler).__name__, target), handler
        logger = logger.parent if logger.propagate else None
