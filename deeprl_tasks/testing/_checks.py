"""The checks. One run of the lone task makes a tape, which the later checks play again elsewhere."""

import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any, Literal

from deeprl_tasks.common.arguments import one_of, seconds, whole_number
from deeprl_tasks.pool.parallelized import TaskFn
from deeprl_tasks.pool.rollout.policies import on_arrays
from deeprl_tasks.pool.settings import checked_task_fns
from deeprl_tasks.testing import _players
from deeprl_tasks.testing._chooser import Chooser
from deeprl_tasks.testing._moments import Fault, Moment
from deeprl_tasks.testing._players import Lone, Player, Pooled
from deeprl_tasks.testing._probe import Facts
from deeprl_tasks.testing._tapes import Tape, compare, placed, play, start, when
from deeprl_tasks.testing.alarms import Overdue, alarm

DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_STEPS = 50_000
#: The other checks stand on "build" and "step".
SKIPPABLE = ("spaces", "seed", "episodes", "worker", "resume")

# A tape has this many steps, and goes on past the first episode's end, as far as its bounds allow.
_USUAL_STEPS, _STEPS_PAST_AN_END = 300, 20
_TAPE_SECONDS, _TAPE_BYTES = 3.0, 128 << 20
_SHORTEST_TAPE, _LONGEST_TAPE = 10, 2000
# A time limit above this is a way of saying that there is none.
_LONGEST_TIME_LIMIT = 10**6

_SAME_EVERYWHERE = (
    "Look for what differs between processes: globals that the caller has set, the process id, hash() or "
    "the order of a set. A worker has only what imports and task_fn give it."
)
_SAVE_ALL = "Have get_state and set_state cover all that its future depends on, generators and counters too."


