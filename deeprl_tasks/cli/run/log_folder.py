"""What a run does about a log folder that is in use: warn, continue the run in it, or refuse."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from deeprl_tasks.cli.run.checkpoints import Checkpoints
from deeprl_tasks.cli.run.record import Record, latest_record, read_record
from deeprl_tasks.cli.run.settings import LOCK, Settings
from deeprl_tasks.monitor.writer import SUFFIX
from deeprl_tasks.report.reader import episode_files


def warn_if_used(log_dir: Path) -> None:
    if log_dir.is_dir() and (latest_record(log_dir) or episode_files(log_dir)):
        click.echo(
            f"Warning: {log_dir} already holds an earlier run, and this one starts from the beginning beside "
            "it. Give each run a --log-dir of its own, or use --resume to continue a run.",
            err=True,
        )


@contextmanager
def locked(log_dir: Path) -> Iterator[None]:
    """Keep a second ``run --resume`` out of the folder. The system frees the lock when this process dies."""
    (log_dir / LOCK.parent).mkdir(parents=True, exist_ok=True)
    with (log_dir / LOCK).open("w") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise click.ClickException(
                    f"Another command is playing the run in {log_dir}. Wait for it to end, or stop it."
                ) from None
            except OSError:
                pass  # some file systems of clusters have no locks
        yield


def record_to_resume(log_dir: Path, settings: Settings, seed_is_given: bool) -> Record:
    """The record of the run in ``log_dir`` if ``settings`` can continue it, or a new one if there is none."""
    path = latest_record(log_dir)
    if path is None:
        _remove_false_starts(log_dir)
        return Record(settings)
    earlier = read_record(path)
    if not seed_is_given:
        settings = replace(settings, seed=earlier["settings"]["seed"])
    if differences := settings.differences(earlier["settings"]):
        raise click.UsageError(
            "\n  ".join([f"The run in {log_dir} was started with other settings:", *differences])
            + "\nRepeat those to continue it; only the budget may grow. Or choose another --log-dir."
        )
    record = Record(settings, path, earlier)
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
