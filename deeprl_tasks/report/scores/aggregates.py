"""The table that sums up each algorithm across games."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.text import first_few
from deeprl_tasks.report.patterns import Labels, without_game
from deeprl_tasks.report.runs import Run, checked_runs
from deeprl_tasks.report.scores.bootstrap import AGGREGATES, Sample
from deeprl_tasks.report.scoring import ScoredGroup, ScoringStep, scored_groups
from deeprl_tasks.report.tables import as_frame, labelled_row


class Algorithm(NamedTuple):
    """The runs whose labels differ only in the game and the seed."""

    labels: Labels
    games: int
    sample: Sample


def aggregate_table(
    runs: Iterable[Run], step: ScoringStep = None, *, column: str = "r", window: int = 100, seed: int = 0
) -> Any:
    """A pandas ``DataFrame`` with a row per algorithm: its labels, ``iqm``, ``median``, ``mean`` and
    ``optimality_gap`` across games, and the numbers of ``games`` and ``runs``.

    Each aggregate has a 95% stratified bootstrap interval, such as ``iqm_interval``, which ``seed`` makes
    repeatable. Runs are scored as by ``paper_table``, on the games for which every algorithm has a score.
    """
    seed = whole_number("seed", seed)
    rows = []
    for labels, games, sample in algorithms(checked_runs(runs), step, column, window):
        values: dict[str, Any] = {}
        for name, value, low, high in zip(AGGREGATES, *sample.aggregates(seed), strict=True):
            values |= {name: float(value), f"{name}_interval": (float(low), float(high))}
        rows.append(labelled_row(labels, {**values, "games": games, "runs": len(sample.scores)}))
    return as_frame(rows)


def algorithms(runs: list[Run], step: ScoringStep, column: str, window: int) -> list[Algorithm]:
    """Each algorithm with its scores on the games that all of them have."""
    found: dict[tuple[tuple[str, str], ...], dict[str, list[float]]] = {}
    groups = scored_groups(runs, step, column, window)
    for group in groups:
        scores = found.setdefault(tuple(without_game(group.labels).items()), {})
        if group.scores:
            scores.setdefault(group.labels["game"], []).extend(group.scores)
    played = {group.labels["game"] for group in groups}
    games = sorted(played.intersection(*found.values()))
    if not games:
        some = (
            f"{_name(dict(labels))} has {first_few(scores) or 'none'}" for labels, scores in found.items()
        )
        raise ValueError(
            f"No game has a score from every algorithm: {first_few(some)}. If the paths name the games, give "
            "a pattern such as '{algo}/{game}/{seed}'. If runs are unfinished, choose an earlier step."
        )
    if others := sorted(played.difference(games)):
        notice(f"The aggregates leave out {first_few(others)}, for which some algorithm has no score.")
    _check([group for group in groups if group.labels["game"] in games])
    if any(run.normalized != column for run in runs) and column.partition("/")[0] == "r":
        notice(
            "The aggregates are of raw returns, so games with large returns dominate them, and the "
            "optimality gap is measured from a return of 1. Use --normalize (in Python, normalize_scores)."
        )
    return [
        Algorithm(dict(labels), len(games), Sample([scores[game] for game in games]))
        for labels, scores in found.items()
    ]


def _check(groups: list[ScoredGroup]) -> None:
    if faulty := [_name(group.labels) for group in groups if not all(map(math.isfinite, group.scores))]:
        raise ValueError(
            f"Expected finite scores to aggregate, but {first_few(faulty)} has NaN or infinity. "
            "The table of runs shows which run to leave out."
        )
    if unfinished := [run for group in groups for run in group.unfinished]:
        notice(f"Some of the runs for the aggregates are unfinished: {first_few(unfinished)}.")
    if lone := [_name(group.labels) for group in groups if len(group.scores) == 1]:
        notice(f"There is only one seed of {first_few(lone)}, so no interval shows how much it varies.")


def _name(labels: Labels) -> str:
    """Such as "ppo on Pong"."""
    algorithm = "/".join(without_game(labels).values()) or "the algorithm"
    return f"{algorithm} on {labels['game']}" if "game" in labels else algorithm