@dataclass(frozen=True)
class Outcome:
    """How one check went. ``detail`` says what was verified, why not, or the cause of the failure."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


class _Undecided(Exception):
    """A check cannot tell. The message says why."""


class Examination:
    """The arguments are those of ``check_task``."""

    _lone: Lone
    _facts: Facts

    def __init__(
        self,
        task_fn: TaskFn,
        policy: Callable[[Any], Any] | None,
        timeout: float,
        max_steps: int,
        skip: str | Iterable[str],
        resume: bool,
        seed: int,
    ) -> None:
        (self._task_fn,) = checked_task_fns([task_fn], 1)
        if not (policy is None or callable(policy)):
            raise TypeError(f"policy must be a function from states to actions, but is {policy!r}.")
        if timeout is None or not (seconds("timeout", timeout) or 0) < 1e9:
            raise ValueError(f"timeout must be a finite number of seconds, but is {timeout!r}.")
        self._skip = {skip} if isinstance(skip, str) else set(skip)
        for check in self._skip:
            one_of("Each check to skip", check, SKIPPABLE)
        self.name = task_fn if isinstance(task_fn, str) else getattr(task_fn, "__name__", "The task")
        self._policy = None if policy is None else on_arrays(policy)
        self._timeout = float(timeout)
        self._max_steps = whole_number("max_steps", max_steps, minimum=1)
        self._seed = whole_number("seed", seed)
        self._checks = ["build", "step", *(check for check in SKIPPABLE if resume or check != "resume")]
        self._tape: Tape = []
        self._steps = 0
        self._first_end: int | None = None
        self._misfit: str | None = None
        self._repeats = False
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
                if outcome.status == "failed" and check not in SKIPPABLE:
                    broken = check
                yield outcome

    def _outcome(self, check: str) -> Outcome:
        started = time.monotonic()
        try:
            detail = getattr(self, f"_check_{check}")()
        except Fault as fault:
            return Outcome(check, "failed", str(fault), time.monotonic() - started)
        except _Undecided as reason:
            return Outcome(check, "skipped", str(reason), time.monotonic() - started)
        return Outcome(check, "passed", detail, time.monotonic() - started)

    # One method per check. Each returns what it has verified, or raises.

    def _check_build(self) -> str:
        self._lone = self._workers.enter_context(_players.in_a_worker(self._task_fn, self._timeout))
        self._facts = facts = self._lone.ask("build")
        self.name = facts.name
        return f"states {_brief(facts.observation_space)}, actions {_brief(facts.action_space)}"

    def _check_step(self) -> str:
        started, size, taping = time.monotonic(), 0, True
        deadline, chooser = started + self._timeout, self._chooser()
        for step, (action, moment) in enumerate(play(self._lone, chooser, self._seed, self._timeout)):
            self._note(step, moment.ended, moment.misfit, f"At {when(step)}")
            if taping:
                self._tape.append((action, moment))
                size += len(pickle.dumps(moment.state))
                in_time = time.monotonic() < started + _TAPE_SECONDS
                taping = step < _SHORTEST_TAPE or (step < _LONGEST_TAPE and size < _TAPE_BYTES and in_time)
            if self._awaits_an_end():
                enough = not taping and self._policy is None
            else:
                usual = max(_USUAL_STEPS, (self._first_end or 0) + _STEPS_PAST_AN_END)
                enough = not taping or step >= usual
            if enough:
                break
        self._wait_for_an_end(chooser.choose, moment, deadline)
        self._lone.ask("close")
        return f"{self._steps:,} steps, with {'random actions' if self._policy is None else 'the policy'}"

    def _check_spaces(self) -> str:
        if self._misfit:
            raise Fault(self._misfit)
        space = "its first state's layout" if self._facts.observation_space is None else "its space"
        return f"every state fits {space}, and every reward is finite"

    def _check_seed(self) -> str:
        self._lone.ask("build")
        steps, differs = self._replay(self._lone)
        if differs:
            drawn = " and ".join(self._lone.ask("globals_drawn_from"))
            source = f"It draws from {drawn}, which a task's seed does not reach. " if drawn else ""
            raise Fault(
                f"A new task with the same seed and actions went another way. {differs} {source}"
                "Pass the seed on with super().reset(seed=seed), and draw only from self.np_random."
            )
        self._repeats = True
        # No fault: curricula and running statistics are meant to outlast episodes.
        remembers = self._replay(self._lone)[1] is not None
        remark = "; a used one does not, so it keeps state across episodes" * remembers
        return f"a new task repeats {steps:,} steps exactly{remark}"

    def _check_episodes(self) -> str:
        if self._first_end is not None and self._first_end <= self._max_steps:
            return f"the first ended at step {self._first_end:,}"
        limit, steps = self._facts.time_limit, min(self._steps, self._max_steps)
        cut = steps < self._max_steps
        played = f"{steps:,} steps{f' and the time limit of {self._timeout:g} s' * cut}"
        if isinstance(limit, Integral) and int(limit) <= _LONGEST_TIME_LIMIT:
            if steps <= int(limit):
                raise _Undecided(f"none ended within {played}, but its own limit is {limit:,} steps")
            raise Fault(f"No episode ended within {played}, though its max_steps is {limit:,}. Enforce that.")
        raise Fault(
            f"No episode ended within {played}. Give the task a limit, such as Gymnasium's TimeLimit. "
            f"Or give the check more {'time' if cut else 'steps'} or a policy that gets there, or skip it."
        )

    def _check_worker(self) -> str:
        self._workers.close()
        if not self._repeats:
            with self._pool(1) as pooled:
                steps = len([*self._play(pooled, len(self._tape) - 1)]) - 1
            return f"{steps:,} steps in a pool; not compared, as that takes the check of seeds"
        try:
            steps = self._compare_in_pool(2)
        except Fault as fault:
            self._compare_in_pool(1)
            raise Fault(
                f"It works alone in a pool, but not beside a second task. {fault}\n"
                "Look for state that they share, in a module, a class, a global generator, a file or a port."
            ) from None
        self._compare_here()
        return f"the same {steps:,} steps in a pool, alone in a worker, and in this process"

    def _check_resume(self) -> str:
        self._workers.close()
        last = len(self._tape) - 1
        # One is early. The others are usually in later episodes, and not both at the start of one.
        chosen, snapshots = (last // 3, last, last + 7), {}
        tape: Tape = []
        with self._pool(1) as pooled:
            for step, entry in enumerate(self._play(pooled, chosen[-1] + max(last // 3, _SHORTEST_TAPE))):
                tape.append(entry)
                if step in chosen:
                    snapshots[step] = pooled.save()
        if not snapshots:
            raise _Undecided(f"it played only {len(tape) - 1} steps within the time limit")
        with self._pool(1) as pooled:
            # The latest first, or an earlier one could prepare a module's state for it.
            for step in reversed(snapshots):
                with placed(f"With a snapshot from {when(step)}"):
                    moment = tape[step][1]._replace(state=pooled.load(snapshots[step]).state)
                    if differs := compare(pooled, tape, step, moment, self._timeout)[1]:
                        raise Fault(f"It loads, but goes another way. {differs} {_SAVE_ALL}")
        steps = ", ".join(f"{step:,}" for step in snapshots)
        return f"snapshots from steps {steps} go on exactly in a new process"

    def _wait_for_an_end(self, choose: Callable[..., Any], moment: Moment, deadline: float) -> None:
        """Past the tape's end, the worker draws the random actions itself."""
        while self._policy is None and self._awaits_an_end() and time.monotonic() < deadline:
            place, most = f"Some time after {when(self._steps)}", self._max_steps - self._steps
            with placed(place):
                choose, moment, steps, misfit = self._lone.ask("wander", choose, moment, most)
            self._note(self._steps + steps, moment.ended, misfit, place)

    def _note(self, step: int, ended: bool, misfit: str | None, place: str) -> None:
        self._steps = step
        if ended and self._first_end is None:
            self._first_end = step
        if misfit and not self._misfit:
            self._misfit = f"{place}: {misfit}"

    def _awaits_an_end(self) -> bool:
        return self._first_end is None and self._steps < self._max_steps and "episodes" not in self._skip

    def _chooser(self) -> Chooser:
        return Chooser(self._facts, self._policy, self._seed, self._timeout)

    def _compare_in_pool(self, count: int) -> int:
        with self._pool(count) as pooled, placed("In a pool"):
            steps, differs = self._replay(pooled)
            if differs:
                raise Fault(f"It goes another way than it does alone. {differs} {_SAME_EVERYWHERE}")
        return steps

    def _compare_here(self) -> None:
        """Only now is the task known not to crash or hang, so only now does it enter the caller."""
        try:
            with (
                alarm(3 * self._timeout),
                _players.in_this_process(self._task_fn) as here,
                placed("In this process"),
            ):
                here.ask("build")
                if differs := self._replay(here)[1]:
                    raise Fault(f"It goes another way than in a worker. {differs} {_SAME_EVERYWHERE}")
        except Overdue:
            raise Fault("It works in a worker, but hangs in this process, and was stopped.") from None

    def _pool(self, count: int) -> AbstractContextManager[Pooled]:
        return _players.in_a_pool(self._task_fn, self._facts, count, self._seed, self._timeout)

    def _play(self, player: Player, steps: int) -> Iterator[tuple[Any, Moment]]:
        return islice(play(player, self._chooser(), self._seed, self._timeout), steps + 1)

    def _replay(self, player: Player) -> tuple[int, str | None]:
        return compare(player, self._tape, 0, start(player, self._seed), self._timeout)


def _brief(space: Any) -> str:
    if space is None:
        return "undeclared"
    if type(space).__name__ == "Box":
        return f"{space.dtype}{list(space.shape)}"
    text = " ".join(str(space).split())
    return text if len(text) <= 40 else type(space).__name__
