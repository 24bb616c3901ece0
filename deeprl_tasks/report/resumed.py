"""Joins the files of a resumed run into the run that it would have been without the break."""

from collections.abc import Sequence
from dataclasses import replace

from deeprl_tasks.common.notices import notice
from deeprl_tasks.report.reader import Log


def unbroken_run(logs: Sequence[Log]) -> list[Log]:
    """The parts of one folder's ``logs`` that count, with all times measured from the run's start."""
    by_name = {log.path.name: log for log in logs}
    # An evaluation file counts as far as the file beside it does. It is on its own if that one is absent
    # or, having an earlier start, is from an earlier run.
    evaluations, others = {}, []
    for log in logs:
        if log.beside in by_name and (log.t_start or 0.0) <= (by_name[log.beside].t_start or 0.0):
            evaluations[log.beside, log.t_start] = log
        else:
            others.append(log)
    chains = _newest_chains(others, by_name)
    origin = min((first.t_start for first, *_ in chains if first.t_start is not None), default=0.0)
    parts = []
    for chain in chains:
        start = 0.0 if chain[0].t_start is None else chain[0].t_start - origin
        for log, link in zip(chain, [*(successor.resumes for successor in chain[1:]), None], strict=True):
            if link and len(log.returns) < link.rows:
                notice(f"{log.path} has {len(log.returns)} rows, but had {link.rows} when its run was saved.")
            parts.append(_part(log, link.rows if link else None, start))
            if evaluation := evaluations.get((log.path.name, log.t_start)):
                parts.append(
                    _part(evaluation, int((evaluation.times <= link.t).sum()) if link else None, start)
                )
            start += link.t if link else 0.0
    return parts


def _newest_chains(logs: Sequence[Log], by_name: dict[str, Log]) -> list[list[Log]]:
    """For each first file, the chain of files from it to the newest one that goes on from it."""
    chains = [_chain(log, by_name) for log in logs]
    resumed = {chain[-2].path for chain in chains if len(chain) > 1}
    # The last chain wins. Those that were resumed sort first, so they lose even if the clock was set back.
    chains.sort(key=lambda chain: (chain[-1].path not in resumed, chain[-1].t_start or 0.0))
    newest = {chain[0].resumes.file if chain[0].resumes else chain[0].path.name: chain for chain in chains}
    return list(newest.values())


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


def _part(log: Log, rows: int | None, start: float) -> Log:
    return replace(
        log,
        returns=log.returns[:rows],
        lengths=log.lengths[:rows],
        times=log.times[:rows] + start,
        columns={name: values[:rows] for name, values in log.columns.items()},
    )
