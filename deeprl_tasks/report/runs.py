"""Finds the runs below some folders, and says how far each got."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.text import first_few
from deeprl_tasks.monitor.results import UNKNOWN_GAME, Results
from deeprl_tasks.monitor.writer import EVALUATION_START
from deeprl_tasks.report.atari import counts_frames
from deeprl_tasks.report.folders import merged, read_folder
from deeprl_tasks.report.patterns import Labels, Pattern, default_labels
from deeprl_tasks.report.reader import Log, folders_with_logs
from deeprl_tasks.report.reruns import RERUNS, Stretch, chosen_among_reruns, resumed_stretches
from deeprl_tasks.report.run_records import GameRecord, read_records

# A run with this share of some steps counts as having them all, since budgets are rounded to whole batches.
NEARLY = 0.95
# Above this share of the steps in unfinished episodes, a score gets a warning.
MANY_UNFINISHED = 0.1


@dataclass(frozen=True)
class Run:
    """The episodes of one game in one folder. Those of ``evaluate`` count only if there are no others."""

    folder: Path
    #: The fields of the pattern. There is always a ``game``.
    labels: Labels
    results: Results
    #: From the record of ``deeprl-tasks run``: "running", "finished", "interrupted" or "failed". Else None.
    status: str | None
    #: The steps taken, as a pool or the record counted them. Otherwise those of the finished episodes.
    steps: int
    record: GameRecord | None = None
    #: Whether the lengths were logged by a monitor that probably counts Atari frames.
    logged_frames: bool = False
    #: The column that ``normalize_scores`` has rescaled, if any.
    normalized: str | None = None
    #: Whether ``results`` has the run's evaluations, in the order of their steps, and not its training.
    evaluation: bool = False
    #: Not 0 if the run went on from a snapshot whose own episodes are elsewhere.
    first_step: int = 0


def load_runs(
    *folders: str | os.PathLike[str],
    pattern: str | None = None,
    reruns: str | None = None,
    frames_per_step: int | None = None,
    evaluation: bool = False,
) -> list[Run]:
    """A run for each game in each folder with episode files, at or below ``folders``.

    ``pattern``, such as "{algo}/{game}/{seed}", labels them by their paths. Tables and curves take runs
    whose labels differ only in ``seed`` as one group.

    Where a folder holds several runs of a game, ``reruns`` says whether to keep the "latest" or to "join"
    them end to end. ``frames_per_step`` divides the lengths in Stable-Baselines3's Atari logs, which count
    frames. Each case gives a warning if its argument is left out.

    With ``evaluation``, the runs hold what ``evaluate`` played. Tables and curves then score a run at each
    step by all the episodes of its latest evaluation, whatever their ``window``.
    """
    if not folders:
        raise TypeError("load_runs needs at least one folder.")
    one_of("reruns", reruns, (*RERUNS, None))
    if frames_per_step is not None:
        frames_per_step = whole_number("frames_per_step", frames_per_step, 1)
    matcher = None if pattern is None else Pattern(pattern)
    labelled: dict[Path, tuple[Path, Labels]] = {}
    for root in folders:
        for folder, labels in _labelled_folders(Path(os.path.expanduser(root)), matcher).items():
            labelled.setdefault(folder.resolve(), (folder, labels))
    runs = [
        run for folder, labels in labelled.values() for run in _runs_in(folder, labels, reruns, evaluation)
    ]
    if evaluation and not any(len(run.results) for run in runs):
        raise ValueError(
            f"There is no evaluation in {first_few(folders)}. Call evaluate on tasks with a log_dir."
        )
    runs.sort(key=lambda run: natural_order(str(run.folder)))
    if matcher is not None:
        _check_distinct(runs)
    _notice_unfinished_episodes(runs)
    _notice_frames(runs, frames_per_step)
    return [_in_steps(run, frames_per_step) if run.logged_frames and frames_per_step else run for run in runs]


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
        notice(f"Left out, since the pattern {pattern.text!r} does not match: {first_few(others, 1)}.")
    return labelled


def _runs_in(folder: Path, labels: Labels, reruns: str | None, evaluation: bool) -> list[Run]:
    logs = read_folder(folder)
    stretches, records = resumed_stretches(logs), read_records(folder)
    has_training = evaluation or any(len(log.returns) and not log.evaluation for log in logs)

    def counted(logs: Iterable[Log]) -> list[Log]:
        return [log for log in logs if not (log.evaluation and has_training)]

    # An empty file that names no game is not a game of its own.
    games = {
        log.game
        for log in (logs if evaluation else counted(logs))
        if len(log.returns) or log.game != UNKNOWN_GAME
    }
    runs = []
    for game in sorted(games) or [UNKNOWN_GAME]:
        own_stretches = [
            stretch._replace(logs=own)
            for stretch in stretches
            if (own := counted(log for log in stretch.logs if log.game == game))
        ]
        own_records = [record for record in records if record.game in (game, None)]
        label = labels.get("game", game)
        if "game" in labels and len(games) > 1:
            label = f"{label}/{game}"
        kept = chosen_among_reruns(f"{game} in {folder}", own_stretches, own_records, reruns)
        evaluations = [log for log in logs if log.evaluation and log.game == game] if evaluation else None
        runs.append(_run(folder, {**labels, "game": label}, *kept, evaluations))
    return runs


def _run(
    folder: Path,
    labels: Labels,
    stretches: list[Stretch],
    records: list[GameRecord],
    evaluations: list[Log] | None,
) -> Run:
    logs = [log for stretch in stretches for log in stretch.logs]
    # The clock starts with this game, and not with whatever the folder held before.
    start = stretches[0].start if stretches else 0.0
    later = [log for log in evaluations or () if log.times.max(initial=start) >= start]
    results = merged([replace(log, times=log.times - start) for log in (*logs, *later)])
    first = min((log.first_step for log in logs), default=0)
    steps = max(
        sum(log.last_step - log.first_step for log in logs) + first, sum(record.steps for record in records)
    )
    if evaluations is not None:
        results = _evaluations_in(results) if any(len(log.returns) for log in later) else results[:0]
    elif any(log.evaluation for log in logs):  # they stand in for training, and so have steps of their own
        results, steps = (
            Results(results.returns, results.lengths, results.times, results.games, results.columns),
            0,
        )
    steps = int(results.global_steps.max(initial=steps))
    record = records[-1] if records else None
    status, frames = record.status if record else None, any(map(counts_frames, logs))
    return Run(folder, labels, results, status, steps, record, frames, None, evaluations is not None, first)


def _evaluations_in(results: Results) -> Results:
    """The episodes of the latest evaluation at each step, by step."""
    results = results[results.columns["evaluation"]]
    starts = np.nan_to_num(results.columns.get(EVALUATION_START, np.zeros(len(results))))
    order = np.lexsort((starts, results.global_steps))
    steps, starts = results.global_steps[order], starts[order]
    return results[order[starts == starts[steps.searchsorted(steps, side="right") - 1]]]


def _notice_unfinished_episodes(runs: list[Run]) -> None:
    shares = [
        (1 - run.results.lengths.sum() / (run.steps - run.first_step), run)
        for run in runs
        if run.steps > run.first_step and not run.evaluation
    ]
    named = [
        f"{run.folder} ({run.labels['game']}, {share:.0%})"
        for share, run in shares
        if share > MANY_UNFINISHED
    ]
    if named:
        notice(
            f"Many steps lie in episodes that never finished, in {first_few(named)}. Long episodes are the "
            "likeliest to be cut off, so these scores favour short ones. To score a policy, play whole "
            "episodes with `evaluate` or `deeprl-tasks run --episodes N`."
        )


def _notice_frames(runs: list[Run], frames_per_step: int | None) -> None:
    folders = [run.folder for run in runs if run.logged_frames]
    if folders and frames_per_step is None:
        notice(
            f"The logs in {first_few(folders)} look like Stable-Baselines3's for Atari, which count frames "
            "where ours count steps. Convert them with --frames-per-step 4, or pass 1 if they do count steps "
            "(in Python, load_runs(frames_per_step=...))."
        )
    elif frames_per_step is not None and not folders:
        notice("No frames were converted to steps, since no log looks like Stable-Baselines3's for Atari.")


def _in_steps(run: Run, frames_per_step: int) -> Run:
    old = run.results
    if run.evaluation:  # only the steps of its training are frames
        steps = old.global_steps // frames_per_step
        results = Results(old.returns, old.lengths, old.times, old.games, old.columns, steps)
        return replace(run, results=results, steps=run.steps // frames_per_step)
    lengths = -(-old.lengths // frames_per_step)  # rounded up, since a game may end inside a step
    results = Results(old.returns, lengths, old.times, old.games, old.columns)
    return replace(run, results=results, steps=int(lengths.sum()))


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
