"""The envelope of a snapshot: a version and a checksum, as a ``state_dict`` or as a file."""

import os
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from deeprl_tasks.errors import SnapshotError
from deeprl_tasks.pool.snapshots import codec

VERSION = 1

_MAGIC = b"deeprl_tasks snapshot\n"
_VERSION_FIELD = struct.Struct("<I")


def seal(tree: Any) -> dict[str, Any]:
    # A zlib stream knows where it ends, and carries its own checksum.
    return {"version": VERSION, "data": zlib.compress(codec.encode(tree), level=1)}


def unseal(state: Any, source: str) -> Any:
    """The tree in a ``state_dict``. ``source`` names where that came from, for errors."""
    if not (
        isinstance(state, Mapping)
        and type(state.get("version")) is int
        and isinstance(state.get("data"), bytes)
    ):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise SnapshotError(f"Expected a pool's state_dict(), but found {found}.")
    if not 1 <= state["version"] <= VERSION:
        raise SnapshotError(
            f"{source} has format version {state['version']}, but this release reads up to {VERSION}. "
            "If a newer release made it, upgrade deeprl_tasks."
        )
    try:
        return codec.decode(zlib.decompress(state["data"]))
    except (zlib.error, struct.error, ValueError, TypeError, LookupError, RecursionError) as error:
        raise SnapshotError(f"{source} is truncated or damaged ({error}). Load an earlier one.") from error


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
        draft.replace(target)
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()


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
        return {"version": _VERSION_FIELD.unpack(version)[0], "data": file.read()}
