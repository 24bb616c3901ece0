"""Recording a task's trajectory in one place, and comparing it with the same actions in another."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeAlias

from deeprl_tasks.testing.actions import Chooser, RandomChooser
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, TimeStep, difference

#: By step, the action and what followed. Step 0 is the reset, and has no action.
Trajectory: TypeAlias = dict[int, tuple[Any, TimeStep]]


class Runner:
    """Plays a task. ``do`` carries out a command where the task is, and may return an error to raise."""

    def __init__(self, do: Callable[..., Any]) -> None:
        self._do = do

    def ask(self, command: str, *args: Any) -> Any:
        answer = self._do(command, *args)
        if isinstance(answer, CheckError | Inconclusive):
            raise answer
        return answer

    def start(self, seed: int | None) -> TimeStep:
        with located("At a reset" if seed is None else f"At {when(0)}"):
            return TimeStep(*self.ask("reset", seed))

    def play(self, chooser: Chooser, seed: int | None) -> Iterator[tuple[int, Any, TimeStep]]:
        """Reset the task and play without end. Yields each step's number, its action and what followed."""
        yield 0, None, (time_step := self.start(seed))
        for step in count(1):
            with located(f"At {when(step)}"):
                action = chooser.choose(time_step, lambda: self.ask("sample_action"))
            yield step, action, (time_step := self._step(action, step))

    def skim(self, chooser: RandomChooser, time_step: TimeStep, most: int) -> Iterator[tuple[int, TimeStep]]:
        """Play ``most`` steps after ``time_step`` inside the worker, which saves a round trip for each.

        Yields the steps so far and the latest time step, at each episode's end and many times a second.
        """
        played = 0
        while played < most:
            chooser.spaces, time_step, steps = self.ask("skim", chooser, time_step, most - played)
            yield (played := played + steps), time_step

    def replay(
        self, trajectory: Trajectory, first: TimeStep, step: int = 0
    ) -> Iterator[tuple[int, TimeStep]]:
        """Follow ``trajectory`` up to its next gap. The task has given ``first`` as that ``step``."""
        yield step, first
        while (step := step + 1) in trajectory:
            yield step, self._step(trajectory[step][0], step)

    def first_difference(self, trajectory: Trajectory, first: TimeStep, step: int = 0) -> str | None:
        """Where such a replay leaves ``trajectory``; or None."""
        for number, time_step in self.replay(trajectory, first, step):
            if found := difference(trajectory[number][1], time_step):
                return f"At {when(number)}, {found}."
        return None

    def _step(self, action: Any, step: int) -> TimeStep:
        try:
            return TimeStep(*self.ask("step", copy.deepcopy(action)))  # envs are known to write into actions
        except CheckError as error:
            raise CheckError(f"At {when(step)}, with the action {action!s:.60}: {error}") from None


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
