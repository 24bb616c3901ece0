"""The record that ``deeprl-tasks run`` keeps beside its logs, and that ``report`` reads."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from deeprl_tasks import __version__
from deeprl_tasks.cli.run.game import Game
from deeprl_tasks.common.json_values import plain

_FORMAT = 1


class Record:
    """The settings, the status and the totals of one run, and the JSON file that holds them."""

    def __init__(self, settings: dict[str, Any], log_dir: Path | None) -> None:
        self.status = "running"
        #: The signal or the error that ended the run.
        self.reason: str | None = None
        self.games: list[Game] = []
        self._settings = settings
        self._started = datetime.now(UTC)
        # The name starts with the time, because `report` takes the last name as the latest run.
        name = f"run-{self._started:%Y%m%d-%H%M%S-%f}-{os.urandom(3).hex()}.json"
        self.path = log_dir and log_dir / name
        self._environment = _environment() if log_dir else {}

    def summary(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "status": self.status,
            "reason": self.reason,
            "started": self._started.isoformat(timespec="seconds"),
            "steps": sum(game.steps for game in self.games),
            "episodes": sum(game.episodes for game in self.games),
            "settings": self._settings,
            "games": [game.summary() for game in self.games],
        }

    def write(self) -> None:
        """Replace the file atomically. A run that started no game leaves none."""
        if self.path is None or not self.games:
            return
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(plain(self.summary() | self._environment), indent=2, default=str) + "\n")
        draft.replace(self.path)


def _environment() -> dict[str, Any]:
    # Every package, since a user's task or policy may depend on any.
    versions = {"python": platform.python_version(), "deeprl_tasks": __version__}
    installed = [(each.metadata["Name"], each.version) for each in metadata.distributions()]
    for name, version in sorted((each for each in installed if each[0]), key=lambda each: each[0].lower()):
        versions.setdefault(name, version)  # of two copies, the first on the path is the one in use
    return {"platform": platform.platform(), "versions": versions}
