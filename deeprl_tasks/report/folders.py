"""The episodes in a folder of episode files."""

import os
from collections import defaultdict
from collections.abc import Callable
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
        np.concatenate(_global_steps(parts)),
    )
    in_order = (results.times[1:] >= results.times[:-1]).all()
    return results if in_order else results[np.argsort(results.times, kind="stable")]


def _global_steps(parts: list[Log]) -> list[NDArray[np.int64]]:
    """Each row's step, plus the steps that its game had by then in files of other tasks or runs."""
    if len({part.chain for part in parts}) == 1:
        return [part.steps for part in parts]
    groups = defaultdict(list)
    for part in parts:
        groups[part.game, ""].append(part)
        groups[part.game, part.chain].append(part)
    steps_by = {
        key: _steps_by_time([part for part in group if not part.evaluation]) for key, group in groups.items()
    }
    return [
        # Beside Stable-Baselines3's monitors, a pool has only evaluations, and its count includes theirs.
        part.steps
        if part.evaluation and part.has_steps and part.chain == part.path.name
        else part.steps + steps_by[part.game, ""](part.times) - steps_by[part.game, part.chain](part.times)
        for part in parts
    ]


def _steps_by_time(parts: list[Log]) -> Callable[[NDArray[Any]], NDArray[np.int64]]:
    # The steps after a file's last episode count from just after it.
    times = np.concatenate([[-np.inf], *(np.append(part.times, part.times[-1] + 1e-7) for part in parts)])
    gains = np.concatenate(
        [[0], *(np.diff(part.steps, prepend=part.first_step, append=part.last_step) for part in parts)]
    )
    order = np.argsort(times, kind="stable")
    times, steps = times[order], gains[order].cumsum()
    return lambda moments: steps[times.searchsorted(moments, side="right") - 1]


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
