"""Uses a new task in the ways that the checks do not: other resets, many episodes, render, a second close."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from deeprl_tasks.testing.actions import Chooser, RandomChooser
from deeprl_tasks.testing.inspections import Finding, Kind, leaks
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, TimeStep
from deeprl_tasks.testing.trajectories import Runner, located


@dataclass
class Trials:
    """They have a ``worker`` apart from the checks', so that a crash or a hang here is only a warning."""

    worker: Callable[[], AbstractContextManager[Runner]]
    chooser: Chooser
    seed: int
    seconds: float
    #: What could not be tried, and why.
    remarks: list[str] = field(default_factory=list)
    #: The first state or reward of these episodes that does not fit the spaces.
    violation: str | None = None

    def findings(self, skip: Collection[str]) -> Iterator[Finding]:
        """Run the trials, but for those whose kind is in ``skip``."""
        trials: list[tuple[Kind, Callable[[Runner], Iterable[Finding] | None]]] = [
            ("interface", self._try_resets),
            ("leaks", self._try_many_episodes),
            ("render", self._try_rendering),
            ("interface", self._try_closing_twice),
        ]
        with ExitStack() as workers:
            runner = None
            for kind, trial in (each for each in trials if each[0] not in skip):
                try:
                    if runner is None:
                        runner = workers.enter_context(self.worker())
                        runner.ask("build")
                    try:
                        yield from trial(runner) or ()
                    except Inconclusive as reason:
                        self.remarks.append(f"{kind} not checked: {reason}")
                    yield from runner.ask("findings")
                except CheckError as error:
                    yield Finding(kind, str(error))
                    workers.close()  # the task may be broken now, so the next trial gets a new one
                    runner = None

    def _try_resets(self, runner: Runner) -> None:
        with located("At a first reset without a seed"):
            runner.ask("reset", None)
        with located("At a reset with options={}"):
            runner.ask("reset", self.seed, {})

    def _try_many_episodes(self, runner: Runner) -> Iterator[Finding]:
        play_rounds = partial(self._play_rounds, runner, time.monotonic() + self.seconds)
        with located("In a later episode"):
            self.violation = runner.ask("reset", self.seed ^ 1).violation
            yield from leaks.leak_findings(play_rounds, partial(runner.ask, "usage"))

    def _play_rounds(self, runner: Runner, deadline: float, rounds: int) -> None:
        for time_step in (each for _ in range(rounds) for each in self._round(runner)):
            self.violation = self.violation or time_step.violation
            if time.monotonic() > deadline:
                raise Inconclusive(f"it takes over {self.seconds:g} s, and the check is not strict")

    def _round(self, runner: Runner) -> Iterator[TimeStep]:
        if isinstance(self.chooser, RandomChooser):
            yield (first := runner.start(None))
            yield from (each for _, each in runner.skim(self.chooser, first, leaks.STEPS_PER_ROUND))
        else:
            yield from (
                each for *_, each in islice(runner.play(self.chooser, None), leaks.STEPS_PER_ROUND + 1)
            )

    def _try_rendering(self, runner: Runner) -> Iterator[Finding]:
        list(islice(runner.play(self.chooser, self.seed), 2))
        yield from runner.ask("render")
        yield from runner.ask("render_other_modes", self.seed)

    def _try_closing_twice(self, runner: Runner) -> None:
        with located("When it is closed twice"):
            runner.ask("close_twice")
