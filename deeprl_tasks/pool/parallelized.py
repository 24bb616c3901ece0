"""``ParallelizedTask``: checks what the caller passes, and hands it to the scheduler as requests."""

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.common.arguments import seconds, whole_number
from deeprl_tasks.common.opengl import allow_drawing_without_display
from deeprl_tasks.kernels import report_missing
from deeprl_tasks.monitor.records import Records
from deeprl_tasks.monitor.results import Results
from deeprl_tasks.monitor.video import Episodes, Series, checked_episodes
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.pool.caller import arguments
from deeprl_tasks.pool.caller.agents import AgentAttributes
from deeprl_tasks.pool.caller.guard import Purpose
from deeprl_tasks.pool.caller.profile import Profile, profiling
from deeprl_tasks.pool.caller.rollout.collector import Collector, single_rollout
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.rollout.stream import Stream
from deeprl_tasks.pool.caller.scheduler import Scheduler, StepResult
from deeprl_tasks.pool.caller.snapshots import evaluating, files, loading, saving
from deeprl_tasks.pool.caller.startup import start_workers
from deeprl_tasks.pool.protocol.messages import Paths
from deeprl_tasks.pool.protocol.packed import unpack
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.pool.protocol.seeds import task_seeds
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.tasks.base import BaseTask, Info, Options

TaskFn: TypeAlias = str | Callable[..., Any]
Ids: TypeAlias = int | Sequence[int] | NDArray[Any] | None
Seed: TypeAlias = int | Sequence[int | None] | NDArray[Any] | None

_TO_STEP = Purpose.STEP  # looking it up on the enum would slow each step


