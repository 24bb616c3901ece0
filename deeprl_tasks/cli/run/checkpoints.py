"""The checkpoint files of one game.

A game is the same under any budget until the first task has played its share. From then on some tasks stand
still, which they would not do under a larger budget. So there are two files:

- the main one is from a moment before any task stood still, and a larger budget goes on from it;
- the *ending* is from a later moment, and serves only the budget that it was played with.
"""

from pathlib import Path
from typing import Any

import click

from deeprl_tasks.cli.run.settings import LOCK, Settings
from deeprl_tasks.errors import SnapshotError
from deeprl_tasks.monitor.writer import safe_name
from deeprl_tasks.pool.caller.snapshots import codec, files


class Checkpoints:
    """Saves and finds the states of the game ``name``, in a run that has a log folder."""

    def __init__(self, settings: Settings, name: str) -> None:
        folder = Path(settings.log_dir or "", LOCK.parent)
        stem = f"{settings.names.index(name)}-{safe_name(name)}"  # two names may have one safe form
        self._main, self._ending = folder / f"{stem}.checkpoint", folder / f"{stem}-ending.checkpoint"
        self._budget = settings.budget

    def exist(self) -> bool:
        return self._main.exists()

    def save(self, state: dict[str, Any], is_ending: bool) -> None:
        """Killed at any moment, this leaves the earlier checkpoint or the new one."""
        try:
            sealed = files.seal({"budget": self._budget, "game": state})
        except codec.NotPlainData as error:
            raise click.ClickException(
                f"Cannot save the policy's state: {error}. It may hold only numbers, text, bytes, numpy "
                "arrays and generators, and lists, tuples, sets and dicts of these."
            ) from None
        files.write(self._ending if is_ending else self._main, sealed)
        if not is_ending:
            self._ending.unlink(missing_ok=True)

    def latest(self) -> dict[str, Any]:
        """The latest state that the game, with its present budget, passes through."""
        saved = _read(self._ending) if self._ending.exists() else None
        if saved is None or saved["budget"] != self._budget:
            saved = _read(self._main)
        state: dict[str, Any] = saved["game"]
        return state


def _read(path: Path) -> dict[str, Any]:
    try:
        saved = files.inflate(files.read(path)["data"], str(path))
    except SnapshotError as error:
        if files.LIMIT_VARIABLE in str(error):
            raise
        saved = None
    if not (isinstance(saved, dict) and saved.keys() == {"budget", "game"}):
        raise click.ClickException(
            f"Cannot resume, because {path} is truncated, damaged or not a checkpoint. Restore it from a "
            "backup, or choose another --log-dir to start again."
        )
    return saved
