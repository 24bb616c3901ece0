"""The record that ``deeprl-tasks run`` keeps beside its logs, and that ``report`` reads."""

import json
import os
import platform
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from deeprl_tasks import __version__
from deeprl_tasks.cli.run.settings import Settings
from deeprl_tasks.common.json_values import plain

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
        self._environment = _environment() if settings.log_dir else {}

    @property
    def was_finished(self) -> bool:
        """Whether an earlier command has played the whole of this run."""
        return self._earlier.get("status") == "finished" and all(map(self.has_finished, self.settings.names))

    def has_finished(self, name: str) -> bool:
        return name in self.games and self.games[name][self.settings.unit] == self.settings.budget

    def changed_versions(self) -> dict[str, str]:
        """The packages whose version is not the one that the run started with."""
        first, present = self._earlier.get("versions", {}), self._environment["versions"]
        return {name: version for name, version in present.items() if first.get(name, version) != version}

    def update(self, game: dict[str, Any]) -> None:
        self.games[game["name"]], self.played = plain(game), True

    def summary(self) -> dict[str, Any]:
        resumed = self._earlier.get("resumed", [])
        if self._earlier and self.played:
            resumed = [*resumed, {"started": self._now, "versions": self.changed_versions()}]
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
        environment = {key: self._earlier.get(key, value) for key, value in self._environment.items()}
        draft = self.path.with_suffix(".new")
        with draft.open("w") as file:
            file.write(json.dumps(self.summary() | environment, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
        draft.replace(self.path)


def latest_record(log_dir: Path) -> Path | None:
    return max(log_dir.glob("run-*.json"), default=None)


def read_record(path: Path) -> dict[str, Any]:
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
    installed = [(each.metadata["Name"], each.version) for each in metadata.distributions()]
    for name, version in sorted((each for each in installed if each[0]), key=lambda each: each[0].lower()):
        versions.setdefault(name, version)  # of two copies, the first on the path is the one in use
    return {"platform": platform.platform(), "versions": versions}
