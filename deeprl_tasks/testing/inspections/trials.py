"""Uses a new task in the ways that the checks do not: other resets, many episodes, render, a second close."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import islice

from deeprl_tasks.testing.actions import Chooser, RandomChooser
from deeprl_tasks.testing.inspections import Finding, Kind, leaks
from deeprl_tasks.testing.runners import LoneRunner
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, TimeStep
from deeprl_tasks.testing.trajectories import located, play, skim, start


class Trials:
    """They have a worker apart from the checks', so that a crash or a hang here is only a warning."""

    _runner: LoneRunner

    def __init__(
        self,
        worker: Callable[[], AbstractContextManager[LoneRunner]],
        chooser: Chooser,
        seed: int,
        seconds: float,
    ) -> None:
        self._worker = worker
        self._chooser = chooser
        self._seed = seed
        self._seconds = seconds
        self.findings: list[Finding] = []
        #: What could not be tried, and why.
        self.remarks: list[str] = []
        #: The first state or reward of these episodes that does not fit the spaces.
        self.violation: str | None = None

    def run(self, skip: Collection[str]) -> None:
        """Run the trials, but for those whose kind is in ``skip``."""
        trials: list[tuple[Kind, Callable[[], None]]] = [
            ("interface", self._try_resets),
            ("leaks", self._try_many_episodes),
            ("render", self._try_rendering),
            ("interface", self._try_closing_twice),
        ]
        with ExitStack() as workers:
            built = False
            for kind, trial in (each for each in trials if each[0] not in skip):
                try:
                    if not built:
                        self._runner = workers.enter_context(self._worker())
                        self._runner.ask("build")
                        built = True
                    self._attempt(kind, trial)
                except CheckError as error:
                    self.findings.append(Finding(kind, str(error)))
                    workers.close()  # the task may be broken now, so the next trial gets a new one
                    built = False

    def _attempt(self, kind: Kind, trial: Callable[[], None]) -> None:
        try:
            trial()
        except Inconclusive as reason:
            self.remarks.append(f"{kind} not checked: {reason}")
        self.findings += self._runner.ask("findings")

    def _try_resets(self) -> None:
        with located("At a first reset without a seed"):
            self._runner.reset(None)
        with located("At a reset with options={}"):
            self._runner.ask("reset", self._seed, {})

    def _try_many_episodes(self) -> None:
        play_rounds = partial(self._play_rounds, time.monotonic() + self._seconds)
        with located("In a later episode"):
            self.violation = self._runner.reset(self._seed ^ 1).violation
            self.findings += leaks.leak_findings(play_rounds, partial(self._runner.ask, "usage"))

    def _play_rounds(self, deadline: float, rounds: int) -> None:
        for _ in range(rounds):
            for time_step in self._round():
                self.violation = self.violation or time_step.violation
                if time.monotonic() > deadline:
                    raise Inconclusive(f"it takes over {self._seconds:g} s, and the check is not strict")

    def _round(self) -> Iterator[TimeStep]:
        runner, chooser = self._runner, self._chooser
        if isinstance(chooser, RandomChooser):
            yield (first := start(runner, None))
            yield from (each for _, each in skim(runner, chooser, first, leaks.STEPS_PER_ROUND))
        else:
            yield from (each for *_, each in islice(play(runner, chooser, None), leaks.STEPS_PER_ROUND + 1))

    def _try_rendering(self) -> None:
        list(islice(play(self._runner, self._chooser, self._seed), 2))
        self.findings += self._runner.ask("render")
        self.findings += self._runner.ask("render_other_modes", self._seed)

    def _try_closing_twice(self) -> None:
        with located("When it is closed twice"):
            self._runner.ask("close_twice")
