"""Tables of runs: one row for each, or one for each group of seeds."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.report.patterns import Labels
from deeprl_tasks.report.runs import Run, checked_runs
from deeprl_tasks.report.scoring import ScoringStep, latest, scored_groups


def summary_table(runs: Iterable[Run], *, window: int = 100) -> Any:
    """A pandas ``DataFrame`` with a row per run. ``recent_return`` covers the last ``window`` episodes,
    and so does ``success_rate``, which is there if the logs have the column ``success``.
    """
    window = whole_number("window", window, 1)
    return as_frame([_summary(run, window) for run in checked_runs(runs)])


def _summary(run: Run, window: int) -> dict[str, Any]:
    results, played = run.results, len(run.results) > 0
    recent = results[latest(run, len(results), window)]
    return {
        "run": str(run.folder),
        "game": run.labels["game"],
        "episodes": len(results),
        "steps": run.steps,
        "seconds": results.times.max() if played else math.nan,
        "mean_return": results.mean_return,
        "recent_return": recent.mean_return,
        "best_return": results.returns.max() if played else math.nan,
        "mean_length": results.lengths.mean() if played else math.nan,
        **({"success_rate": recent.success_rate} if "success" in results.columns else {}),
        "status": run.status or "",
    }


def paper_table(
    runs: Iterable[Run], step: ScoringStep = None, *, column: str = "r", window: int = 100
) -> Any:
    """A pandas ``DataFrame`` with a row per group of seeds: its labels, ``step``, ``mean``, ``ci95``,
    ``std``, ``seeds`` and ``unfinished``.

    A run's score is the mean of ``column`` over its last ``window`` episodes up to ``step``. ``ci95`` is half
    the width of the 95% confidence interval. A run that ends before ``step`` is left out and listed under
    ``unfinished``. By default, each game's ``step`` is where its runs end. With ``step="end"``, each run is
    scored at its own end, and ``step`` and ``last_step`` give the shortest run and the longest.
    """
    rows = []
    for labels, (first, last), scores, unfinished in scored_groups(checked_runs(runs), step, column, window):
        with np.errstate(invalid="ignore"):  # infinite scores
            mean = float(np.mean(scores)) if scores else math.nan
            std = float(np.std(scores, ddof=1)) if len(scores) > 1 else math.nan
        values = {"mean": mean, "ci95": ci95(std, len(scores)), "std": std, "seeds": len(scores)}
        steps = {"step": first, "last_step": last} if step == "end" else {"step": first}
        rows.append(labelled_row(labels, {**steps, **values, "unfinished": unfinished}))
    return as_frame(rows)


def labelled_row(labels: Labels, values: dict[str, Any]) -> dict[str, Any]:
    if taken := labels.keys() & values.keys():
        raise ValueError(f"The table has its own column {taken.pop()!r}. Give that field another name.")
    return {**labels, **values}


def as_frame(rows: list[dict[str, Any]]) -> Any:
    import pandas

    # With pyarrow installed, pandas would refuse a folder's name that is not valid UTF-8.
    with pandas.option_context("mode.string_storage", "python"):
        return pandas.DataFrame(rows)


def ci95(std: float, count: int) -> float:
    """Half the width of the 95% confidence interval for the mean of ``count`` scores, by Student's t."""
    return _student_t95(count - 1) * std / math.sqrt(count) if count > 1 else math.nan


@functools.cache
def _student_t95(degrees: int) -> float:
    """The t for which 95% of Student's distribution lies within -t and t. It saves depending on SciPy."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle) ** (degrees - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos(angles) ** (degrees - 1)
    area = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(float(np.interp(0.95 * area[-1], area, angles)))
