"""The checks. One run of the lone task makes a tape, which the later checks play again elsewhere."""

import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any, Literal

from deeprl_tasks._alarms import Overdue, alarm
from deeprl_tasks._checks import one_of, seconds, whole_number
from deeprl_tasks.pool.parallelized import TaskFn
from deeprl_tasks.pool.policies import on_arrays
from deeprl_tasks.pool.settings import checked_task_fns
from deeprl_tasks.testing import _players
from deeprl_tasks.testing._chooser import Chooser
from deeprl_tasks.testing._moments import Fault, Moment, difference, when
from deeprl_tasks.testing._players import Lone, Player, Pooled
from deeprl_tasks.testing._probe import Facts

DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_STEPS = 50_000
#: The other checks stand on "build" and "step".
SKIPPABLE = ("spaces", "seed", "episodes", "worker", "resume")

# A tape has this many steps, and goes on past the first episode's end, as far as its bounds allow.
_USUAL_STEPS, _STEPS_PAST_AN_END = 300, 20
_TAPE_SECONDS, _TAPE_BYTES, _SHORTEST_TAPE = 3.0, 128 << 20, 10
# A time limit above this is a way of saying that there is none.
_LONGEST_TIME_LIMIT = 10**6

#: An action, and what followed. A tape's first entry has no action, and the moment after the reset.
_Tape = list[tuple[Any, Moment]]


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
        self._tape: _Tape = []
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
        started, dones, size, taping = time.monotonic(), 0, 0, True
        for step, (action, moment) in enumerate(self._play(self._lone)):
            self._steps, elapsed = step, time.monotonic() - started
            dones += moment.ended
            if moment.ended and self._first_end is None:
                self._first_end = step
            if moment.misfit and not self._misfit:
                self._misfit = f"At {when(step)}: {moment.misfit}"
            if taping:
                self._tape.append((action, moment))
                size += len(pickle.dumps(moment.state))
                taping = step < _SHORTEST_TAPE or (elapsed < _TAPE_SECONDS and size < _TAPE_BYTES)
            if self._first_end is None and "episodes" not in self._skip:
                enough = step >= self._max_steps
            else:
                enough = not taping or step >= max(_USUAL_STEPS, (self._first_end or 0) + _STEPS_PAST_AN_END)
            if enough or (step and elapsed > self._timeout):
                break
        self._lone.ask("close")
        return f"{self._steps:,} steps, in which {dones:,} episode{'s' * (dones != 1)} ended"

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
        try:
            remembers = self._replay(self._lone)[1] is not None
        except Fault:
            remembers = True
        remark = "; a used one does not, so it keeps state across episodes" * remembers
        return f"a new task repeats {steps:,} steps exactly{remark}"

    def _check_episodes(self) -> str:
        if self._first_end is not None:
            return f"the first ended at step {self._first_end:,}"
        limit, cut = self._facts.time_limit, self._steps < self._max_steps
        played = f"{self._steps:,} steps{f' and the time limit of {self._timeout:g} s' * cut}"
        if isinstance(limit, Integral) and int(limit) <= _LONGEST_TIME_LIMIT:
            if self._steps <= int(limit):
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
                steps = len(self._record(pooled, len(self._tape) - 1)) - 1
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
        snapshots: dict[int, Any] = dict.fromkeys([last // 3, last, last + 7])
        with self._pool(1) as pooled:

            def save(step: int) -> None:
                if step in snapshots:
                    snapshots[step] = pooled.save()

            tape = self._record(pooled, last + 7 + max(last // 3, _SHORTEST_TAPE), save)
        taken = [step for step, snapshot in snapshots.items() if snapshot]
        with self._pool(1) as pooled:
            for step in reversed(taken):  # or an earlier one could prepare a module's state for a later one
                with _at(f"With a snapshot from {when(step)}"):
                    moment = tape[step][1]._replace(state=pooled.load(snapshots[step]).state)
                    if differs := self._compare(pooled, tape, step, moment)[1]:
                        raise Fault(f"It loads, but goes another way. {differs} {_SAVE_ALL}")
        steps = ", ".join(f"{step:,}" for step in taken)
        return f"snapshots from steps {steps} go on exactly in a new process"

    def _compare_in_pool(self, count: int) -> int:
        with self._pool(count) as pooled, _at("In a pool"):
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
                _at("In this process"),
            ):
                here.ask("build")
                if differs := self._replay(here)[1]:
                    raise Fault(f"It goes another way than in a worker. {differs} {_SAME_EVERYWHERE}")
        except Overdue:
            raise Fault("It works in a worker, but hangs in this process, and was stopped.") from None

    def _pool(self, count: int) -> AbstractContextManager[Pooled]:
        return _players.in_a_pool(self._task_fn, self._facts, count, self._seed, self._timeout)

    def _play(self, player: Player) -> Iterator[tuple[Any, Moment]]:
        """Play without end, and yield the entries of a tape."""
        chooser = Chooser(self._facts, self._policy, self._seed, self._timeout)
        with _at(f"At {when(0)}"):
            moment, action, step = player.reset(self._seed), None, 0
        while True:
            yield action, moment
            step += 1
            with _at(f"At {when(step)}"):
                action = chooser.choose(moment, player)
            with _at(f"At {when(step)}, with the action {action!s:.60}"):
                moment = player.step(action)

    def _record(self, player: Player, steps: int, after: Callable[[int], None] = lambda step: None) -> _Tape:
        tape, deadline = [], time.monotonic() + self._timeout
        for step, entry in enumerate(islice(self._play(player), steps + 1)):
            tape.append(entry)
            after(step)
            if time.monotonic() > deadline:
                break
        return tape

    def _replay(self, player: Player) -> tuple[int, str | None]:
        with _at(f"At {when(0)}"):
            first = player.reset(self._seed)
        return self._compare(player, self._tape, 0, first)

    def _compare(self, player: Player, tape: _Tape, step: int, moment: Moment) -> tuple[int, str | None]:
        """Follow ``tape`` from ``moment`` at ``step``. Returns how far that went, and what differed there."""
        deadline = time.monotonic() + self._timeout
        while not (found := difference(tape[step][1], moment)):
            if step + 1 == len(tape) or time.monotonic() > deadline:
                return step, None
            step += 1
            with _at(f"At {when(step)}"):
                moment = player.step(pickle.loads(pickle.dumps(tape[step][0])))  # envs change their actions
        return step, f"At {when(step)}, {found}."


_SAME_EVERYWHERE = (
    "Look for what differs between processes: globals that the caller has set, the process id, hash() or "
    "the order of a set. A worker has only what imports and task_fn give it."
)
_SAVE_ALL = "Have get_state and set_state cover all that its future depends on, generators and counters too."


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        cause = str(fault)
        joint = f", a{cause[1:]}" if cause.startswith("At ") else f": {cause}"
        raise Fault(place + joint) from None


def _brief(space: Any) -> str:
    if space is None:
        return "undeclared"
    if type(space).__name__ == "Box":
        return f"{space.dtype}{list(space.shape)}"
    text = " ".join(str(space).split())
    return text if len(text) <= 40 else type(space).__name__
