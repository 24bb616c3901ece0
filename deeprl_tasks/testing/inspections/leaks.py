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


# For these fields of `Usage`, the least growth that counts in a round; and the growth that ends the play
# early, before it harms the machine.
_LEAST = {"traced": 20 * STEPS_PER_ROUND, "resident": 2048 * STEPS_PER_ROUND, "descriptors": 0.1}
_ENOUGH = {"traced": 256 << 20, "resident": 256 << 20, "descriptors": 100}


def free_unused_memory() -> None:
    gc.collect()
    # The interpreter's cache of attribute names takes thousands of steps to fill.
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()


def usage() -> Usage:
    """Measure this process. Python's allocations are traced from the first call on."""
    tracemalloc.start()
    free_unused_memory()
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
    suspects, played = list(_LEAST), 0
    for rounds in _STRETCHES:
        play_rounds(rounds)
        before, last, played = last, measure(), played + rounds
        grown = {each: getattr(last, each) - getattr(first, each) for each in suspects}
        growing = [
            each for each in suspects if getattr(last, each) - getattr(before, each) >= _LEAST[each] * rounds
        ]
        if rounds >= _ROUNDS_TO_CLEAR:
            suspects = growing
        if not suspects:
            return
        if rounds > _STRETCHES[0] and any(grown[each] > _ENOUGH[each] for each in growing):
            suspects = [each for each in growing if grown[each] > _ENOUGH[each] / 4]
            break
    during = f"in {played * STEPS_PER_ROUND:,} steps and {played:,} resets, and still growing"
    if memory := next((each for each in suspects if each != "descriptors"), None):
        source = f"Most of it comes from {last.place}." if memory == "traced" else "Native code holds it."
        size = f"{grown[memory] / 2**20:,.1f} MiB"
        yield Finding("leaks", f"Its memory is up by {size} {during}. {source} Free it, or bound it.")
    if "descriptors" in suspects:
        count = f"{grown['descriptors']:,}"
        yield Finding(
            "leaks", f"Its open descriptors are up by {count} {during}. Close its files and sockets."
        )
