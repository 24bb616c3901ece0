"""What a profile asks of the workers, and their answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from deeprl_tasks.pool.protocol.messages import Request

#: A share of a profile, and its task. That is None for work that is no single task's.
Activity: TypeAlias = tuple[str, int | None]


class Times(NamedTuple):
    """What one worker has measured for a profile. Moments are readings of its ``perf_counter``."""

    #: The start and the end of the measurement, and those of each request in turn.
    period: tuple[float, float]
    requests: Sequence[float]
    seconds: dict[Activity, float]
    #: How many steps each task has taken by itself.
    steps: dict[int, int]
    #: The processor time of the requests, and how often the process went to sleep.
    computing: float
    sleeps: int
    #: The time of day at the moment 0.
    epoch: float


@dataclass(slots=True)
class Time(Request[Times]):
    """Start a worker's timer, unless it runs; or stop it. Its times are the value of the first task."""

    start: bool
