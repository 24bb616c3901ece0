"""Stable-Baselines3's ``Monitor`` in a pool, where it writes its own file as it does anywhere else.

A pool builds a task again after a failure and for a load, and then replays it. Three rules keep that from
showing in the file:

- a task that is built again appends to its file;
- a row waits until its worker has finished the request, since a request that fails may be sent again;
- a snapshot holds the file's text, since a new pool has emptied the file by the time that it loads one.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from deeprl_tasks.common.layers import class_at

_MODULE = "stable_baselines3.common.monitor"


@contextmanager
def appending() -> Iterator[None]:
    """A ``Monitor`` that is built in this block leaves the rows in its file."""
    writer_class = import_module(_MODULE).ResultsWriter
    construct = writer_class.__init__

    def construct_to_append(writer: Any, *args: Any, **kwargs: Any) -> None:
        construct(writer, *args[:3], **kwargs | {"override_existing": False})
        if not writer.file_handler.tell():  # a new file, which needs its header
            writer.close()
            construct(writer, *args, **kwargs)

    writer_class.__init__ = construct_to_append
    try:
        yield
    finally:
        writer_class.__init__ = construct


def monitors_among(layers: Iterable[Any]) -> list[Any]:
    return [layer for layer in layers if isinstance(layer, class_at(f"{_MODULE}.Monitor") or ())]


def hold_rows(layers: Iterable[Any], hold: Callable[[Callable[[], None]], None]) -> tuple[str, ...]:
    """Have the monitors among ``layers`` give ``hold`` a function that writes each row.

    Returns the paths of their files.
    """
    writer_class = class_at(f"{_MODULE}.ResultsWriter")
    return tuple(
        _hold_rows_of(monitor.results_writer, monitor.t_start, hold)
        for monitor in monitors_among(layers)
        if type(monitor.results_writer) is writer_class
    )


def _hold_rows_of(writer: Any, t_start: float, hold: Callable[[Callable[[], None]], None]) -> str:
    path: str = writer.file_handler.name
    writer.close()
    # Opened again to append, so that tasks which share the file do not write over each other's rows.
    writer.__init__(path, extra_keys=writer.logger.fieldnames[3:], override_existing=False)

    def write(row: dict[str, Any], ended: float) -> None:
        if (start := header_value(path, "t_start")) not in (None, t_start):
            row["t"] = round(ended - start, 6)
        type(writer).write_row(writer, row)

    writer.write_row = lambda row: hold(partial(write, dict(row), time.time()))
    return path


def header_value(path: str, key: str) -> Any:
    """What the file's header has for ``key``, or None. An earlier monitor may have begun the file."""
    with suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
        return json.loads(file.readline()[1:])[key]
    return None


def texts_of(paths: Iterable[str]) -> dict[str, bytes]:
    """The whole lines of each file, for a snapshot. One on another machine of a cluster is left out."""
    texts = {path: Path(path).read_bytes() for path in paths if Path(path).is_file()}
    return {path: text[: text.rfind(b"\n") + 1] for path, text in texts.items()}


def put_back(texts: Mapping[str, bytes], paths: Iterable[str]) -> None:
    """Give each file that has only its header the text that a snapshot holds of it."""
    for path, present in texts_of(path for path in paths if path in texts).items():
        if present.startswith(b"#") and present.count(b"\n") == 2:
            Path(path).write_bytes(texts[path])
