"""A run's score: the mean of a column over its latest episodes."""

import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.notices import notice
from deeprl_tasks.common.text import first_few
from deeprl_tasks.report.patterns import Labels
from deeprl_tasks.report.runs import NEARLY, Run, grouped

#: Where runs are scored: at a step, each at its own end, or with None where a game's runs usually end.
ScoringStep: TypeAlias = int | Literal["end"] | None


class ScoredGroup(NamedTuple):
    """The runs that differ only in their seed, with their scores."""

    labels: Labels
    #: The least and the greatest step at which a run is scored. They differ only with the step "end".
    steps: tuple[int, int]
    #: Of the runs that are not left out.
    scores: list[float]
    #: The folder and the flaw of each run that is unfinished.
    unfinished: list[str]


def scored_groups(runs: list[Run], step: ScoringStep, column: str, window: int) -> list[ScoredGroup]:
    window = whole_number("window", window, 1)
    if isinstance(step, str) and step != "end":
        raise TypeError(f"step must be an integer or 'end', but is {step!r}.")
    if step is not None and step != "end":
        step = whole_number("step", step, 1)
    groups, cut = [], []
    for labels, seeds in grouped(runs):
        common = step or _usual_end([run for run in runs if run.labels["game"] == labels["game"]])
        ends = [run.steps if common == "end" else common for run in seeds]
        group = ScoredGroup(labels, (min(ends), max(ends)), [], [])
        for run, at in zip(seeds, ends, strict=True):
            episodes = int(np.searchsorted(run.results.global_steps, at, side="right"))
            score, flaw = _score(run, at, episodes, column, window)
            if flaw:
                group.unfinished.append(f"{run.folder} ({flaw})")
            if score is not None:
                group.scores.append(score)
                plays_episodes = run.record and run.record.in_episodes and not run.evaluation
                if plays_episodes and min(episodes, window) < len(run.results):
                    cut.append(run)
        groups.append(group)
    if folders := first_few(run.folder for run in cut):
        notice(
            f"Only some of the episodes of `run --episodes` are scored in {folders}. "
            "Short episodes end first, so these are not a fair sample. Score them all with "
            f"--step end --window {max(len(run.results) for run in cut)}."
        )
    return groups


def _usual_end(runs: list[Run]) -> int:
    """The steps of the shortest finished run or, if no record says which finished, of the median run."""
    runs = [run for run in runs if run.steps]
    finished = [run.steps for run in runs if run.status == "finished"]
    return min(finished) if finished else statistics.median_high([run.steps for run in runs] or [0])


def _score(run: Run, step: int, episodes: int, column: str, window: int) -> tuple[float | None, str]:
    """The score, if any, after the ``episodes`` that ended by ``step``, and what the reader should know."""
    status = "" if run.status in (None, "finished") else f"{run.status}, "
    [score] = trailing_means(run, column, [episodes], window)
    if run.steps < NEARLY * step:
        return None, f"{status}left out: ends at step {run.steps:,}"
    if not episodes:
        return None, f"{status}left out: no {'evaluation' if run.evaluation else 'episode'} by step {step:,}"
    if not _present(run, column)[latest(run, episodes, window)].any():
        return None, f"{status}left out: no {column} in its {scored_episodes(run.evaluation, window)}"
    return float(score), status and f"{status}counted"


def trailing_means(run: Run, column: str, counts: Sequence[int] | NDArray[Any], window: int) -> NDArray[Any]:
    """For each of ``counts``, the mean of ``column`` over the ``latest`` of that many episodes."""
    values, present = column_of(run, column), _present(run, column)
    means = np.full(len(counts), np.nan)
    for index, count in enumerate(counts):
        recent = latest(run, int(count), window)
        if present[recent].any():
            means[index] = values[recent][present[recent]].mean()
    return means


def latest(run: Run, count: int, window: int) -> slice:
    """Which of the run's first ``count`` episodes are scored: the last ``window``, or an evaluation's."""
    if run.evaluation and count:
        steps = run.results.global_steps
        return slice(int(steps.searchsorted(steps[count - 1])), count)
    return slice(max(count - window, 0), count)


def scored_episodes(evaluation: bool, window: int) -> str:
    """The same in words."""
    return "latest evaluation" if evaluation else f"last {window:,} episodes"


def _present(run: Run, column: str) -> NDArray[np.bool_]:
    """Which episodes have a value. An empty cell is none, but a return of NaN is a fault that must show."""
    present: NDArray[np.bool_] = ~np.isnan(column_of(run, column))
    return present | np.isnan(run.results.returns) if is_return(column) else present


def is_return(column: str) -> bool:
    """Whether it holds the return, or a part of it."""
    return column.partition("/")[0] == "r"


def column_of(run: Run, name: str) -> NDArray[Any]:
    """The numbers in a column of the run's logs."""
    results = run.results
    columns: dict[str, NDArray[Any]] = {"r": results.returns, "l": results.lengths, **results.columns}
    if not len(results):
        return results.returns
    if name not in columns:
        raise ValueError(f"The logs in {run.folder} have no column {name!r}, only {', '.join(columns)}.")
    try:
        return np.asarray(columns[name], np.float64)
    except ValueError as error:
        raise ValueError(f"Expected numbers in the column {name!r} in {run.folder}, but {error}.") from None


def column_title(runs: list[Run], column: str) -> str:
    """What a table or an axis calls ``column``."""
    is_normalized = all(run.normalized == column for run in runs)
    if is_return(column):
        title = ("Normalised return" if is_normalized else "Return") + f" ({column})" * (column != "r")
    elif is_normalized:
        title = f"Normalised {column}"
    else:
        title = {"l": "Episode length", "success": "Success rate"}.get(column, column)
    return title + " in evaluation" * runs[0].evaluation
