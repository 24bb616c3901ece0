"""Tapes: a task's moments with the actions between them, played in one place and compared in another."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from deeprl_tasks.testing._chooser import Chooser
from deeprl_tasks.testing._moments import Fault, Moment, difference
from deeprl_tasks.testing._players import Player

#: For each step, the action and what followed. Entry 0 has no action, and the moment after the reset.
Tape: TypeAlias = list[tuple[Any, Moment]]


def when(step: int) -> str:
    return f"step {step:,}" if step else "the first reset"


@contextmanager
def placed(place: str) -> Iterator[None]:
    """Say where a fault in this block was."""
    try:
        yield
    except Fault as fault:
        cause = str(fault)
        raise Fault(f"{place}, a{cause[1:]}" if cause.startswith("At ") else f"{place}: {cause}") from None


def start(player: Player, seed: int) -> Moment:
    with placed(f"At {when(0)}"):
        return player.reset(seed)


def play(player: Player, chooser: Chooser, seed: int, seconds: float) -> Iterator[tuple[Any, Moment]]:
    """Yield the entries of a new tape, for as long as these seconds last, and at least one step."""
    moment, step = start(player, seed), 0
    yield None, moment
    deadline = time.monotonic() + seconds
    while not step or time.monotonic() < deadline:
        step += 1
        with placed(f"At {when(step)}"):
            action = chooser.choose(moment, player.sample_action)
        moment = _step(player, action, step)
        yield action, moment


def compare(player: Player, tape: Tape, step: int, moment: Moment, seconds: float) -> tuple[int, str | None]:
    """Follow ``tape`` from ``moment`` at ``step``. Returns how far that went, and what differed there."""
    deadline = time.monotonic() + seconds
    while not (found := difference(tape[step][1], moment)):
        if step + 1 == len(tape) or time.monotonic() > deadline:
            return step, None
        step += 1
        moment = _step(player, tape[step][0], step)
    return step, f"At {when(step)}, {found}."


def _step(player: Player, action: Any, step: int) -> Moment:
    try:
        return player.step(copy.deepcopy(action))  # envs are known to write into their actions
    except Fault as fault:
        raise Fault(f"At {when(step)}, with the action {action!s:.60}: {fault}") from None