class ParallelizedTask(Records, AgentAttributes):
    """``num_workers`` tasks that step together, in subprocesses. See ``docs/reference/pool.rst``.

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
        autoreset: bool | AutoresetMode = True,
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
        initializer: Callable[[], object] | None = None,
        close_timeout: float | None = 8.0,
        global_state: bool = False,
        threads: bool = False,
    ) -> None:
        settings = Settings.of(locals())
        allow_drawing_without_display()  # for the envs that a program keeps beside its pool
        with ExitStack() as undo:
            scheduler = self._scheduler = Scheduler(start_workers(settings, undo))
            weakref.finalize(self, scheduler.close_quietly)
            undo.pop_all()
        table = self._table = scheduler.table
        self.task_fn, self.num_workers = task_fn, settings.num_workers
        first = table.specs[0]
        self.name = first.name
        self.names = [table.specs[task].name for task in table.tasks]
        self.state_dim = first.state_dim
        self.action_dim = first.action_dim
        # The pool never reads the spaces that it hands out, since scripts edit them.
        self.action_space: Any = deepcopy(first.action_space)
        if seed is not None and self.action_space is not None:
            self.action_space.seed(table.seeds.for_spaces())
        self.copy = bool(copy)
        #: The number of agents, or the length of the vectors that the envs' `reward_space` declares; else 0.
        self.reward_parts = len(first.part_keys)
        self.info_keywords = settings.info_keywords
        self._all_tasks = table.tasks
        self._checked_step = (scheduler.agents or scheduler).checked_step
        table.warn_of_seeds(task_seeds(seed, table.tasks))
        report_missing(each for specs in table.specs.values() for each in specs.missing_kernels)

    @property
    def observation_space(self) -> Any:
        """Of one task. If the task declares none, this is None until the first reset."""
        return self._scheduler.shown_space

    @property
    def pids(self) -> list[int]:
        """The process that each task is in."""
        transport = self._scheduler.transport
        return [transport.connection(share).pid for share in transport.shares for _ in share]

    @property
    def paths(self) -> list[str]:
        """How each task is stepped: "kernel" by a family's engine, else "plain"."""
        reply = self._scheduler.guard.call(self._scheduler.ask, Paths(self._all_tasks))
        return [reply.values[task] for task in self._all_tasks]

    @property
    def reset_infos(self) -> list[Info]:
        """The info of each task's latest reset, explicit or automatic."""
        return [unpack(self._table.reset_infos.get(task, b"")) for task in self._table.tasks]

    @property
    def autoreset(self) -> bool:
        """Whether a task that is done is reset in the same step."""
        return self._table.autoreset is AutoresetMode.SAME_STEP

    @autoreset.setter
    def autoreset(self, value: bool) -> None:
        self._scheduler.configure({}, arguments.autoreset_mode(value))

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """The same as one of Gymnasium's modes. With ``NEXT_STEP``, the step after an end resets the task."""
        return self._table.autoreset

    @autoreset_mode.setter
    def autoreset_mode(self, mode: AutoresetMode | str) -> None:
        self._scheduler.configure({}, AutoresetMode(mode))

    @property
    def inside_evaluate(self) -> bool:
        """Whether an evaluation is under way, whose episodes are logged apart from those of training."""
        return self._scheduler.log.files.evaluating

    @property
    def finished(self) -> list[int]:
        """The tasks whose episode has ended while ``autoreset`` is off, and that still await their reset."""
        return self._scheduler.guard.finished()

    @property
    def restores(self) -> int:
        """The number of loads and restores so far. Code that keeps facts about the tasks can watch this."""
        return self._table.restores

    def latest_states(self) -> Any:
        """A batch of every task's present state, or None if a task has never been reset."""
        return self._scheduler.latest_states()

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
        return self.start_reset(i, seed=seed, options=options, new_game=new_game)()

    def start_reset(
        self,
        i: Ids = None,
        *,
        seed: Seed = None,
        options: Options | Sequence[Options] = None,
        new_game: bool = True,
    ) -> Callable[[], Any]:
        """Start a ``reset``, and return the function that waits for its result. Any other call waits too."""
        tasks, single = self._tasks(i), isinstance(i, int | np.integer)
        return self._scheduler.start_reset(tasks, single, seed, options, new_game)

    def step(self, actions: Any, ids: Ids = None) -> StepResult:
        """Step the tasks, one action each, and return ``(states, rewards, dones, infos)``."""
        tasks = self._all_tasks if ids is None else self._tasks(ids)
        scheduler = self._scheduler
        return scheduler.guard.call(scheduler.step, self._checked_step(tasks, actions), tasks, _TO_STEP)

    def send(self, actions: Any, ids: Ids = None) -> None:
        """Start a step, whose results ``recv`` gives."""
        self._scheduler.send(self._checked_step(self._tasks(ids), actions))

    def recv(
        self, min_ready: int | None = None, *, max_ready: int | None = None, timeout: float | None = None
    ) -> tuple[NDArray[np.intp], StepResult]:
        """Wait for at least ``min_ready`` pending tasks (None: all). Returns sorted ids and results.

        Tasks beyond ``max_ready`` stay pending. After ``timeout`` seconds it returns those that are ready.
        """
        least = None if min_ready is None else whole_number("min_ready", min_ready, minimum=1)
        most = self.num_workers if max_ready is None else whole_number("max_ready", max_ready, least or 1)
        limit = 0 if timeout == 0 else seconds("timeout", timeout)
        tasks, result = self._scheduler.recv(least or most, most, limit)
        return np.array(tasks, np.intp), result

    def finishes_within(self, seconds: float) -> bool:
        """Wait that long at most for the steps, the reset or the call that has been started."""
        return self._scheduler.finishes_within(seconds)

    def rollout(self, policy: Policy, steps: int, info_keys: Collection[str] = ()) -> Rollout:
        """Take ``steps`` steps with ``policy`` running in the workers, and return time-major arrays.

        ``info_keys`` name the values in the infos that the rollout is to carry. Numbers of one shape come as
        floats, and all else as objects. In a dict, ``{key: object}`` asks for objects in any case.
        """
        return single_rollout(self, self._scheduler.guard, policy, steps, info_keys)

    def collect(
        self, policy: Policy, steps: int, *, ahead: int = 1, info_keys: Collection[str] = ()
    ) -> Collector:
        """An iterator of rollouts, for a ``with`` block. The workers play on while the caller learns.

        Each ``next`` takes ``policy`` as it is then, for the rollout ``ahead`` places later.
        """
        return Collector(self, Stream(self._scheduler, steps, ahead, info_keys), policy)

    def call(self, name: str, /, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """Call a method of each task, or else of the outermost layer of its env that has it."""
        return self._scheduler.access(self._tasks(ids), "call", name, (args, kwargs))

    def start_call(
        self, name: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, ids: Ids = None
    ) -> Callable[[], list[Any]]:
        """Start a ``call``, and return the function that waits for its result. Any other call waits too."""
        return self._scheduler.start_call(self._tasks(ids), name, (args, kwargs or {}))

    def call_lasting(self, name: str, /, *args: Any, ids: Ids = None, **kwargs: Any) -> list[Any]:
        """A ``call`` that is made again on a new task, for a change that no attribute shows."""
        return self._scheduler.access(self._tasks(ids), "call", name, (args, kwargs), lasting=True)

    def get_attr(self, name: str, ids: Ids = None) -> list[Any]:
        """Read an attribute of each task, or else of the outermost layer of its env that has it."""
        return self._scheduler.access(self._tasks(ids), "get", name, None)

    def set_attr(self, name: str, value: Any, ids: Ids = None) -> list[None]:
        """Set an attribute on the layer that owns it. The value outlasts restarts."""
        return self._scheduler.access(self._tasks(ids), "set", name, value, lasting=True)

    def apply(self, function: Callable[[BaseTask], Any], ids: Ids = None) -> list[Any]:
        """Call ``function(task)`` on each task, in its own process. It counts as a plain ``call``."""
        if not callable(function):
            raise TypeError(f"Expected a function that takes a task, but found {function!r}.")
        name = getattr(function, "__name__", "function")
        return self._scheduler.access(self._tasks(ids), "apply", name, function)

    def set_options(self, options: Options | Sequence[Options], ids: Ids = None) -> None:
        """Set the options of the resets to come, without forcing one. None clears them."""
        tasks = self._tasks(ids)
        pickled = arguments.pickled_options(options, len(tasks))
        with self._scheduler.guard.at_rest():
            self._scheduler.configure(dict(zip(tasks, pickled, strict=True)), self.autoreset_mode)

    def sample_actions(self) -> Any:
        """A random action for each task. A seeded pool repeats them."""
        return self._table.random_actions()

    def render(self, ids: Ids = None) -> list[Any]:
        """An RGB frame of each task."""
        return self.call("render", ids=ids)

    def capture(self, ids: Ids = None) -> list[bytes]:
        """Each task in mid-episode, with its episode's return so far, for ``restore``."""
        return saving.capture(self._scheduler, self._tasks(ids))

    def restore(self, saved: bytes | Sequence[bytes], ids: Ids = None, *, seed: Seed = None) -> Any:
        """Put tasks where captures were made, in any pool, and return a batch of their states.

        ``saved`` is one capture for each task, or one for all. Without a ``seed``, a task draws the random
        numbers that the original did; with one, each draws its own.
        """
        captures = arguments.captures_by_task(saved, self._tasks(ids))
        return loading.restore(self._scheduler, captures, seed) if captures else self.reset([])

    def clone(self, source: int, ids: Ids = None, *, seed: Seed = None) -> Any:
        """Make tasks copies of the task ``source``, as ``restore`` does, and return their states."""
        return self.restore(self.capture(whole_number("source", source)), ids, seed=seed)

    def evaluating(self, seed: Seed = None) -> AbstractContextManager[list[int]]:
        """For ``evaluate``: after this block the pool is as before it. Gives the seeds of its first reset."""
        self._table.warn_of_seeds(seeds := task_seeds(seed, self._all_tasks))
        return evaluating.evaluating(self._scheduler, seeds)

    def profile(self) -> AbstractContextManager[Profile]:
        """For a ``with`` block: measures where the workers' time goes, and says what would help most."""
        return profiling(self._scheduler)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of every task in mid-episode, fit for a ``torch.save`` checkpoint.

        While a collector is open, this waits for the rollouts under way, and stores them too.
        """
        return files.seal(saving.take(self._scheduler))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """Go back to a snapshot, and return the tasks' states.

        A task that does not come back exactly is an error that leaves the pool as it was; with
        ``strict=False`` it starts anew, and its entry of ``reset_infos`` has ``restarted``.
        """
        return loading.load(self._scheduler, files.unseal(state, "The state_dict"), strict)

    def save(self, path: str | os.PathLike[str], strict: bool = True) -> None:
        """Write a snapshot. Killed at any moment, this leaves the old file or the new one.

        If ``strict``, it first tries the replays that a load would make, and raises if it would not load.
        """
        state = self.state_dict()
        if strict:
            loading.rehearse(self._scheduler, files.unseal(state, "The snapshot"))
        files.write(path, state)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Any:
        """``load_state_dict`` from a file that ``save`` wrote."""
        return loading.load(self._scheduler, files.unseal(files.read(path), os.fspath(path)), strict)

    def close(self) -> None:
        """Close every task, and end the workers and whatever they started. See ``close_timeout``."""
        self._scheduler.close()

    def terminate(self) -> None:
        """Kill the workers without closing their tasks, and close the pool."""
        transport = self._scheduler.transport
        for share in transport.shares:
            transport.connection(share).kill()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._scheduler.close_quietly()

    def __len__(self) -> int:
        return self.num_workers

    def __repr__(self) -> str:
        return f"<ParallelizedTask {self.name} x {self.num_workers}>"

    def __reduce__(self) -> Any:
        raise TypeError("A pool cannot be pickled or copied. Keep its state_dict() instead.")

    def episode_results(self) -> Results:
        """The latest 10,000 episodes of training. A game with several lives is one episode."""
        return self._scheduler.log.recent()

    def new_episodes(self) -> Results:
        """The episodes of training that have ended since the last call, however many they are."""
        return self._scheduler.log.new()

    def record_video(
        self, folder: str | os.PathLike[str], episodes: Episodes = "all", *, ids: Any = None
    ) -> None:
        """From the next step on, write an MP4 of each chosen episode of the tasks ``ids`` to ``folder``.

        ``episodes`` is "all", n for every n-th, or "cubic" for 0, 1, 8, 27 ... 1000 and every 1000th after.
        Each task counts its own, and encodes its videos in its own process.
        """
        episodes = checked_episodes(episodes)
        tasks = self._tasks(ids)
        series = Series.create(folder)
        self.video_series.append(series)
        for task in tasks:
            self.call_lasting("start_filming", *series, episodes, task, ids=[task])

    def stop_recording(self) -> None:
        """Finish the videos that are under way, and record no more. ``close`` does this too."""
        self.call_lasting("stop_recording")

    def _tasks(self, ids: Ids) -> Sequence[int]:
        return self._table.tasks if ids is None else arguments.chosen_tasks(ids, self.num_workers)
