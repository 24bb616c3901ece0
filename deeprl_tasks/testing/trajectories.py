"""Recording a task's trajectory in one place, and comparing it with the same actions in another."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeAlias

from deeprl_tasks.testing.actions import Chooser, RandomChooser
from deeprl_tasks.testing.runners import LoneRunner, Runner
from deeprl_tasks.testing.time_steps import CheckError, TimeStep, difference

#: By step, the action and what followed. Step 0 is the reset, and has no action.
Trajectory: TypeAlias = dict[int, tuple[Any, TimeStep]]


def when(step: int) -> str:
    return f"step {step:,}" if step else "the first reset"


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where an error in this block was."""
    try:
        yield
    except CheckError as error:
        cause = str(error)
        raise CheckError(
            f"{place}, a{cause[1:]}" if cause.startswith("At ") else f"{place}: {cause}"
        ) from None


def start(runner: Runner, seed: int | None) -> TimeStep:
    with located("At a reset" if seed is None else f"At {when(0)}"):
        return runner.reset(seed)


def play(runner: Runner, chooser: Chooser, seed: int | None) -> Iterator[tuple[int, Any, TimeStep]]:
    """Reset the task and play without end. Yields each step's number, its action and what followed."""
    time_step = start(runner, seed)
    yield 0, None, time_step
    for step in count(1):
        with located(f"At {when(step)}"):
            action = chooser.choose(time_step, runner.sample_action)
        time_step = _step(runner, action, step)
        yield step, action, time_step


def skim(
    runner: LoneRunner, chooser: RandomChooser, time_step: TimeStep, most: int
) -> Iterator[tuple[int, TimeStep]]:
    """Play ``most`` steps after ``time_step`` inside the worker, which saves a round trip for each.

    Yields the steps so far and the latest time step, at each episode's end and many times a second.
    """
    played = 0
    while played < most:
        moved, time_step, steps = runner.ask("play_towards_an_end", chooser, time_step, most - played)
        chooser.spaces, played = moved.spaces, played + steps
        yield played, time_step


def replayed(
    runner: Runner, trajectory: Trajectory, step: int, time_step: TimeStep
) -> Iterator[tuple[int, TimeStep]]:
    """Follow ``trajectory`` from ``time_step`` at ``step`` up to its next gap."""
    yield step, time_step
    while (step := step + 1) in trajectory:
        yield step, _step(runner, trajectory[step][0], step)


def first_difference(runner: Runner, trajectory: Trajectory, first: int, time_step: TimeStep) -> str | None:
    """Where a replay from ``time_step``, at the step ``first``, leaves ``trajectory``; or None."""
    for step, each in replayed(runner, trajectory, first, time_step):
        if found := difference(trajectory[step][1], each):
            return f"At {when(step)}, {found}."
    return None


def _step(runner: Runner, action: Any, step: int) -> TimeStep:
    try:
        return runner.step(copy.deepcopy(action))  # envs are known to write into their actions
    except CheckError as error:
        raise CheckError(f"At {when(step)}, with the action {action!s:.60}: {error}") from None
