"""Finds episode files, and merges those of a folder."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.results import Results
from deeprl_tasks.report.reader import Log, read_log
from deeprl_tasks.report.resumed import unbroken_run

# Early versions of Baselines wrote one JSON object per line.
_SUFFIXES = ("monitor.csv", "monitor.json")


def load_results(log_dir: str | os.PathLike[str]) -> Results:
    """The episodes in the files of the folder ``log_dir``, or in one such file, merged by time.

    A resumed run reads as if it had never stopped. If ``evaluate`` played any of the episodes, the column
    ``evaluation`` says which.
    """
    folder = Path(os.path.expanduser(log_dir))
    if not (folder.exists() and episode_files(folder)):
        below = next(folders_with_logs(folder))
        raise FileNotFoundError(
            f"{folder} holds no episode files (*monitor.csv). Load one run at a time, such as {below}."
        )
    return merged(read_folder(folder))


def read_folder(folder: Path) -> list[Log]:
    return unbroken_run([read_log(path) for path in episode_files(folder)])


def episode_files(folder: Path) -> list[Path]:
    """A file stands for a folder that holds only it."""
    if folder.is_file():
        return [folder]
    names = (name for name in os.listdir(folder) if name.lower().endswith(_SUFFIXES))
    # macOS and Excel leave companions with these prefixes.
    paths = (folder / name for name in sorted(names) if not name.startswith((".", "~$")))
    return [path for path in paths if not path.is_dir()]


def folders_with_logs(root: Path) -> Iterator[Path]:
    """``root`` and the folders below it, linked ones too, that hold episode files. None is an error."""
    if not root.exists():
        raise FileNotFoundError(f"There is no folder {root}.")
    seen, found = set(), False
    for folder, subfolders, _ in [(str(root), [], [])] if root.is_file() else os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        visible = (name for name in subfolders if not name.startswith("."))
        # Real folders first, so that a run keeps its name beside a link such as `latest`.
        subfolders[:] = sorted(visible, key=lambda name: (Path(folder, name).is_symlink(), name))
        if episode_files(Path(folder)):
            found = True
            yield Path(folder)
    if not found:
        raise FileNotFoundError(
            f"There are no episode files (*monitor.csv) in or below {root}. Was the task given this log_dir?"
        )


def merged(logs: list[Log]) -> Results:
    """The episodes of all ``logs``, by time. A column that some files lack has NaN for their episodes."""
    logs = [log for log in logs if log.episodes]
    parts = [log.episodes for log in logs]
    if not parts:
        return Results([], [])
    columns = {
        name: np.concatenate([part.columns.get(name, np.full(len(part), np.nan)) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.columns)
    }
    if any(log.evaluation for log in logs):
        if "evaluation" in columns:
            columns["info.evaluation"] = columns["evaluation"]
        columns["evaluation"] = np.repeat([log.evaluation for log in logs], list(map(len, parts)))
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("returns", "lengths", "times", "games")
    }
    results = Results(**arrays, columns=columns, global_steps=np.concatenate(_global_steps(logs)))
    in_order = (results.times[1:] >= results.times[:-1]).all()
    return results if in_order else results[np.argsort(results.times, kind="stable")]


def _global_steps(logs: list[Log]) -> list[NDArray[np.int64]]:
    """Each row's step, plus the steps that its game had by then in files of other tasks or runs."""
    if len({log.chain for log in logs}) == 1:
        return [log.episodes.global_steps for log in logs]
    groups = defaultdict(list)
    for log in logs:
        groups[log.game, ""].append(log)
        groups[log.game, log.chain].append(log)
    by = {key: _steps_by_time([log for log in group if not log.evaluation]) for key, group in groups.items()}
    steps = []
    for log in logs:
        others = by[log.game, ""](log.episodes.times) - by[log.game, log.chain](log.episodes.times)
        # Beside Stable-Baselines3's monitors, a pool has only evaluations, and its count includes theirs.
        includes_others = log.evaluation and log.has_steps and log.chain == log.path.name
        steps.append(log.episodes.global_steps + (0 if includes_others else others))
    return steps


def _steps_by_time(logs: list[Log]) -> Callable[[NDArray[Any]], NDArray[np.int64]]:
    # The steps after a file's last episode count from just after it.
    moments = (np.append(log.episodes.times, log.episodes.times[-1] + 1e-7) for log in logs)
    gains = (np.diff(log.episodes.global_steps, prepend=log.first_step, append=log.last_step) for log in logs)
    order = np.argsort(times := np.concatenate([[-np.inf], *moments]), kind="stable")
    times, steps = times[order], np.concatenate([[0], *gains])[order].cumsum()
    return lambda asked: steps[times.searchsorted(asked, side="right") - 1]
