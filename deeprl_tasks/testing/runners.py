"""The places where the checks play a task. Each turns whatever goes wrong there into a ``CheckError``."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from deeprl_tasks.errors import TaskError, TaskTimeout, UnknownTask, WorkerDied
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.pool.parallelized import ParallelizedTask, TaskFn
from deeprl_tasks.pool.protocol.layout import Layout
from deeprl_tasks.pool.worker.rollout.driver import mask_from_method
from deeprl_tasks.tasks.base import TRUNCATED, Info
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.testing.alarms import AlarmTimeout, alarm
from deeprl_tasks.testing.probe import ACTIVITIES, Probe, build_first
from deeprl_tasks.testing.reports import with_frames
from deeprl_tasks.testing.time_steps import CheckError, Roles, TimeStep, difference
from deeprl_tasks.testing.trajectories import Runner

# For a worker's start and its imports, which are not the task's own time.
_START_SECONDS = 60.0


@contextmanager
def in_this_process(task_fn: TaskFn, timeout: float) -> Iterator[Runner]:
    def do(command: str, *args: Any) -> Any:
        try:
            with alarm(timeout + _START_SECONDS * (command == "build")):
                return probe.do(command, *args)
        except AlarmTimeout:
            return CheckError("It works in a worker, but hangs in this process, and was stopped.")

    probe = Probe(task_fn)
    try:
        yield Runner(do)
    finally:
        do("close")


@contextmanager
def in_a_worker(task_fn: TaskFn, timeout: float) -> Iterator[Runner]:
    def do(command: str, *args: Any) -> Any:
        with _check_errors(timeout, f"Its {ACTIVITIES.get(command, command)}"):
            return pool.call("do", command, *args)[0]

    with _pool(partial(Probe, task_fn), 1, 1, 0, timeout) as pool:
        yield Runner(do)


@contextmanager
def in_a_pool(task_fn: TaskFn, count: int, processes: int, seed: int, timeout: float) -> Iterator[Runner]:
    def do(command: str, *args: Any) -> Any:
        with _check_errors(timeout):
            return getattr(copies, command)(*args)

    with _pool(partial(build_first, task_fn), count, processes, seed, timeout) as pool:
        copies = _Copies(pool)
        yield Runner(do)


class _Copies:
    """One or two tasks in an ordinary pool. Both get the same seed and actions, and so must agree."""

    def __init__(self, pool: ParallelizedTask) -> None:
        self._pool, self._asks_for_masks, self.save = pool, pool.agents is None, pool.state_dict

    def reset(self, seed: int | None) -> TimeStep:
        return self._start(self._pool.reset(seed=[seed] * len(self._pool)))

    def step(self, action: Any) -> TimeStep:
        states, rewards, dones, infos = self._pool.step([action] * len(self._pool))
        return self._agreed([*map(_time_step, self._rows(states), rewards, dones, infos)])

    def sample_action(self) -> Any:
        return self._pool.call("sample_action", ids=[0])[0]

    def load(self, snapshot: dict[str, Any]) -> Any:
        return self._start(self._pool.load_state_dict(snapshot)).state

    def _start(self, states: Any) -> TimeStep:
        pairs = zip(self._rows(states), self._pool.reset_infos, strict=True)
        return self._agreed(
            [TimeStep(state, mask=masks.mask_in(state, info), first=True) for state, info in pairs]
        )

    def _rows(self, states: Any) -> list[Any]:
        layout = Layout(self._pool.observation_space)
        return [layout.join(row) for row in zip(*layout.split(states, "the states"), strict=True)]

    def _agreed(self, time_steps: list[TimeStep]) -> TimeStep:
        if self._pool.agents:
            roles = map(Roles, self._pool.acting, self._pool.present)
            time_steps = [each._replace(roles=role) for each, role in zip(time_steps, roles, strict=True)]
        first, *others = time_steps
        if others and (found := difference(first, *others)):
            raise CheckError(f"Two tasks with the same seed and actions disagree: in the second, {found}.")
        mask = self._pool.apply(mask_from_method, 0)[0] if self._asks_for_masks else None
        self._asks_for_masks = mask is not None
        return first if mask is None else first._replace(mask=mask)


def _time_step(state: Any, reward: Any, done: Any, info: Info) -> TimeStep:
    reward = reward if reward.ndim else float(reward)
    if not done:
        return TimeStep(state, reward, mask=masks.mask_in(state, info))
    mask, ended = masks.mask_in(state, info["reset_info"]), reported_episode(info) is not None
    return TimeStep(state, reward, True, bool(info[TRUNCATED]), info["terminal_observation"], mask, ended)


@contextmanager
def _pool(task_fn: TaskFn, count: int, processes: int, seed: int, timeout: float) -> Iterator[Any]:
    limit = timeout + _START_SECONDS
    with _check_errors(limit):
        pool = ParallelizedTask(
            task_fn, count, seed=[seed] * count, processes=processes, timeout=timeout, start_timeout=limit
        )
    try:
        yield pool
    finally:
        with suppress(TaskError):  # the check of steps has already reported a faulty close
            pool.close()


@contextmanager
def _check_errors(timeout: float, who: str = "It") -> Iterator[None]:
    try:
        yield
    except TaskError as error:
        if isinstance(error.__cause__, UnknownTask):
            raise UnknownTask(str(error.__cause__)) from None
        if isinstance(error, TaskTimeout):
            headline = f"{who} did not return within the time limit of {timeout:g} s, and was stopped."
        elif error.problem:
            headline = f"{who if isinstance(error, WorkerDied) else 'It'} {error.problem}"
        else:
            headline = error.summary
        raise CheckError(with_frames(headline, error.trace)) from None
    except (TypeError, ValueError) as error:  # the pool refuses the task or its actions
        raise CheckError(str(error)) from None
