"""Timing contenders in turns. A machine's speed drifts, so only ratios within a round mean much."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import cycle
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from deeprl_tasks.common.text import counted

#: Works for about the given seconds, and returns the task steps per second.
Window: TypeAlias = Callable[[float], float]
#: A peer's windows, and how it was set up.
Started: TypeAlias = tuple[Window, str]

# Long enough for the last contender's polling workers and spinning threads to go to sleep.
_PAUSE = 0.01
_WARM_UP_SHARE = 0.1
_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.04, 5


class CannotRun(Exception):
    """A peer is not installed, or has nothing that does the same work."""


@dataclass
class Contender:
    """A pool or a peer that has started, with its results so far."""

    name: str
    window: Window
    #: How it was set up, in a few words.
    setup: str = ""
    #: Steps per second in each round.
    rates: list[float] = field(default_factory=list)


class Spread(NamedTuple):
    """The median of the rounds, and their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Any) -> "Spread":
        return cls(*np.percentile(values, [50, 25, 75]).tolist())


def library(module: str, package: str) -> ModuleType:
    """A peer's module, which ``pip install package`` provides."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CannotRun(f"{error}; run `pip install {package}`") from error


def windows_of(step: Callable[[Any], object], batches: Iterable[Any], steps_per_call: int) -> Window:
    """Windows that call ``step(batch)``, going round ``batches``."""
    upcoming = cycle(batches)

    def window(seconds: float) -> float:
        clock = time.perf_counter
        calls = 0
        start = clock()
        deadline = start + seconds
        for batch in upcoming:
            step(batch)
            calls += 1
            if clock() >= deadline:
                break
        return calls * steps_per_call / (clock() - start)

    return window


def race(
    contenders: Sequence[Contender],
    seconds: float,
    rounds: int,
    update: Callable[..., None] = lambda *_: None,
) -> None:
    """Fill in each contender's ``rates``. The order changes, so that none always follows the same one."""
    shuffler = random.Random(0)
    for finished in range(rounds):
        for contender in shuffler.sample(contenders, len(contenders)):
            update(finished, contender.name)
            time.sleep(_PAUSE)
            contender.window(seconds * _WARM_UP_SHARE)
            contender.rates.append(contender.window(seconds))


def ratio(contender: Contender, other: Contender) -> Spread:
    return Spread.of(np.divide(contender.rates, other.rates))


def fastest(layouts: Mapping[str, Window]) -> Started:
    """Of a peer's layouts, by their set-ups, the one that wins a short race."""
    tried = [Contender(setup, window) for setup, window in layouts.items()]
    race(tried, _TRIAL_SECONDS, _TRIAL_ROUNDS)
    best = max(tried, key=lambda each: ratio(each, tried[0]).median)
    return best.window, f"{best.name}, the fastest of {counted(len(tried), 'layout')}"
