"""A snapshot as a ``state_dict`` or as a file: its version, its compression and the limit on its size."""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deeprl_tasks.common.files import replace_file
from deeprl_tasks.common.notices import notice
from deeprl_tasks.errors import SnapshotError
from deeprl_tasks.pool.caller.snapshots import codec, schema

VERSION = 3
LIMIT_VARIABLE = "DEEPRL_TASKS_MAX_SNAPSHOT_MIB"
DEFAULT_LIMIT_MIB = 1024

_MAGIC = b"deeprl_tasks snapshot\n"
_VERSION_FIELD = struct.Struct("<I")
_CAPTURE_MAGIC = b"deeprl_tasks capture\n"
_CAPTURE_HEADER = struct.Struct(f"<{len(_CAPTURE_MAGIC)}sII")
# zlib inflates by a factor of about 1,000 at most, so one piece gives 4 MiB at most.
_PIECE_BYTES = 4096


def seal(tree: Any) -> dict[str, Any]:
    """``tree`` as a ``state_dict``. Warns if it is too large to load under the present limit."""
    data = codec.encode(tree)
    if _size_with_tasks(data, tree) > (limit := _limit()):
        notice(f"This snapshot inflates to over {limit >> 20} MiB. To load it, raise {LIMIT_VARIABLE}.")
    # A zlib stream knows where it ends, and carries its own checksum.
    return {"version": VERSION, "data": zlib.compress(data, level=1)}


def unseal(state: Any, source: str) -> Any:
    """The pool's snapshot in a ``state_dict``. ``source`` names where that came from, for errors."""
    if not (
        isinstance(state, Mapping)
        and type(state.get("version")) is int
        and isinstance(state.get("data"), bytes)
    ):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise SnapshotError(f"Expected a pool's state_dict(), but found {found}.")
    _check_version(state["version"], source)
    snapshot = inflate(state["data"], source)
    with _reading(source):
        schema.check_pool(snapshot)
        for task, record in enumerate(snapshot["tasks"]):
            schema.check_task(codec.decode(record), f"tasks[{task}]")
        for place, rollout in enumerate(snapshot.get("undelivered", ())):
            schema.check_rollout(codec.decode(rollout), len(snapshot["tasks"]), f"undelivered[{place}]")
    return snapshot


def inflate(stream: bytes, source: str) -> Any:
    """The tree in the ``data`` of a ``state_dict``, whatever its layout."""
    limit = _limit()
    with _reading(source):
        # Measure first and keep nothing, so that a stream over the limit takes no memory.
        size, inflater = 0, zlib.decompressobj()
        for start in range(0, len(stream), _PIECE_BYTES):
            size += len(inflater.decompress(stream[start : start + _PIECE_BYTES]))
            _check_size(size, limit, source)
            if inflater.eof:
                break
        data = zlib.decompress(stream, bufsize=size)
        _check_size(size + codec.object_bytes(data), limit, source)
        tree = codec.decode(data)
        _check_size(_size_with_tasks(data, tree), limit, source)
    return tree


def seal_capture(encoded: bytes) -> bytes:
    """One task's encoded record as a capture. It is not compressed, since restoring must be quick."""
    return _CAPTURE_HEADER.pack(_CAPTURE_MAGIC, VERSION, zlib.crc32(encoded)) + encoded


def unseal_capture(capture: bytes) -> dict[str, Any]:
    if not capture.startswith(_CAPTURE_MAGIC):
        raise SnapshotError(f"Expected bytes that capture() gave, but found {capture[:20]!r}...")
    with _reading("The capture"):
        _, version, checksum = _CAPTURE_HEADER.unpack_from(capture)
        _check_version(version, "The capture")
        encoded = capture[_CAPTURE_HEADER.size :]
        if zlib.crc32(encoded) != checksum:
            raise ValueError("its checksum is wrong")
        _check_size(len(encoded) + codec.object_bytes(encoded), _limit(), "The capture")
        record: dict[str, Any] = codec.decode(encoded)
        schema.check_capture(record)
    return record


def write(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(_MAGIC + _VERSION_FIELD.pack(state["version"]))
            file.write(state["data"])
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        replace_file(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(Path(path).expanduser(), "rb") as file:
        magic, version = file.read(len(_MAGIC)), file.read(_VERSION_FIELD.size)
        if not _MAGIC.startswith(magic):
            raise SnapshotError(
                f"{path} is not a pool's snapshot: it starts with {magic!r}. Give a file that save() wrote; "
                "a state_dict from a checkpoint goes to load_state_dict()."
            )
        if len(version) < _VERSION_FIELD.size:
            raise SnapshotError(f"{path} is empty or truncated. Load an earlier snapshot.")
        _check_size(os.fstat(file.fileno()).st_size, _limit(), os.fspath(path))
        return {"version": _VERSION_FIELD.unpack(version)[0], "data": file.read()}


@contextmanager
def _reading(source: str) -> Iterator[None]:
    """Turn whatever bad bytes make the decoder raise into a ``SnapshotError``."""
    try:
        yield
    except SnapshotError:
        raise
    except schema.WrongLayout as error:
        raise SnapshotError(
            f"{source} is not a pool's snapshot: {error}. Give one that save() or state_dict() made."
        ) from None
    except Exception as error:
        raise SnapshotError(f"{source} is truncated or damaged ({error}). Load an earlier one.") from error


def _check_version(version: int, source: str) -> None:
    if not 1 <= version <= VERSION:
        raise SnapshotError(
            f"{source} has format version {version}, but this release reads up to {VERSION}. "
            "If a newer release made it, upgrade deeprl_tasks."
        )


def _limit() -> int:
    chosen = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MIB)
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number of at least 1, but is {chosen!r}.")
    return int(chosen) << 20


def _size_with_tasks(data: bytes, tree: Any) -> int:
    """The inflated size of ``tree``, once the records of its tasks and rollouts are decoded too."""
    lists = [tree.get("tasks"), tree.get("undelivered")] if isinstance(tree, dict) else []
    nested = [
        record for each in lists if isinstance(each, list) for record in each if isinstance(record, bytes)
    ]
    return len(data) + sum(map(codec.object_bytes, (data, *nested)))


def _check_size(size: int, limit: int, source: str) -> None:
    if size > limit:
        raise SnapshotError(
            f"{source} inflates to more than the limit of {limit >> 20} MiB. If you trust it, set the "
            f"environment variable {LIMIT_VARIABLE} to a higher number of MiB."
        )
