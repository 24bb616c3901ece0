"""Whether a task's process keeps growing in memory or in open descriptors.

Caches and histories grow too, but only for a while. So the task plays stretches of doubling length, until
one of them adds nothing. Steps are counted and never timed, so that a slow machine finds the same.
"""

import gc
import os
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from deeprl_tasks import monitor
from deeprl_tasks.testing.inspections import Finding

#: Each round is a reset and this many steps.
STEPS_PER_ROUND = 25
_WARM_UP_ROUNDS = 2
_STRETCHES = (2, 4, 8, 16, 32, 64, 128)
# A shorter stretch may miss growth that comes in lumps.
_ROUNDS_TO_CLEAR = 8


class Usage(NamedTuple):
    """What a process holds."""

    #: The bytes of Python objects and numpy arrays. This count is exact, but misses native code.
    traced: int
    resident: int
    descriptors: int
    #: The line that has allocated most of ``traced``.
    place: str


class _Resource(NamedTuple):
    """One field of ``Usage``, and how much growth counts."""

    field: str
    least_per_round: float
    #: With this much growth the play ends early, before it harms the machine.
    enough: int


_MEMORY = (
    _Resource("traced", 20 * STEPS_PER_ROUND, 256 << 20),
    _Resource("resident", 2048 * STEPS_PER_ROUND, 256 << 20),
)
_DESCRIPTORS = _Resource("descriptors", 0.1, 100)


def usage() -> Usage:
    """Measure this process. Python's allocations are traced from the first call on."""
    tracemalloc.start()
    gc.collect()
    # The interpreter's cache of attribute names takes thousands of steps to fill.
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()
    # A task remembers its latest 10,000 episodes, which would pass for a leak where episodes are short.
    left_out = (f"{Path(monitor.__file__).parent}{os.sep}", tracemalloc.__file__)
    lines = tracemalloc.take_snapshot().statistics("lineno")
    lines = [line for line in lines if not line.traceback[0].filename.startswith(left_out)]
    process = psutil.Process()
    descriptors = getattr(process, "num_handles" if sys.platform == "win32" else "num_fds")()
    place = str(lines[0].traceback) if lines else ""
    return Usage(sum(line.size for line in lines), process.memory_info().rss, descriptors, place)


def leak_findings(play_rounds: Callable[[int], None], measure: Callable[[], Usage]) -> Iterator[Finding]:
    play_rounds(_WARM_UP_ROUNDS)
    first = last = measure()
    suspects, played = [*_MEMORY, _DESCRIPTORS], 0
    for rounds in _STRETCHES:
        play_rounds(rounds)
        before, last, played = last, measure(), played + rounds
        growing = [each for each in suspects if _growth(each, before, last) >= each.least_per_round * rounds]
        if rounds >= _ROUNDS_TO_CLEAR:
            suspects = growing
        if not suspects:
            return
        if rounds > _STRETCHES[0] and any(_growth(each, first, last) > each.enough for each in growing):
            suspects = [each for each in growing if _growth(each, first, last) > each.enough / 4]
            break
    during = f"in {played * STEPS_PER_ROUND:,} steps and {played:,} resets, and still growing"
    if memory := next((each for each in _MEMORY if each in suspects), None):
        source = (
            f"Most of it comes from {last.place}." if memory.field == "traced" else "Native code holds it."
        )
        size = f"{_growth(memory, first, last) / 2**20:,.1f} MiB"
        yield Finding("leaks", f"Its memory is up by {size} {during}. {source} Free it, or bound it.")
    if _DESCRIPTORS in suspects:
        count = _growth(_DESCRIPTORS, first, last)
        yield Finding(
            "leaks", f"Its open descriptors are up by {count:,} {during}. Close its files and sockets."
        )


def _growth(resource: _Resource, before: Usage, after: Usage) -> int:
    return int(getattr(after, resource.field) - getattr(before, resource.field))
