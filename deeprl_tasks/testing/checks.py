"""The checks. One run of the lone task makes a trajectory, which the later checks play again elsewhere.

checks -> trajectories -> runners -> probe -> the task alone, in a worker or in the caller
   |           |             +-----> the task in an ordinary pool
   |           +-> actions: the policy's, or random legal ones
   +-> inspections: the faults that only give a warning
"""

import math
import pickle
import time
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, Literal, TypeAlias

from deeprl_tasks.common.arguments import one_of, seconds, whole_number
from deeprl_tasks.pool.parallelized import TaskFn
from deeprl_tasks.pool.protocol.rollout.policies import Policy, check_policy
from deeprl_tasks.pool.settings import checked_task_fns
from deeprl_tasks.testing import runners
from deeprl_tasks.testing.actions import Chooser, PolicyChooser, RandomChooser, Specs
from deeprl_tasks.testing.inspections import KINDS, Finding
from deeprl_tasks.testing.inspections.seeding import ignored_seed, unlike_a_new_task
from deeprl_tasks.testing.inspections.trials import Trials
from deeprl_tasks.testing.time_steps import CheckError, Inconclusive, TimeStep
from deeprl_tasks.testing.trajectories import Runner, Trajectory, located, when

DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_STEPS = 50_000
# All checks but "build" and "step", which the others need.
_OPTIONAL = ("spaces", "seed", "episodes", "worker", "resume")
#: Those checks, and the kinds of warnings.
SKIPPABLE = (*_OPTIONAL, *KINDS)

# The recorded trajectory has this many steps and goes past the first episode's end, within the bounds below.
_USUAL_STEPS, _STEPS_PAST_AN_END = 300, 20
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS, _MOST_BYTES = 10, 2000, 3.0, 128 << 20
# Snapshots are taken at these steps, and this far on either side of the first episode's end.
_SNAPSHOT_STEPS, _STEPS_FROM_AN_END = (100, 307), 7
_STEPS_AFTER_A_SNAPSHOT = 100
# A time limit above this is a way of saying that there is none.
_LONGEST_TIME_LIMIT = 10**6

_SAME_EVERYWHERE = (
    "Look for what differs between processes: globals that the caller has set, the process id, hash() or "
    "the order of a set. A worker has only what imports and task_fn give it."
)
_SAVE_ALL = "Have get_state and set_state cover all that its future depends on, generators and counters too."

_Status: TypeAlias = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    """How one check went. ``detail`` says what was verified, why not, or the cause of the failure."""

    check: str
    status: _Status
    detail: str
    seconds: float
    #: Faults that fail only a strict check. Each begins with its kind, as in "aliasing: ...".
    warnings: tuple[str, ...] = ()


