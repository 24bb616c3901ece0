"""The record that ``deeprl-tasks run`` keeps beside its logs, and going on from an earlier command's."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from deeprl_tasks import __version__
from deeprl_tasks.cli.run.checkpoints import Checkpoints
from deeprl_tasks.cli.run.settings import LOCK, Settings
from deeprl_tasks.common.files import replace_file
from deeprl_tasks.common.json_values import plain
from deeprl_tasks.monitor.writer import SUFFIX
from deeprl_tasks.report.folders import episode_files
from deeprl_tasks.report.run_records import record_paths

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_FORMAT = 1


class Record:
    """The settings, the status and the totals of one run, and the JSON file that holds them.

    A resumed run keeps its record: ``earlier`` is the content of the file at ``path``.
    """

    def __init__(
        self, settings: Settings, path: Path | None = None, earlier: dict[str, Any] | None = None
    ) -> None:
        now, earlier = datetime.now(UTC), earlier or {}
        self.status = "running"
        #: The signal or the error that ended the run.
        self.reason: str | None = None
        #: The summary of each game that has begun, by name.
        self.games: dict[str, dict[str, Any]] = {game["name"]: game for game in earlier.get("games", ())}
        #: Whether this command has begun or continued a game.
        self.played = False
        # The name starts with the time, because `report` takes the last name as the latest run.
        name = f"run-{now:%Y%m%d-%H%M%S-%f}-{os.urandom(3).hex()}.json"
        self.path = path or (settings.log_dir and settings.log_dir / name)
        self.settings, self._earlier = settings, earlier
        # The policy's files are read before it can write any, and stay as they were at the first start.
        files = earlier.get("settings", settings.stored).get("policy_files", {})
        self._stored = settings.stored | {"policy_files": files}
        self._now = now.isoformat(timespec="seconds")

    @property
    def was_finished(self) -> bool:
        """Whether an earlier command has played the whole of this run."""
        return self._earlier.get("status") == "finished" and all(map(self.has_finished, self.settings.names))

    def has_finished(self, name: str) -> bool:
        return name in self.games and self.games[name][self.settings.unit] == self.settings.budget

    def update(self, game: dict[str, Any]) -> None:
        self.games[game["name"]], self.played = plain(game), True

    def summary(self) -> dict[str, Any]:
        resumed = self._earlier.get("resumed", [])
        if self._earlier and self.played:
            first, present = self._earlier.get("versions", {}), _environment()["versions"]
            changed = {
                name: version for name, version in present.items() if first.get(name, version) != version
            }
            resumed = [*resumed, {"started": self._now, "versions": changed}]
        return {
            "format": _FORMAT,
            "status": self.status,
            "reason": self.reason,
            "started": self._earlier.get("started", self._now),
            "resumed": resumed,
            "steps": sum(game["steps"] for game in self.games.values()),
            "episodes": sum(game["episodes"] for game in self.games.values()),
            "settings": self._stored,
            "games": list(self.games.values()),
        }

    def write(self) -> None:
        """Replace the file atomically. A command that got nowhere leaves none, or the earlier one."""
        if self.path is None or not (self.played or self.status == "finished"):
            return
        environment = {key: self._earlier.get(key, value) for key, value in _environment().items()}
        draft = self.path.with_suffix(".new")
        with draft.open("w") as file:
            file.write(json.dumps(self.summary() | environment, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
        replace_file(draft, self.path)


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        problem = f"it is not JSON ({error})"
    else:
        match record:
            case {"format": int(version)} if version > _FORMAT:
                problem = f"it has format {version}, and this deeprl_tasks reads up to {_FORMAT}"
            case {"settings": {"seed": int(), "steps": _, "episodes": _}, "games": list()}:
                return record
            case _:
                problem = "it lacks the settings or the games"
    raise click.ClickException(
        f"Cannot resume from {path}: {problem}. Restore it, or choose another --log-dir."
    )


@cache
def _environment() -> dict[str, Any]:
    # Every package, since a user's task or policy may depend on any.
    versions = {"python": platform.python_version(), "deeprl_tasks": __version__}
    headers = (each.metadata for each in metadata.distributions())  # each access parses a file anew
    installed = [(each["Name"], each["Version"]) for each in headers]
    for name, version in sorted((each for each in installed if each[0]), key=lambda each: each[0].lower()):
        versions.setdefault(name, version)  # of two copies, the first on the path is the one in use
    return {"platform": platform.platform(), "versions": versions}


@contextmanager
def open_record(settings: Settings, seed_is_given: bool) -> Iterator[Record]:
    """A new record or, with ``--resume``, that of the run in the log folder, which is locked meanwhile."""
    log_dir = settings.log_dir
    if log_dir and settings.resume:
        (log_dir / LOCK.parent).mkdir(parents=True, exist_ok=True)
        with (log_dir / LOCK).open("a") as file:
            _lock(file.fileno(), log_dir)
            yield _record_to_resume(log_dir, settings, seed_is_given)
        return
    if log_dir and log_dir.is_dir() and (record_paths(log_dir) or episode_files(log_dir)):
        click.echo(
            f"Warning: {log_dir} already holds an earlier run, and this one starts from the beginning beside "
            "it. Give each run a --log-dir of its own, or use --resume to continue a run.",
            err=True,
        )
    yield Record(settings)


def _lock(descriptor: int, log_dir: Path) -> None:
    """Keep a second ``run --resume`` out of the folder. The system frees the lock when this process dies."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise click.ClickException(
            f"Another command is playing the run in {log_dir}. Wait for it to end, or stop it."
        ) from None
    except OSError:
        pass  # some file systems of clusters have no locks


def _record_to_resume(log_dir: Path, settings: Settings, seed_is_given: bool) -> Record:
    """The record of the run in ``log_dir`` if ``settings`` can continue it, or a new one if there is none."""
    if not (paths := record_paths(log_dir)):
        _remove_false_starts(log_dir)
        return Record(settings)
    earlier = _read_record(paths[-1])
    if not seed_is_given:
        settings = replace(settings, seed=earlier["settings"]["seed"])
    if differences := settings.differences(earlier["settings"]):
        raise click.UsageError(
            "\n  ".join([f"The run in {log_dir} was started with other settings:", *differences])
            + "\nRepeat those to continue it; only the budget may grow. Or choose another --log-dir."
        )
    record = Record(settings, paths[-1], earlier)
    for name in record.games:
        has_checkpoint = earlier["settings"].get("resume") and Checkpoints(settings, name).exist()
        if not (has_checkpoint or record.has_finished(name)):
            raise click.UsageError(
                f"The run in {log_dir} has no checkpoint of {name}: it was started without --resume, or its "
                f"{LOCK.parent} folder is gone. To start again, move {log_dir} away or choose another "
                "--log-dir."
            )
    return record


def _remove_false_starts(log_dir: Path) -> None:
    """A run that is killed before it has a record leaves an episode file with a header and no rows."""
    paths = episode_files(log_dir)
    if any(not path.name.endswith(SUFFIX) or path.read_bytes().count(b"\n") > 2 for path in paths):
        raise click.UsageError(
            f"{log_dir} already holds episodes, but no record of a run to resume. Choose another --log-dir."
        )
    for path in paths:
        path.unlink()
