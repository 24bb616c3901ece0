"""The episodes in a folder of episode files."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.monitor.results import Results
from deeprl_tasks.report.reader import Log, episode_files, folders_with_logs, read_log
from deeprl_tasks.report.resumed import unbroken_run


def load_results(log_dir: str | os.PathLike[str]) -> Results:
    """The episodes in the files of the folder ``log_dir``, or in one such file, merged by time.

    A resumed run reads as if it had never stopped. If ``evaluate`` played any of the episodes, the column
    ``evaluation`` says which.
    """
    return merged(read_folder(Path(os.path.expanduser(log_dir))))


def read_folder(log_dir: Path) -> list[Log]:
    return unbroken_run([read_log(path) for path in _files_in(log_dir)])


def merged(parts: list[Log]) -> Results:
    parts = [part for part in parts if len(part.returns)]
    if not parts:
        return Results([], [])
    sizes = [len(part.returns) for part in parts]
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {name: _joined([part.columns.get(name) for part in parts], sizes) for name in names}
    if any(part.evaluation for part in parts):
        if "evaluation" in columns:
            columns["info.evaluation"] = columns["evaluation"]
        columns["evaluation"] = np.repeat([part.evaluation for part in parts], sizes)
    results = Results(
        np.concatenate([part.returns for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.times for part in parts]),
        np.repeat(np.array([part.game for part in parts], object), sizes),
        columns,
    )
    in_order = (results.times[1:] >= results.times[:-1]).all()
    return results if in_order else results[np.argsort(results.times, kind="stable")]


def _joined(columns: list[NDArray[Any] | None], sizes: list[int]) -> NDArray[Any]:
    """One column across files, with NaN for those that lack it."""
    pairs = zip(columns, sizes, strict=True)
    return np.concatenate([np.full(size, np.nan) if column is None else column for column, size in pairs])


def _files_in(log_dir: Path) -> list[Path]:
    if log_dir.is_file():
        return [log_dir]
    if not log_dir.is_dir():
        raise FileNotFoundError(f"There is no folder {log_dir}.")
    if files := episode_files(log_dir):
        return files
    below = next(folders_with_logs(log_dir), None)
    hint = f"Load one run at a time, such as {below}." if below else "Was the task given this log_dir?"
    raise FileNotFoundError(f"{log_dir} holds no episode files (*monitor.csv). {hint}")
