"""Whole messages over a pipe."""

from typing import IO

_HEADER = 4


def write_frame(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_HEADER) + message)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes:
    """Raises ``EOFError`` once the other end is gone."""
    header = pipe.read(_HEADER)
    size = int.from_bytes(header)
    message = pipe.read(size)
    if len(header) < _HEADER or len(message) < size:
        raise EOFError
    return message
