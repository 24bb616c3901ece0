"""Finds the runs below some folders, and says how far each got."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.patterns import Labels, Pattern, default_labels
from deeprl_tasks.monitor.reader import UNKNOWN_GAME, folders_with_logs
from deeprl_tasks.monitor.results import Results, merged, read_folder

# A run with this share of some steps counts as having them all, since its last episodes are not logged.
NEARLY = 0.95


@dataclass(frozen=True)
class Run:
    """The episodes of one game in one folder. Those of ``evaluate`` count only if there are no others."""

    folder: Path
    #: The fields of the pattern. There is always a ``game``.
    labels: Labels
    results: Results
    #: From the record of ``deeprl-tasks run``: "running", "finished", "interrupted" or "failed". Else None.
    status: str | None
    #: The steps taken: those in the log, or more if the record says so.
    steps: int


def load_runs(*folders: str | os.PathLike[str], pattern: str | None = None) -> list[Run]:
    """A run for each game in each folder with episode files, at or below ``folders``.

    ``pattern``, such as "{algo}/{game}/{seed}", labels them by their paths. Tables and curves take runs
    whose labels differ only in ``seed`` as one group.
    """
    if not folders:
        raise TypeError("load_runs needs at least one folder.")
    matcher = None if pattern is None else Pattern(pattern)
    labelled: dict[Path, tuple[Path, Labels]] = {}
    for root in folders:
        for folder, labels in _labelled_folders(Path(root).expanduser(), matcher).items():
            labelled.setdefault(folder.resolve(), (folder, labels))
    runs = [run for folder, labels in labelled.values() for run in _runs_in(folder, labels)]
    if matcher is not None:
        _check_distinct(runs)
    return sorted(runs, key=lambda run: natural_order(str(run.folder)))


def _labelled_folders(root: Path, pattern: Pattern | None) -> dict[Path, Labels]:
    if not root.exists():
        raise FileNotFoundError(f"There is no folder {root}.")
    folders = [root] if root.is_file() else list(folders_with_logs(root))
    if not folders:
        raise FileNotFoundError(f"There are no episode files (*monitor.csv) in or below {root}.")
    if pattern is None:
        return {folder: default_labels(folder) for folder in folders}
    labelled = pattern.labels(root, folders)
    others = [folder for folder in folders if folder not in labelled]
    if not labelled:
        raise ValueError(f"No run in {root} matches the pattern {pattern.text!r}. One is in {others[0]}.")
    if others:
        more = f" and {len(others) - 1} more" if others[1:] else ""
        notice(f"Left out, since the pattern {pattern.text!r} does not match: {others[0]}{more}.")
    return labelled


def _runs_in(folder: Path, labels: Labels) -> list[Run]:
    logs = read_folder(folder)
    if any(len(log.returns) and not log.evaluation for log in logs):
        logs = [log for log in logs if not log.evaluation]
    # An empty file that names no game is not a game of its own.
    games = {log.game for log in logs if len(log.returns) or log.game != UNKNOWN_GAME} or {UNKNOWN_GAME}
    status, recorded_steps = _recorded(folder)
    logged_steps = sum(int(log.lengths.sum()) for log in logs)
    runs = []
    for game in sorted(games):
        results = merged([log for log in logs if log.game == game])
        steps = int(results.lengths.sum())
        if recorded_steps > logged_steps > 0:
            steps = steps * recorded_steps // logged_steps
        if "game" in labels:
            game = labels["game"] if len(games) == 1 else f"{labels['game']}/{game}"
        runs.append(Run(folder, {**labels, "game": game}, results, status, steps))
    return runs


def _recorded(folder: Path) -> tuple[str | None, int]:
    """The status of the latest ``deeprl-tasks run`` into ``folder``, and the steps of all."""
    status, steps = None, 0
    for path in sorted(folder.glob("run-*.json")):  # their names start with the time
        try:
            record = json.loads(path.read_bytes())
        except ValueError as error:
            notice(f"Cannot tell from {path} whether its run finished: {error}.")
            continue
        if isinstance(record, dict) and isinstance(record.get("status"), str):
            status = record["status"]
            steps += record["steps"] if isinstance(record.get("steps"), int) else 0
    return status, steps


def _check_distinct(runs: list[Run]) -> None:
    seen: dict[tuple[str, ...], Run] = {}
    for run in runs:
        twin = seen.setdefault(tuple(run.labels.values()), run)
        if twin is not run and "seed" in run.labels:
            raise ValueError(
                f"{twin.folder} and {run.folder} both have the labels {run.labels}. "
                "Add a field to the pattern that tells them apart."
            )


def natural_order(text: str) -> list[Any]:
    """A sort key that puts seed2 before seed10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]


def grouped(runs: Iterable[Run]) -> list[tuple[Labels, list[Run]]]:
    """The runs that differ only in their seed, with the labels that they share."""
    groups: dict[tuple[tuple[str, str], ...], list[Run]] = {}
    for run in runs:
        shared = tuple((field, label) for field, label in run.labels.items() if field != "seed")
        groups.setdefault(shared, []).append(run)
    return [(dict(shared), members) for shared, members in groups.items()]


def checked_runs(runs: Iterable[Run]) -> list[Run]:
    listed = list(runs) if isinstance(runs, Iterable) else []
    if not listed or not all(isinstance(run, Run) for run in listed):
        raise TypeError(f"Expected one or more runs from load_runs, but found {runs!r:.80}.")
    return listed


def trailing_means(run: Run, column: str, counts: Sequence[int] | NDArray[Any], window: int) -> NDArray[Any]:
    """For each of ``counts``, the mean of ``column`` over the ``window`` last of that many episodes."""
    values = _column(run, column)
    means = np.full(len(counts), np.nan)
    for index, count in enumerate(counts):
        recent = values[max(count - window, 0) : count]
        if column != "r":  # an empty cell is no value, but a return of NaN is a fault that must show
            recent = recent[~np.isnan(recent)]
        if len(recent):
            means[index] = recent.mean()
    return means


def _column(run: Run, name: str) -> NDArray[Any]:
    results = run.results
    columns: dict[str, NDArray[Any]] = {"r": results.returns, "l": results.lengths, **results.columns}
    if not len(results):
        return results.returns
    if name not in columns:
        raise ValueError(f"The logs in {run.folder} have no column {name!r}, only {', '.join(columns)}.")
    if columns[name].dtype == object:
        try:
            return columns[name].astype(np.float64)
        except ValueError as error:
            raise ValueError(
                f"Expected numbers in the column {name!r} in {run.folder}, but {error}."
            ) from None
    return columns[name]
