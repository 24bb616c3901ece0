"""Where the engine is, and how it gets there.

The makers' wheels stop at Python 3.10, but the engine in them is a plain C library that any Python can load.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

COMMAND = "deeprl-tasks install procgen"
VERSION = "0.10.7"
#: The platform tag and the SHA-256 of each of the makers' wheels, by system and processor.
WHEELS = {
    ("linux", "x86_64"): (
        "manylinux_2_17_x86_64.manylinux2014_x86_64",
        "4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53",
    ),
    ("darwin", "x86_64"): (
        "macosx_10_9_x86_64",
        "277c0e781dc80ec568f0da428185d0b767ff1b6610304af85c7b7522d0ecfec6",
    ),
    ("win32", "AMD64"): ("win_amd64", "a102baeb3d4dfffd2909787ef601a75f5f3988cd0f4402143684af88927d044a"),
}
_TAG, WHEEL_SHA256 = WHEELS.get((sys.platform, platform.machine()), ("", ""))
WHEEL = f"procgen-{VERSION}-cp310-cp310-{_TAG}.whl"

_LIBRARY = {"darwin": "libenv.dylib", "win32": "env.dll"}.get(sys.platform, "libenv.so")
_MANIFEST = "sizes.json"
_DRAFT = ".procgen-draft-"
_DOWNLOAD_SECONDS = 1800


class InstallError(OSError):
    """The engine could not be installed."""


class Installation(NamedTuple):
    """The paths of an installed engine: its C library, and the folder of its pictures."""

    library: Path
    assets: Path


def find_engine() -> Installation | None:
    """The engine of an importable ``procgen`` package, or else the one in the cache."""
    return _packaged() or _cached()


def install(wheel: Path | None = None) -> tuple[Installation, bool]:
    """Make sure that there is an engine. Returns it, and whether this call unpacked it."""
    if wheel is not None and WHEEL_SHA256:
        _check_hash(wheel)
    if found := find_engine():
        return found, False
    if not WHEEL_SHA256:
        raise InstallError(
            "The engine's wheels are for Linux, Windows and macOS on x86-64, but this is "
            f"{sys.platform} on {platform.machine()}. "
            "Build the makers' `procgen` package from source; it is then used as it is."
        )
    home = _home()
    with _alone_in(home.parent):
        if found := _cached():
            return found, False
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home.parent) as folder:
            draft = Path(folder)
            _unpack(wheel or _download(draft), draft / "new")
            if home.exists() and not _cached():
                home.rename(draft / "damaged")
            try:
                (draft / "new").rename(home)
            except OSError:
                if not _cached():  # on a file system without locks, another install may have finished first
                    raise
    return _layout(home), True


def _home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache).expanduser().absolute() / "deeprl_tasks" / f"procgen-{VERSION}"


def _layout(package: Path) -> Installation:
    return Installation(package / "data" / "prebuilt" / _LIBRARY, package / "data" / "assets")


def _packaged() -> Installation | None:
    # Importing the package would also need gym3 and old Gym, which the engine does not.
    spec = find_spec("procgen")
    for package in map(Path, (spec and spec.submodule_search_locations) or ()):
        prebuilt, assets = _layout(package)
        for library in (prebuilt, package / ".build" / "relwithdebinfo" / _LIBRARY):
            if library.is_file() and assets.is_dir():
                return Installation(library, assets)
    return None


def _cached() -> Installation | None:
    # A cache cleaner may delete files, and the engine exits the process if a picture is missing.
    home = _home()
    try:
        sizes = json.loads((home / _MANIFEST).read_bytes())
        whole = all(os.path.getsize(os.path.join(home, name)) == size for name, size in sizes.items())
    except (OSError, ValueError):
        return None
    return _layout(home) if whole else None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Wait for other installs, so that the wheel is fetched once, and clear away what killed ones left."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "procgen.lock").open("a")
    except OSError as error:
        raise InstallError(
            f"Cannot write to {folder} ({error.strerror}). Set XDG_CACHE_HOME to a writable folder."
        ) from error
    with lock:
        with suppress(OSError):
            _wait_for_lock(lock.fileno())
            for draft in folder.glob(f"{_DRAFT}*"):
                shutil.rmtree(draft, ignore_errors=True)
        yield


def _wait_for_lock(descriptor: int) -> None:
    """Raises ``OSError`` if the file system has no locks, and on Windows after ten seconds."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _download(folder: Path) -> Path:
    """Fetch the wheel with pip, which knows the user's index, proxy and certificates."""
    remedy = f"Get {WHEEL} some other way and run `{COMMAND} --wheel FILE`."
    if find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
    elif program := shutil.which("pip3") or shutil.which("pip"):
        pip = [program]
    else:
        raise InstallError(f"Downloading the engine needs pip, which is not installed. {remedy}")
    arguments = ["download", "--no-deps", "--no-input", "--disable-pip-version-check", "--only-binary=:all:"]
    arguments += ["--python-version=3.10", f"--dest={folder}", f"procgen=={VERSION}"]
    try:
        result = subprocess.run(
            [*pip, *arguments], capture_output=True, text=True, errors="replace", timeout=_DOWNLOAD_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise InstallError(f"pip did not get the wheel in {_DOWNLOAD_SECONDS} seconds. {remedy}") from error
    wheel = next(folder.glob("*.whl"), None)
    if result.returncode or wheel is None:
        last_words = "\n".join(result.stderr.splitlines()[-5:])
        raise InstallError(f"pip could not download procgen {VERSION}:\n{last_words}\n{remedy}")
    _check_hash(wheel)
    return wheel


def _check_hash(wheel: Path) -> None:
    with wheel.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != WHEEL_SHA256:
        raise InstallError(
            f"Expected the SHA-256 {WHEEL_SHA256}, but {wheel.name} has {found}. "
            f"Nothing was installed. The file must be the makers' {WHEEL}."
        )


def _unpack(wheel: Path, target: Path) -> None:
    sizes = {}
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            _, _, name = member.filename.partition("/")
            if not member.is_dir() and (name.startswith("data/") or name == "LICENSE"):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                sizes[name] = (target / name).write_bytes(archive.read(member))
    (target / _MANIFEST).write_text(json.dumps(sizes))
