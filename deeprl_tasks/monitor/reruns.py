"""Tells apart the runs that have logged one game to the same folder."""

import math
from typing import NamedTuple

from deeprl_tasks.monitor.reader import Log


class Stretch(NamedTuple):
    """Files that belong to one run, and when they begin and end, in seconds from the folder's first file."""

    logs: list[Log]
    start: float
    end: float

    @property
    def has_episodes(self) -> bool:
        return any(len(log.returns) for log in self.logs)


def resumed_stretches(logs: list[Log]) -> list[Stretch]:
    """Each first file with those that continue it. ``logs`` are in the order that ``read_folder`` gives."""
    chains: list[list[Log]] = []
    for log in logs:
        earlier = log.beside or (log.resumes and log.resumes.file)
        if chains and any(each.path.name == earlier for each in chains[-1]):
            chains[-1].append(log)
        else:
            chains.append([log])
    origin = min((first.t_start for first, *_ in chains if first.t_start is not None), default=0.0)
    stretches = [
        Stretch(
            chain,
            start=0.0 if chain[0].t_start is None else chain[0].t_start - origin,
            end=max(log.times.max(initial=-math.inf) for log in chain),
        )
        for chain in chains
    ]
    return sorted(stretches, key=lambda stretch: stretch.start)


def overlapping_joined(stretches: list[Stretch]) -> list[Stretch]:
    """Files that were written at the same time are one run, as when each of its tasks has its own file."""
    runs: list[Stretch] = []
    for stretch in stretches:
        if runs and stretch.start <= runs[-1].end:
            logs, start, end = runs.pop()
            runs.append(Stretch(logs + stretch.logs, start, max(end, stretch.end)))
        elif stretch.has_episodes:
            runs.append(stretch)
    return runs
