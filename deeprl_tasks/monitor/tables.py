"""Tables of runs: one row for each, or one for each group of seeds."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.monitor.runs import NEARLY, Run, checked_runs, grouped, trailing_means


def summary_table(runs: Iterable[Run], *, window: int = 100) -> Any:
    """A pandas ``DataFrame`` with a row per run. ``recent_return`` covers the last ``window`` episodes."""
    import pandas

    window = whole_number("window", window, 1)
    return pandas.DataFrame([_summary(run, window) for run in checked_runs(runs)])


def _summary(run: Run, window: int) -> dict[str, Any]:
    results, played = run.results, len(run.results) > 0
    return {
        "run": str(run.folder),
        "game": run.labels["game"],
        "episodes": len(results),
        "steps": int(results.lengths.sum()),
        "seconds": results.times[-1] if played else math.nan,
        "mean_return": results.mean_return,
        "recent_return": results[-window:].mean_return,
        "best_return": results.returns.max() if played else math.nan,
        "mean_length": results.lengths.mean() if played else math.nan,
        "status": run.status or "",
    }


def paper_table(runs: Iterable[Run], step: int | None = None, *, column: str = "r", window: int = 100) -> Any:
    """A pandas ``DataFrame`` with a row per group of seeds: its labels, ``step``, ``mean``, ``ci95``,
    ``std``, ``seeds`` and ``unfinished``.

    A run's score is the mean of ``column`` over its last ``window`` episodes up to ``step``. ``ci95`` is half
    the width of the 95% confidence interval. A run that ends before ``step`` is left out and listed under
    ``unfinished``. By default, each game's ``step`` is where its runs end.
    """
    import pandas

    runs = checked_runs(runs)
    window = whole_number("window", window, 1)
    chosen = None if step is None else whole_number("step", step, 1)
    rows = []
    for labels, seeds in grouped(runs):
        step = chosen or _usual_end([run for run in runs if run.labels["game"] == labels["game"]])
        scores, unfinished = [], []
        for run in seeds:
            score, flaw = _score(run, step, column, window)
            if score is not None:
                scores.append(score)
            if flaw:
                unfinished.append(f"{run.folder} ({flaw})")
        rows.append({**labels, "step": step, **_statistics(scores), "unfinished": unfinished})
    return pandas.DataFrame(rows)


def _usual_end(runs: list[Run]) -> int:
    """The steps of the shortest finished run or, if no record says which finished, of the median run."""
    finished = [run.steps for run in runs if run.status == "finished" and run.steps]
    return (
        min(finished) if finished else statistics.median_high([run.steps for run in runs if run.steps] or [0])
    )


def _score(run: Run, step: int, column: str, window: int) -> tuple[float | None, str]:
    """The run's score at ``step`` if it has one, and what the reader should know about the run."""
    status = "" if run.status in (None, "finished") else f"{run.status}, "
    episodes = int(np.searchsorted(run.results.steps, step, side="right"))
    [score] = trailing_means(run, column, [episodes], window)
    if run.steps < NEARLY * step:
        return None, f"{status}left out: ends at step {run.steps:,}"
    if not episodes:
        return None, f"{status}left out: no episode by step {step:,}"
    if column != "r" and math.isnan(score):
        return None, f"{status}left out: no {column} in its last {window} episodes"
    return float(score), status and f"{status}counted"


def _statistics(scores: list[float]) -> dict[str, Any]:
    count = len(scores)
    with np.errstate(invalid="ignore"):  # infinite scores
        mean = float(np.mean(scores)) if scores else math.nan
        std = float(np.std(scores, ddof=1)) if count > 1 else math.nan
    ci95 = _student_t95(count - 1) * std / math.sqrt(count) if count > 1 else math.nan
    return {"mean": mean, "ci95": ci95, "std": std, "seeds": count}


def _student_t95(degrees: int) -> float:
    """The t for which 95% of Student's distribution lies within -t and t. It saves depending on SciPy."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle) ** (degrees - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos(angles) ** (degrees - 1)
    area = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(float(np.interp(0.95 * area[-1], area, angles)))