class TaskChecker:
    """Runs the checks on one task. The arguments are those of ``check_task``."""

    _lone: Runner
    _specs: Specs

    def __init__(
        self,
        task_fn: TaskFn,
        policy: Policy | None,
        timeout: float,
        max_steps: int,
        skip: str | Iterable[str],
        resume: bool,
        seed: int,
        strict: bool,
    ) -> None:
        (self._task_fn,) = checked_task_fns([task_fn], 1)
        if timeout is None or not (seconds("timeout", timeout) or 0) < 1e9:
            raise ValueError(f"timeout must be a finite number of seconds below 1e9, but is {timeout!r}.")
        self._skip = {skip} if isinstance(skip, str) else set(skip)
        for check in self._skip:
            one_of("Each check to skip", check, SKIPPABLE)
        self.name = task_fn if isinstance(task_fn, str) else getattr(task_fn, "__name__", "The task")
        if policy is not None:
            check_policy(policy)
        self._policy = policy
        self._timeout = float(timeout)
        self._max_steps = whole_number("max_steps", max_steps, minimum=1)
        self._seed = whole_number("seed", seed)
        self._checks = ["build", "step", *(check for check in _OPTIONAL if resume or check != "resume")]
        self._strict = strict
        # With either, only steps bound the play, so that a slow machine checks as much as a fast one.
        self._play_seconds = math.inf if resume or strict else self._timeout
        self._record_seconds = math.inf if resume or strict else _MOST_SECONDS
        self._trajectory: Trajectory = {}
        self._steps = 0
        self._first_end: int | None = None
        self._violation: str | None = None
        self._later_violation: str | None = None
        self._repeats = False
        #: Those of the check that is under way.
        self._findings: list[Finding] = []
        self._workers = ExitStack()

    def outcomes(self) -> Generator[Outcome, None, None]:
        """Run the checks, and yield the outcome of each when it is known."""
        broken = None
        with self._workers:
            for check in self._checks:
                if broken or check in self._skip:
                    yield Outcome(check, "skipped", f"{broken} failed" if broken else "as asked", 0.0)
                    continue
                outcome = self._outcome(check)
                if outcome.status == "failed" and check not in _OPTIONAL:
                    broken = check
                if self._strict and outcome.warnings and outcome.status != "failed":
                    outcome = replace(outcome, status="failed", detail="A strict check allows no warning.")
                yield outcome

    def _outcome(self, check: str) -> Outcome:
        started, self._findings = time.monotonic(), []
        status: _Status
        try:
            status, detail = "passed", getattr(self, f"_check_{check}")()
        except CheckError as error:
            status, detail = "failed", str(error)
        except Inconclusive as reason:
            status, detail = "skipped", str(reason)
        warnings = dict.fromkeys(f"{kind}: {text}" for kind, text in self._findings if kind not in self._skip)
        return Outcome(check, status, detail, time.monotonic() - started, tuple(warnings))

    # One method per check. Each returns what it has verified, or raises.

    def _check_build(self) -> str:
        self._lone = self._workers.enter_context(runners.in_a_worker(self._task_fn, self._timeout))
        self._specs = specs = self._lone.ask("build")
        self.name = specs.name
        return f"states {_brief(specs.observation_space)}, actions {_brief(specs.action_space)}"

    def _check_step(self) -> str:
        started, size, recording = time.monotonic(), 0, True
        deadline, chooser = started + self._play_seconds, self._chooser()
        for step, action, time_step in self._lone.play(chooser, self._seed):
            self._note(step, time_step.ended, time_step.violation, f"At {when(step)}")
            if recording:
                self._trajectory[step] = action, time_step
                size += len(pickle.dumps(time_step.state))
                in_time = time.monotonic() < started + self._record_seconds
                recording = step < _FEWEST_STEPS or (step < _MOST_STEPS and size < _MOST_BYTES and in_time)
            if self._awaits_an_end():
                enough = not recording and self._policy is None
            else:
                enough = not recording or step >= max(
                    _USUAL_STEPS, (self._first_end or 0) + _STEPS_PAST_AN_END
                )
            if enough or (step and time.monotonic() > deadline):
                break
        if isinstance(chooser, RandomChooser):
            self._wait_for_an_end(chooser, time_step, deadline)
        self._findings += self._lone.ask("findings")
        self._lone.ask("close")
        worker = partial(runners.in_a_worker, self._task_fn, self._timeout)
        trials = Trials(worker, self._chooser(), self._seed, self._play_seconds)
        self._findings += trials.findings(self._skip)
        self._later_violation = trials.violation
        actions = "random actions" if self._policy is None else "the policy"
        return "; ".join([f"{self._steps:,} steps, with {actions}", *trials.remarks])

    def _check_spaces(self) -> str:
        if self._violation:
            raise CheckError(self._violation)
        if self._later_violation:
            self._findings.append(
                Finding("interface", f"With the seed {self._seed ^ 1}: {self._later_violation}")
            )
        space = "its first state's layout" if self._specs.observation_space is None else "its space"
        return f"every state fits {space}, and every reward is finite"

    def _check_seed(self) -> str:
        self._lone.ask("build")
        as_built = self._lone.ask("generators")
        if differs := self._replay(self._lone):
            drawn = " and ".join(self._lone.ask("globals_drawn_from"))
            source = f"It draws from {drawn}, which a task's seed does not reach. " if drawn else ""
            raise CheckError(
                f"A new task with the same seed and actions went another way. {differs} {source}"
                "Pass the seed on with super().reset(seed=seed), and draw only from self.np_random."
            )
        self._repeats = True
        # This is no failure: curricula and running statistics are meant to outlast episodes.
        self._findings += unlike_a_new_task(self._lone, self._trajectory, self._seed)
        remembers = any(finding.kind == "kept-state" for finding in self._findings)
        self._findings += ignored_seed(self._lone, self._trajectory, self._seed, as_built)
        remark = "; a used one does not, so it keeps state across episodes" * remembers
        return f"a new task repeats {len(self._trajectory) - 1:,} steps exactly{remark}"

    def _check_episodes(self) -> str:
        if self._first_end is not None and self._first_end <= self._max_steps:
            return f"the first ended at step {self._first_end:,}"
        limit, steps = self._specs.time_limit, min(self._steps, self._max_steps)
        cut = steps < self._max_steps
        played = f"{steps:,} steps{f' and the time limit of {self._timeout:g} s' * cut}"
        if isinstance(limit, Integral) and int(limit) <= _LONGEST_TIME_LIMIT:
            if steps <= int(limit):
                raise Inconclusive(f"none ended within {played}, but its own limit is {limit:,} steps")
            raise CheckError(
                f"No episode ended within {played}, though its max_steps is {limit:,}. Enforce that."
            )
        raise CheckError(
            f"No episode ended within {played}. Give the task a limit, such as Gymnasium's TimeLimit. "
            f"Or give the check more {'time' if cut else 'steps'} or a policy that gets there, or skip it."
        )

    def _check_worker(self) -> str:
        self._workers.close()
        steps = len(self._trajectory) - 1
        if not self._repeats:
            with self._pool(1) as pooled:
                list(islice(pooled.play(self._chooser(), self._seed), steps + 1))
            return f"{steps:,} steps in a pool; not compared, as that takes the check of seeds"
        try:
            self._compare_in_pool(2)
        except CheckError as error:
            self._compare_in_pool(1)
            raise CheckError(
                f"It works alone in a pool, but not beside a second task. {error}\n"
                "Look for state that they share, in a module, a class, a file or a port."
            ) from None
        # This comes last, since a task that crashes here would take the caller with it.
        with runners.in_this_process(self._task_fn, self._timeout) as here, located("In this process"):
            here.ask("build")
            if differs := self._replay(here):
                raise CheckError(f"It goes another way than in a worker. {differs} {_SAME_EVERYWHERE}")
        return f"the same {steps:,} steps in a pool, alone in a worker, and in this process"

    def _check_resume(self) -> str:
        self._workers.close()
        trajectory, snapshots, end = self._play_with_snapshots()
        with self._pool(1) as pooled:
            # Load the latest first: an earlier one could set up module state that a later one lacks.
            for step in reversed(snapshots):
                with located(f"With a snapshot from {when(step)}"):
                    time_step = trajectory[step][1]._replace(state=pooled.ask("load", snapshots[step]))
                    if differs := pooled.first_difference(trajectory, time_step, step):
                        raise CheckError(f"It loads, but goes another way. {differs} {_SAVE_ALL}")
        verified = f"snapshots from steps {', '.join(map(str, snapshots))} go on exactly in a new process"
        if end is None:
            raise Inconclusive(f"could not cross an episode's end, since it came to none; {verified}")
        return f"{verified}, across the episode's end at step {end:,}"

    def _play_with_snapshots(self) -> tuple[Trajectory, dict[int, Any], int | None]:
        """The steps that follow each snapshot, the snapshots by step, and the first episode's end."""
        trajectory: Trajectory = {}
        snapshots, planned, end, record_until = {}, set(_SNAPSHOT_STEPS), None, 0
        if self._first_end is not None:
            planned.add(max(self._first_end - _STEPS_FROM_AN_END, 0))
        with self._pool(1) as pooled:
            for step, action, time_step in pooled.play(self._chooser(), self._seed):
                if time_step.ended and end is None:
                    end = step
                    planned.add(end + _STEPS_FROM_AN_END)
                if step in planned:
                    snapshots[step], record_until = pooled.ask("save"), step + _STEPS_AFTER_A_SNAPSHOT
                if step <= record_until:
                    trajectory[step] = action, time_step
                awaits_an_end = end is None and self._first_end is not None and step < self._max_steps
                if step >= max(planned) + _STEPS_AFTER_A_SNAPSHOT and not awaits_an_end:
                    break
        return trajectory, snapshots, end

    def _wait_for_an_end(self, chooser: RandomChooser, time_step: TimeStep, deadline: float) -> None:
        """Play on without recording."""
        before = self._steps
        played = self._lone.skim(chooser, time_step, self._max_steps - before)
        while self._awaits_an_end() and time.monotonic() < deadline:
            place = f"Some time after {when(self._steps)}"
            with located(place):
                steps, time_step = next(played)
            self._note(before + steps, time_step.ended, time_step.violation, place)

    def _note(self, step: int, ended: bool, violation: str | None, place: str) -> None:
        self._steps = step
        if ended and self._first_end is None:
            self._first_end = step
        if violation and not self._violation:
            self._violation = f"{place}: {violation}"

    def _awaits_an_end(self) -> bool:
        wanted = "episodes" not in self._skip or ("resume" in self._checks and "resume" not in self._skip)
        return wanted and self._first_end is None and self._steps < self._max_steps

    def _chooser(self) -> Chooser:
        if self._policy is None:
            return RandomChooser(self._specs, self._seed)
        return PolicyChooser(self._specs, self._policy, self._timeout)

    def _compare_in_pool(self, count: int) -> None:
        with self._pool(count) as pooled, located("In a pool"):
            if differs := self._replay(pooled):
                raise CheckError(f"It goes another way than it does alone. {differs} {_SAME_EVERYWHERE}")

    def _pool(self, count: int) -> AbstractContextManager[Runner]:
        """The tasks share a process if they would in a large pool."""
        processes = count if self._specs.waits else 1
        return runners.in_a_pool(self._task_fn, count, processes, self._seed, self._timeout)

    def _replay(self, runner: Runner) -> str | None:
        return runner.first_difference(self._trajectory, runner.start(self._seed))


def _brief(space: Any) -> str:
    if space is None:
        return "undeclared"
    if type(space).__name__ == "Box":
        return f"{space.dtype}{list(space.shape)}"
    text = " ".join(str(space).split())
    return text if len(text) <= 40 else type(space).__name__
