"""Joins the files of a resumed run into the run that it would have been without the break."""

from collections.abc import Sequence
from dataclasses import replace

from deeprl_tasks.common.notices import notice
from deeprl_tasks.monitor.reader import Log


def unbroken_run(logs: Sequence[Log]) -> list[Log]:
    """The parts of one folder's ``logs`` that count, with all times measured from the run's start."""
    chains = _newest_chains(logs)
    origin = min((first.t_start for first, *_ in chains if first.t_start is not None), default=0.0)
    parts = []
    for chain in chains:
        start = 0.0 if chain[0].t_start is None else chain[0].t_start - origin
        for log, successor in zip(chain, [*chain[1:], None], strict=True):
            link = successor.resumes if successor else None
            if link and len(log.returns) < link.rows:
                notice(f"{log.path} has {len(log.returns)} rows, but had {link.rows} when its run was saved.")
            parts.append(_part(log, link.rows if link else None, start))
            start += link.t if link else 0.0
    return parts


def _newest_chains(logs: Sequence[Log]) -> list[list[Log]]:
    """For each first file, the chain of files from it to the newest one that goes on from it."""
    by_name = {log.path.name: log for log in logs}
    resumed = {log.resumes.file for log in logs if log.resumes}
    newest: dict[str, list[Log]] = {}
    # The last log wins. Resumed ones sort first, so that they lose even if the clock was set back.
    for log in sorted(logs, key=lambda log: (log.path.name not in resumed, log.t_start or 0.0)):
        chain = _chain(log, by_name)
        first = chain[0]
        newest[first.resumes.file if first.resumes else first.path.name] = chain
    return list(newest.values())


def _chain(log: Log, by_name: dict[str, Log]) -> list[Log]:
    ancestors = [log]
    while log.resumes and log.resumes.file in by_name:
        log = by_name[log.resumes.file]
        ancestors.append(log)
        if len(ancestors) > len(by_name):
            raise ValueError(f"{log.path} claims to resume itself. Were files in its folder renamed?")
    return ancestors[::-1]


def _part(log: Log, rows: int | None, start: float) -> Log:
    return replace(
        log,
        returns=log.returns[:rows],
        lengths=log.lengths[:rows],
        times=log.times[:rows] + start,
        columns={name: values[:rows] for name, values in log.columns.items()},
    )
