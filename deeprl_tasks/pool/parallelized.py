"""``ParallelizedTask``: checks what the caller passes, and hands it to the supervisor."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import TaskError
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.actions import ActionChecker
from deeprl_tasks.pool.data.buffers import state_of
from deeprl_tasks.pool.data.sampling import ActionSampler
from deeprl_tasks.pool.data.seeds import task_seeds
from deeprl_tasks.pool.data.shipping import CannotShip
from deeprl_tasks.pool.delivery import StepResult
from deeprl_tasks.pool.placement import Placement
from deeprl_tasks.pool.protocol import Access, Blueprint, Command
from deeprl_tasks.pool.recording import PoolRecording
from deeprl_tasks.pool.rollout import Rollout
from deeprl_tasks.pool.rollout import caller as rollout
from deeprl_tasks.pool.roster import FINISHED, NEVER_RESET
from deeprl_tasks.pool.settings import Settings, checked_keywords, checked_task_fns
from deeprl_tasks.pool.snapshots import files
from deeprl_tasks.pool.snapshots import pool as snapshots
from deeprl_tasks.pool.supervisor import Supervisor
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.tasks.base import Info, Options

TaskFn: TypeAlias = str | Callable[..., Any]
Ids: TypeAlias = int | Sequence[int] | NDArray[Any] | None
Seed: TypeAlias = int | Sequence[int | None] | NDArray[Any] | None


class ParallelizedTask(PoolRecording):
    """``num_workers`` tasks that step together, in subprocesses. ``docs/pool.rst`` has every argument.

    ``task_fn`` is a name for ``make``, a function that returns a task or an env, or a list of these.
    ``ids`` arguments choose tasks by index or by mask; None means all.
    """

    def __init__(
        self,
        task_fn: TaskFn | Sequence[TaskFn],
        num_workers: int,
        log_dir: LogDir = None,
        *,
        seed: Seed = None,
        processes: int | None = None,
        autoreset: bool = True,
        copy: bool = True,
        info_keywords: Sequence[str] = (),
        kernels: bool = True,
        start_method: str | None = None,
        timeout: float | None = None,
        start_timeout: float | None = None,
        on_failure: str = "raise",
        max_restarts: int = 3,
        backend: str = "process",
        check_finite: bool = False,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.task_fn = task_fn
        self.num_workers = whole_number("num_workers", num_workers, minimum=1)
        settings = Settings(
            Blueprint(
                checked_task_fns(task_fn, self.num_workers), log_dir, bool(kernels), bool(check_finite)
            ),
            Placement(self.num_workers, processes, start_method, backend, dict(ray_options or {})),
            seed=seed,
            autoreset=bool(autoreset),
            copy=bool(copy),
            info_keywords=checked_keywords(info_keywords),
            timeout=timeout,
            start_timeout=start_timeout,
            on_failure=on_failure,
            max_restarts=max_restarts,
        )
        self._supervisor = supervisor = _start(settings)
        weakref.finalize(self, _close_quietly, supervisor)
        roster = self._roster = supervisor.roster
        first = roster.specs[0]
        self.name = first.name
        self.names = [roster.specs[task].name for task in roster.tasks]
        self.state_dim = first.state_dim
        self.action_dim = first.action_dim
        self.action_space: Any = first.action_space
        self._checked = ActionChecker(first.action_space)
        self._sampler = ActionSampler(first.action_space, self.num_workers)
        self._sampler.seed(roster.seeds.for_sampling())

    @property
    def observation_space(self) -> Any:
        """Of one task. If the task declares none, this is None until the first reset."""
        buffers = self._supervisor.assembly.buffers
        return buffers.layout.space if buffers else None

    @property
    def pids(self) -> list[int]:
        """The process that each task is in."""
        return [shard.worker.pid for shard in self._supervisor.crew.shards for _ in shard.tasks]

    @property
    def paths(self) -> list[str]:
        """How each task is stepped: "kernel" in a compiled batch, else "plain"."""
        with self._supervisor.calling(()):
            replies = self._supervisor.ask_all(Command.PATH)
        return [path for reply in replies for path in reply.value]

    @property
    def reset_infos(self) -> list[Info]:
        """The info of each task's latest reset, explicit or automatic."""
        pickled = self._roster.reset_infos
        return [pickling.load(pickled[task]) if task in pickled else {} for task in self._roster.tasks]

    @property
    def autoreset(self) -> bool:
        """Whether a task that is done is reset in the same step."""
        return self._roster.autoreset

    @autoreset.setter
    def autoreset(self, value: bool) -> None:
        self._supervisor.configure({}, bool(value))

    @property
    def inside_evaluate(self) -> bool:
        """Set by ``evaluate``. While it is true, episodes are logged as evaluation."""
        return self._supervisor.ledger.files.evaluating

    @inside_evaluate.setter
    def inside_evaluate(self, value: bool) -> None:
        self._supervisor.ledger.files.evaluating = value

    @property
    def finished(self) -> list[int]:
        """The tasks whose episode has ended while ``autoreset`` is off, and that still await their reset."""
        return sorted(task for task, reason in self._roster.unready.items() if reason == FINISHED)

    @property
    def restores(self) -> int:
        """How often tasks were put back by a load. Whatever keeps facts about them can watch this."""
        return self._roster.restores

    def latest_states(self) -> Any:
        """A batch of every task's present state, or None if a task has never been reset."""
        return (
            None if NEVER_RESET in self._roster.unready.values() else self._supervisor.delivery.states(None)
        )

    def reset(
        self,
        i: Ids = None,
        *,
        seed: Seed = None,
        options: Options | Sequence[Options] = None,
        new_game: bool = True,
    ) -> Any:
        """Start new episodes. An int ``i`` gives that task's state; a list or None gives a batch.

        ``options``, one dict or one per task, also apply to later resets. With ``new_game=False``, a
        task that has only lost a life goes on with its game.
        """
        tasks = self._tasks(i)
        if not tasks and self.observation_space is None:
            return np.zeros(0)
        single = isinstance(i, int | np.integer)
        seeds = task_seeds([seed] if single and np.ndim(seed) == 0 else seed, tasks)  # type: ignore[arg-type]
        pickled = [each or None for each in _pickled_options(options, len(tasks))]
        states = self._supervisor.reset(tasks, seeds, pickled, new_game)
        if seed is not None and i is None:
            self._roster.rollouts = 0
            self._sampler.seed(self._roster.seeds.for_sampling())
        if single:
            buffers = self._supervisor.delivery.buffers
            return state_of(buffers.layout, buffers.states, tasks[0])
        return states

    def step(self, actions: Any, ids: Ids = None) -> StepResult:
        """Step the tasks, one action each, and return ``(states, rewards, dones, infos)``."""
        if ids is None:
            return self._supervisor.step(self._checked(actions, self.num_workers), None)
        tasks = self._tasks(ids)
        return self._supervisor.step(self._checked(actions, len(tasks)), tasks)

    def send(self, actions: Any, ids: Ids = None) -> None:
        """Start a step, whose results ``recv`` gives."""
        tasks = self._tasks(ids)
        self._supervisor.send(self._checked(actions, len(tasks)), tasks)

    def recv(self, min_ready: int | None = None) -> tuple[NDArray[np.intp], StepResult]:
        """Wait for at least ``min_ready`` pending tasks (None: all). Returns sorted ids and results."""
        if min_ready is not None:
            min_ready = whole_number("min_ready", min_ready, minimum=1)
        tasks, result = self._supervisor.recv(min_ready)
        return np.array(tasks, np.intp), result

    def rollout(self, policy: Callable[[Any], Any], steps: int) -> Rollout:
        """Take ``steps`` steps with ``policy`` running in the workers, and return time-major arrays."""
        return rollout.run(self._supervisor, self._checked, policy, whole_number("steps", steps, minimum=1))

    def call(self, name: str, /, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """Call a method of each task, or else of the outermost layer of its env that has it."""
        return self._access("call", name, (args, kwargs), ids, lasting=False)

    def call_lasting(self, name: str, /, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """Like ``call``, and made again on a task that is restarted, resumed or loaded."""
        return self._access("call", name, (args, kwargs), ids, lasting=True)

    def apply(self, function: Callable[[Any], Any], ids: Ids = None) -> list[Any]:
        """``function(task)`` for each task, in the process where the task lives."""
        return self.call("_answer", function, ids=ids)

    def get_attr(self, name: str, ids: Ids = None) -> list[Any]:
        """Read an attribute of each task, or else of the outermost layer of its env that has it."""
        return self._access("get", name, None, ids, lasting=False)

    def set_attr(self, name: str, value: Any, ids: Ids = None) -> list[None]:
        """Set an attribute on the layer that owns it. The value outlasts restarts."""
        return self._access("set", name, value, ids, lasting=True)

    def set_options(self, options: Options | Sequence[Options], ids: Ids = None) -> None:
        """Set the options of the resets to come, without forcing one. None clears them."""
        tasks = self._tasks(ids)
        pickled = _pickled_options(options, len(tasks))
        self._supervisor.configure(dict(zip(tasks, pickled, strict=True)), self.autoreset)

    def sample_actions(self) -> Any:
        """A random action for each task. A seeded pool repeats them."""
        return self._sampler.sample()

    def render(self, ids: Ids = None) -> list[Any]:
        """An RGB frame of each task."""
        return self.call("render", ids=ids)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of every task in mid-episode, fit for a ``torch.save`` checkpoint."""
        return files.seal(snapshots.take(self._supervisor, self._sampler))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """Go back to a snapshot, and return the tasks' states.

        A task that does not come back exactly is an error that leaves the pool as it was; with
        ``strict=False`` it starts anew, and its entry of ``reset_infos`` has ``restarted``.
        """
        return snapshots.load(self._supervisor, self._sampler, files.unseal(state, "The state_dict"), strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot. Killed at any moment, this leaves the old file or the new one."""
        files.write(path, self.state_dict())

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Any:
        """``load_state_dict`` from a file that ``save`` wrote."""
        snapshot = files.unseal(files.read(path), os.fspath(path))
        return snapshots.load(self._supervisor, self._sampler, snapshot, strict)

    def close(self) -> None:
        """Close every task, and end the workers and whatever they started. Takes a few seconds at most."""
        self._supervisor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            _close_quietly(self._supervisor)

    def __len__(self) -> int:
        return self.num_workers

    def __repr__(self) -> str:
        return f"<ParallelizedTask {self.name} x {self.num_workers}>"

    def __reduce__(self) -> Any:
        raise TypeError("A pool cannot be pickled or copied. Keep its state_dict() instead.")

    def episode_results(self) -> Results:
        """The latest 10,000 finished episodes. A game with several lives is one episode."""
        return Results(*self._supervisor.ledger.recent())

    def _access(self, kind: Any, name: str, payload: Any, ids: Ids, lasting: bool) -> list[Any]:
        if not isinstance(name, str):
            raise TypeError(f"Expected the name of an attribute, but found {name!r}.")
        pickled = pickling.dump_argument(f"what was given for {name!r}", payload)
        return self._supervisor.access(self._tasks(ids), Access(kind, name, pickled, lasting))

    def _tasks(self, ids: Ids) -> Sequence[int]:
        if ids is None:
            return self._roster.tasks
        count, array = self.num_workers, np.atleast_1d(ids)
        if array.dtype == bool and array.shape == (count,):
            array = array.nonzero()[0]
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"Expected task indices, or a mask of {count} bools, but found {ids!r}.")
        tasks: list[int] = array.tolist()
        if tasks and not 0 <= min(tasks) <= max(tasks) < count:
            raise ValueError(f"Expected task indices from 0 to {count - 1}, but found {tasks}.")
        if len(set(tasks)) != len(tasks):
            raise ValueError(f"Expected each task at most once, but found {tasks}.")
        return tasks


def _pickled_options(options: Any, count: int) -> list[bytes]:
    if options is None or isinstance(options, Mapping):
        return [b"" if options is None else pickling.dump_argument("the options", options)] * count
    if not isinstance(options, list | tuple):
        raise TypeError(f"options must be a dict, or a list with one per task, but is {options!r}.")
    if len(options) != count:
        raise ValueError(f"Expected one dict of options or {count}, one per task, but found {len(options)}.")
    return [_pickled_options(each, 1)[0] for each in options]


def _start(settings: Settings) -> Supervisor:
    placement, blueprint = settings.placement, settings.blueprint
    try:
        return _start_on(placement.open(blueprint), settings)
    except (CannotShip, TaskError) as error:
        reason = error if isinstance(error, CannotShip) else error.__cause__
        if not isinstance(reason, CannotShip):
            raise
    return _start_on(placement.open_by_fork(blueprint, reason), settings)


def _start_on(transport: Transport, settings: Settings) -> Supervisor:
    supervisor = Supervisor(transport, settings)
    try:
        supervisor.start()
    except BaseException:
        with suppress(TaskError):
            supervisor.close()
        raise
    return supervisor


def _close_quietly(supervisor: Supervisor) -> None:
    """For when an exception would hide another one, or could reach nobody."""
    try:
        supervisor.close()
    except TaskError as error:
        logger.warning("%s", error)
