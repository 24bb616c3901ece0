"""Tells apart the runs that have logged one game to the same folder."""

import math
from typing import NamedTuple

from deeprl_tasks.common.notices import notice
from deeprl_tasks.report.reader import Log
from deeprl_tasks.report.run_records import GameRecord

RERUNS = ("latest", "join")


class Stretch(NamedTuple):
    """Files that belong to one run, and when they begin and end, in seconds from the folder's first file."""

    logs: list[Log]
    start: float
    end: float

    @property
    def has_played(self) -> bool:
        return any(log.has_played for log in self.logs)


def resumed_stretches(logs: list[Log]) -> list[Stretch]:
    """Each first file with those that continue it. ``logs`` are in the order that ``read_folder`` gives."""
    by_name: dict[str, list[Log]] = {}
    for log in logs:
        by_name.setdefault(log.chain, []).append(log)
    stretches = [
        Stretch(chain, chain[0].start, max(log.times.max(initial=-math.inf) for log in chain))
        for chain in by_name.values()
    ]
    return sorted(stretches, key=lambda stretch: stretch.start)


def chosen_among_reruns(
    name: str, stretches: list[Stretch], records: list[GameRecord], reruns: str | None
) -> tuple[list[Stretch], list[GameRecord]]:
    """The files and the records that count, of all the runs of one game in one folder."""
    # `deeprl-tasks run` begins one file for each game, so its runs are apart even if they overlap in time.
    recorded = len(records) > 1
    if not recorded:
        stretches = _overlapping_joined(stretches)
    elif len(stretches) > len(records):  # a run that is killed as it starts may leave an empty file
        stretches = [stretch for stretch in stretches if stretch.has_played]
    if reruns is None and len(stretches) > 1:
        # Without records, a later run may well be a training that went on from its own checkpoint.
        reruns = "latest" if recorded else "join"
        outcome = "The earlier ones are left out" if recorded else "Each is added to the end of the earlier"
        notice(
            f"There are {len(stretches)} separate runs of {name}. {outcome}. Give each run a folder of its "
            "own, or choose with --reruns latest or --reruns join (in Python, load_runs(reruns=...))."
        )
    return (stretches, records) if reruns == "join" else (stretches[-1:], records[-1:])


def _overlapping_joined(stretches: list[Stretch]) -> list[Stretch]:
    """Files that were written at the same time are one run, as when each of its tasks has its own file."""
    runs: list[Stretch] = []
    for stretch in stretches:
        if runs and stretch.start <= runs[-1].end:
            logs, start, end = runs.pop()
            runs.append(Stretch(logs + stretch.logs, start, max(end, stretch.end)))
        elif stretch.has_played:
            runs.append(stretch)
    return runs
