"""Joins the files of a resumed run into the run that it would have been without the break.

Each load begins a file that names the one before, so the files of a run form a tree. The run is the chain to
the newest file in which training went on. What other branches played at later steps is superseded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.results import changed
from deeprl_tasks.report.reader import Log


def unbroken_run(logs: Sequence[Log]) -> list[Log]:
    """The parts of one folder's ``logs`` that count, with times and steps measured from the run's start."""
    starts = {log.path.name: log.t_start or 0.0 for log in logs}
    # An evaluation file is on its own if the file beside it is absent, or is from an earlier run.
    beside = [log for log in logs if (log.t_start or 0.0) <= starts.get(log.beside, -math.inf)]
    evaluations = {(log.beside, log.t_start): log for log in beside}
    others = {log.path.name: log for log in logs if (log.beside, log.t_start) not in evaluations}
    chains = [_chain(log, others) for log in others.values()]
    origin = min((log.t_start for log, *_ in _newest_chains(chains) if log.t_start is not None), default=0.0)
    placed = {chain[-1].path: _placed(chain[-1], chain, origin) for chain in chains}
    run = [[placed[log.path] for log in chain] for chain in _newest_chains(chains)]
    evaluated = [
        ([placed[log.path] for log in chain], _placed(_with_steps(evaluation, chain[-1]), chain, origin))
        for chain in chains
        if (evaluation := evaluations.get((chain[-1].path.name, chain[-1].t_start)))
    ]
    return [*(part for chain in run for part in _parts_of(chain)), *_evaluations_of(run, evaluated)]


def _chain(log: Log, by_name: dict[str, Log]) -> list[Log]:
    chain = [log]
    while (link := log.resumes) and link.file in by_name:
        log = by_name[link.file]
        if link.t_start not in (None, log.t_start):
            break
        chain.append(log)
        if len(chain) > len(by_name):
            raise ValueError(f"{log.path} claims to resume itself. Were files in its folder renamed?")
    return chain[::-1]


def _name_of(chain: list[Log]) -> str:
    return chain[0].resumes.file if chain[0].resumes else chain[0].path.name


def _newest_chains(chains: list[list[Log]]) -> list[list[Log]]:
    """For each first file, the chain of files from it to the newest one in which training went on."""
    resumed = {log.path for chain in chains if chain[-1].has_played for log in chain[:-1]}

    def rank(chain: list[Log]) -> tuple[bool, bool, float]:
        # A file that was resumed loses even if the clock was set back.
        return chain[-1].has_played, chain[-1].path not in resumed, chain[-1].t_start or 0.0

    return list({_name_of(chain): chain for chain in sorted(chains, key=rank)}.values())


def _placed(log: Log, chain: list[Log], origin: float) -> Log:
    """``log`` in the times and steps of its run. It is the last of ``chain``, or lies beside that."""
    start, steps = 0.0 if chain[0].t_start is None else chain[0].t_start - origin, 0
    for before, link in ((before, after.resumes) for before, after in pairwise(chain) if after.resumes):
        start += link.t
        if not before.has_steps:  # the count starts again after it
            steps += int(before.episodes.lengths[: link.rows].sum())
    episodes = changed(
        log.episodes, times=log.episodes.times + start, global_steps=log.episodes.global_steps + steps
    )
    log = replace(log, first_step=log.first_step + steps, last_step=log.last_step + steps)
    return replace(log, episodes=episodes, start=start, chain=_name_of(chain))


def _with_steps(evaluation: Log, training: Log) -> Log:
    if evaluation.has_steps:
        return evaluation
    trained = training.episodes.times.searchsorted(evaluation.episodes.times, side="right")
    steps = np.append(0, training.episodes.global_steps)[trained]
    return replace(evaluation, episodes=changed(evaluation.episodes, global_steps=steps))


def _parts_of(chain: list[Log]) -> Iterator[Log]:
    for log, after in pairwise(chain):
        rows = after.resumes.rows if after.resumes else 0
        if len(log.episodes) < rows:
            notice(f"{log.path} has {len(log.episodes)} rows, but had {rows} when its run was saved.")
        yield replace(log, episodes=log.episodes[:rows], last_step=after.first_step)
    yield chain[-1]


def _evaluations_of(run: list[list[Log]], evaluated: list[tuple[list[Log], Log]]) -> Iterator[Log]:
    """``evaluated`` has each evaluation file, after the chain to the file beside it."""
    # For each file of the run, the step and the time at which the run leaves it.
    exits: dict[Path, tuple[float, float]] = {chain[-1].path: (math.inf, math.inf) for chain in run}
    exits |= {log.path: (after.first_step, after.start) for chain in run for log, after in pairwise(chain)}
    repeated = {
        (log.chain, log.first_step)
        for (*_, log), evaluation in evaluated
        if log.path in exits and log.resumes and log.first_step in evaluation.episodes.global_steps
    }
    for chain, evaluation in evaluated:
        log, episodes = chain[-1], evaluation.episodes
        shared = [exits[each.path][0] for each in chain if each.path in exits][-1:]
        step = min([*shared, *(each.first_step for each in chain if each.path not in exits)])
        counts = episodes.global_steps <= step
        if log.last_step > step and (log.chain, step) in repeated:
            # This attempt was given up, and the run has evaluated the same snapshot again.
            saved = exits[log.path][1] if log.path in exits else -math.inf
            counts &= (episodes.global_steps < step) | (episodes.times <= saved)
        yield replace(evaluation, episodes=episodes[counts])
