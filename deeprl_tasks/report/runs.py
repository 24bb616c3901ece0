"""Finds the runs below some folders, and says how far each got."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import one_of, whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.text import first_few
from deeprl_tasks.monitor.results import UNKNOWN_GAME, Results, changed
from deeprl_tasks.monitor.writer import EVALUATION_START
from deeprl_tasks.report.atari import counts_frames
from deeprl_tasks.report.folders import folders_with_logs, merged, read_folder
from deeprl_tasks.report.patterns import Labels, Pattern, default_labels
from deeprl_tasks.report.reader import Log
from deeprl_tasks.report.run_records import GameRecord, read_records

RERUNS = ("latest", "join")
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
    folders = list(folders_with_logs(root))
    if pattern is None:
        return {folder: default_labels(folder) for folder in folders}
    labelled = pattern.labels(root, folders)
    others = [folder for folder in folders if folder not in labelled]
    if not labelled:
        raise ValueError(f"No run in {root} matches the pattern {pattern.text!r}. One is in {others[0]}.")
    if others:
        notice(f"Left out, since the pattern {pattern.text!r} does not match: {first_few(others, 1)}.")
    return labelled


def _runs_in(folder: Path, labels: Labels, reruns: str | None, evaluation: bool) -> Iterator[Run]:
    logs, records = read_folder(folder), read_records(folder)
    has_training = evaluation or any(log.episodes and not log.evaluation for log in logs)
    counted = [log for log in logs if not (log.evaluation and has_training)]
    # An empty file that names no game is not a game of its own.
    games = {
        log.game for log in (logs if evaluation else counted) if log.episodes or log.game != UNKNOWN_GAME
    }
    for game in sorted(games) or [UNKNOWN_GAME]:
        label = (
            f"{labels['game']}/{game}" if "game" in labels and len(games) > 1 else labels.get("game", game)
        )
        own_logs = [log for log in counted if log.game == game]
        own_records = [record for record in records if record.game in (game, None)]
        kept, own_records = _chosen_among_reruns(f"{game} in {folder}", own_logs, own_records, reruns)
        evaluations = [log for log in logs if log.evaluation and log.game == game and log.episodes]
        if any(log.has_played and log.start < kept[0].start for log in own_logs):
            # An earlier run was left out, and so are its evaluations.
            evaluations = [log for log in evaluations if log.episodes.times[-1] >= kept[0].start]
        yield _run(folder, {**labels, "game": label}, kept, own_records, evaluations if evaluation else None)


def _chosen_among_reruns(
    name: str, logs: list[Log], records: list[GameRecord], reruns: str | None
) -> tuple[list[Log], list[GameRecord]]:
    """The files and the records that count, of all the runs of one game in one folder."""
    chains: dict[str, list[Log]] = {}
    for log in logs:
        chains.setdefault(log.chain, []).append(log)
    # `deeprl-tasks run` begins one file for each game, so its runs are apart even if they overlap in time.
    # Other files that were written at the same time are one run, as when each of its tasks has its own file.
    recorded, end = len(records) > 1, -math.inf
    runs: list[list[Log]] = []
    for chain in sorted(chains.values(), key=lambda chain: chain[0].start):
        if not recorded and chain[0].start <= end:
            runs[-1] += chain
        # A run that is killed as it starts may leave an empty file, and no record.
        elif any(log.has_played for log in chain) or (recorded and len(chains) <= len(records)):
            runs.append(chain)
        end = max(log.episodes.times.max(initial=end) for log in chain)
    if reruns is None and len(runs) > 1:
        # Without records, a later run may well be a training that went on from its own checkpoint.
        reruns = "latest" if recorded else "join"
        outcome = "The earlier ones are left out" if recorded else "Each is added to the end of the earlier"
        notice(
            f"There are {len(runs)} separate runs of {name}. {outcome}. Give each run a folder of its "
            "own, or choose with --reruns latest or --reruns join (in Python, load_runs(reruns=...))."
        )
    kept = slice(None if reruns == "join" else -1, None)
    return [log for run in runs[kept] for log in run], records[kept]


def _run(
    folder: Path, labels: Labels, logs: list[Log], records: list[GameRecord], evaluations: list[Log] | None
) -> Run:
    results = merged([*logs, *(evaluations or ())])
    # The clock starts with this game, and not with whatever the folder held before.
    results.times -= logs[0].start if logs else 0.0
    first = min((log.first_step for log in logs), default=0)
    steps = max(
        sum(log.last_step - log.first_step for log in logs) + first, sum(record.steps for record in records)
    )
    if evaluations is not None:
        results = _evaluations_in(results) if evaluations else results[:0]
    elif any(log.evaluation for log in logs):  # they stand in for training, and so have steps of their own
        results, steps = changed(results, global_steps=None), 0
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
    named = []
    for run in runs:
        if run.steps > run.first_step and not run.evaluation:
            share = 1 - run.results.lengths.sum() / (run.steps - run.first_step)
            if share > MANY_UNFINISHED:
                named.append(f"{run.folder} ({run.labels['game']}, {share:.0%})")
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
    if run.evaluation:  # only the steps of its training are frames
        results = changed(run.results, global_steps=run.results.global_steps // frames_per_step)
        return replace(run, results=results, steps=run.steps // frames_per_step)
    lengths = -(-run.results.lengths // frames_per_step)  # rounded up, since a game may end inside a step
    return replace(
        run, results=changed(run.results, lengths=lengths, global_steps=None), steps=int(lengths.sum())
    )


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
