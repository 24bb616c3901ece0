"""The places where the checks play a task. Each turns whatever goes wrong there into a ``Fault``."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from deeprl_tasks.errors import TaskError, TaskTimeout, UnknownTask, WorkerDied
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.parallelized import ParallelizedTask, TaskFn
from deeprl_tasks.tasks.base import TRUNCATED
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.testing._moments import Fault, Moment, difference
from deeprl_tasks.testing._probe import Facts, Probe, build_first
from deeprl_tasks.testing.explaining import explained

# For a worker's imports and a kernel's compilation, which are not the task's own time.
_START_SECONDS = 60.0
_ACTIVITIES = {"build": "constructor", "wander": "step"}
_TASK_PREFIX = re.compile(r"^Task \d+( \(\S+\))?")


class Player(ABC):
    @abstractmethod
    def reset(self, seed: int) -> Moment: ...

    @abstractmethod
    def step(self, action: Any) -> Moment: ...

    @abstractmethod
    def sample_action(self) -> Any: ...


class Lone(Player):
    """The task by itself. ``do`` carries out a probe's command, here or in a worker."""

    def __init__(self, do: Callable[..., Any]) -> None:
        self._do = do

    def ask(self, command: str, *args: Any) -> Any:
        answer = self._do(command, *args)
        if isinstance(answer, Fault):
            raise answer
        return answer

    def reset(self, seed: int) -> Moment:
        return Moment(*self.ask("reset", seed))

    def step(self, action: Any) -> Moment:
        return Moment(*self.ask("step", action))

    def sample_action(self) -> Any:
        return self.ask("sample_action")


@contextmanager
def in_this_process(task_fn: TaskFn) -> Iterator[Lone]:
    with Probe(task_fn) as probe:
        yield Lone(probe.do)


@contextmanager
def in_a_worker(task_fn: TaskFn, timeout: float) -> Iterator[Lone]:
    def do(command: str, *args: Any) -> Any:
        try:
            return pool.call("do", command, *args)[0]
        except TaskError as error:
            if isinstance(error.__cause__, UnknownTask):
                raise UnknownTask(str(error.__cause__)) from None
            raise _fault(error, timeout, _ACTIVITIES.get(command, command)) from None

    with _pool(partial(Probe, task_fn), 1, 1, 0, timeout) as pool:
        yield Lone(do)


class Pooled(Player):
    """Tasks in an ordinary pool. All get the same seed and actions, and so must agree."""

    def __init__(self, pool: ParallelizedTask, facts: Facts, timeout: float) -> None:
        self._pool = pool
        self._timeout = timeout
        self._asks_for_masks = facts.has_mask_method

    def reset(self, seed: int) -> Moment:
        with _faults(self._timeout):
            return self._start(self._pool.reset(seed=[seed] * len(self._pool)))

    def step(self, action: Any) -> Moment:
        with _faults(self._timeout):
            states, rewards, dones, infos = self._pool.step([action] * len(self._pool))
            return self._agreed(
                [
                    Moment(
                        state,
                        float(reward),
                        bool(done),
                        bool(done and info[TRUNCATED]),
                        info["terminal_observation"] if done else None,
                        masks.mask_in(state, info["reset_info"] if done else info),
                    )
                    for state, reward, done, info in zip(
                        self._rows(states), rewards, dones, infos, strict=True
                    )
                ]
            )

    def sample_action(self) -> Any:
        with _faults(self._timeout):
            return self._pool.call("sample_action", ids=[0])[0]

    def save(self) -> dict[str, Any]:
        with _faults(self._timeout):
            return self._pool.state_dict()

    def load(self, snapshot: dict[str, Any]) -> Moment:
        with _faults(self._timeout):
            return self._start(self._pool.load_state_dict(snapshot))

    def _start(self, states: Any) -> Moment:
        pairs = zip(self._rows(states), self._pool.reset_infos, strict=True)
        return self._agreed([Moment(state, mask=masks.mask_in(state, info)) for state, info in pairs])

    def _rows(self, states: Any) -> list[Any]:
        layout = Layout(self._pool.observation_space)
        return [layout.join(row) for row in zip(*layout.split(states, "the states"), strict=True)]

    def _agreed(self, moments: list[Moment]) -> Moment:
        first, *others = moments
        for other in others:
            if found := difference(first, other):
                raise Fault(f"Two tasks with the same seed and actions disagree: in the second, {found}.")
        if self._asks_for_masks:
            return first._replace(mask=self._pool.call(masks.METHOD, ids=[0])[0])
        return first


@contextmanager
def in_a_pool(task_fn: TaskFn, facts: Facts, count: int, seed: int, timeout: float) -> Iterator[Pooled]:
    """The tasks share a process if they would in a large pool."""
    with _pool(partial(build_first, task_fn), count, count if facts.waits else 1, seed, timeout) as pool:
        yield Pooled(pool, facts, timeout)


@contextmanager
def _pool(
    task_fn: TaskFn, count: int, processes: int, seed: int, timeout: float
) -> Iterator[ParallelizedTask]:
    with _faults(timeout + _START_SECONDS):
        pool = ParallelizedTask(
            task_fn,
            count,
            seed=[seed] * count,
            processes=processes,
            timeout=timeout,
            start_timeout=timeout + _START_SECONDS,
        )
    try:
        yield pool
    finally:
        with suppress(TaskError):  # the check of steps has tried closing
            pool.close()


@contextmanager
def _faults(timeout: float) -> Iterator[None]:
    try:
        yield
    except TaskError as error:
        raise _fault(error, timeout, None) from None
    except (TypeError, ValueError) as error:  # the pool refuses the task or its actions
        raise Fault(str(error)) from None


def _fault(error: TaskError, timeout: float, activity: str | None) -> Fault:
    headline, _, trace = explained(error).partition("\n\nIn the worker:")
    who = f"Its {activity}" if activity else "It"
    if isinstance(error, TaskTimeout):
        headline = f"{who} did not return within the time limit of {timeout:g} s, and was stopped."
    elif isinstance(error, WorkerDied):
        headline = f"{who} ended the process, which {re.split(r'pid [0-9]+[)] ', headline)[-1]}"
    else:
        headline = _TASK_PREFIX.sub("It", headline)
    return Fault(headline + trace)
