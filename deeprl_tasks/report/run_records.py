"""Reads the ``run-*.json`` records that ``deeprl-tasks run`` keeps beside its episode files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from deeprl_tasks.common.notices import notice


class GameRecord(NamedTuple):
    """What the record of one run says about one of its games."""

    #: The name in the episode files. None if the record lists no games, and so stands for any.
    game: str | None
    status: str
    #: These include the steps of unfinished episodes.
    steps: int
    #: Whether the run was to play a number of whole episodes, and not a number of steps.
    in_episodes: bool
    #: The options that the task was built with.
    options: dict[str, Any]


def read_records(folder: Path) -> list[GameRecord]:
    """An entry for each game of each run into ``folder``, the oldest run first."""
    found: list[GameRecord] = []
    for path in record_paths(folder):
        try:
            found += _games_in(json.loads(path.read_bytes()))
        except ValueError as error:
            notice(f"Cannot tell from {path} whether its run finished: {error}.")
    return found


def record_paths(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.glob("run-*.json")))  # their names start with the time


def _games_in(record: Any) -> Iterator[GameRecord]:
    status, settings = _entry(record, "status", ""), _entry(record, "settings", {})
    unit = "episodes" if _entry(settings, "episodes", 0) else "steps"
    options = _entry(settings, "options", {})
    games = _entry(record, "games", []) or [record]
    for game in games if status else ():
        # Games are played in turn, so an early one may be complete although the run stopped later.
        complete = game is not games[-1] and 0 < _entry(settings, unit, 0) <= _entry(game, unit, 0)
        name, steps = _entry(game, "game", "") or None, _entry(game, "steps", 0)
        yield GameRecord(name, "finished" if complete else status, steps, unit == "episodes", options)


def _entry(mapping: Any, key: str, default: Any) -> Any:
    """``mapping[key]`` if it has the type of ``default``. Other programs also name files ``run-*.json``."""
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, type(default)) else default
