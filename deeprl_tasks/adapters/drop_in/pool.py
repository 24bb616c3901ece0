"""The pool behind both drop-in classes. Its resets and calls, like its steps, can be started and awaited."""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from deeprl_tasks.adapters.drop_in.task import AS_GIVEN, KEYWORDS, EnvBuilder
from deeprl_tasks.errors import TaskError
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.sampling import ActionSampler
from deeprl_tasks.pool.caller.scheduler import Purpose, StepResult
from deeprl_tasks.pool.parallelized import Ids, ParallelizedTask
from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.actions import Actions
from deeprl_tasks.pool.protocol.failures import UnpicklableError
from deeprl_tasks.pool.protocol.messages import Access, Reply, Request, Reset, Step

_POLL_SECONDS = 0.001
_TO_STEP = Purpose.STEP
_INT64 = np.dtype(np.int64)

T = TypeVar("T")


class DropInPool(ParallelizedTask):
    """One ``DropInTask`` for each of ``env_fns``. ``keywords`` are those of ``ParallelizedTask``."""

    def __init__(
        self, env_fns: Iterable[Callable[[], Any]], sb3: bool, autoreset: bool, keywords: dict[str, Any]
    ) -> None:
        functions = list(env_fns) if isinstance(env_fns, Iterable) else []
        if not functions or not all(map(callable, functions)):
            raise TypeError(
                f"Expected a list of functions that each build an env, but found {env_fns!r:.80}."
            )
        if "autoreset" in keywords:
            raise TypeError("This class decides when envs are reset. Drop autoreset=.")
        # The namesakes' spawned workers can get a multiprocessing queue or lock. Here that takes a fork.
        if keywords.get("start_method") in ("spawn", "forkserver"):
            keywords = {**keywords, "start_method": None}
        builders = {id(each): EnvBuilder(each, sb3) for each in functions}
        task_fns = [builders[id(each)] for each in functions]
        super().__init__(task_fns, len(task_fns), autoreset=autoreset, **keywords)
        if keywords.get("seed") is None:
            self._table.seeds.unused.clear()
        self.action_space = self.each_action_space[0]
        self._action_shape = getattr(self.action_space, "shape", None)
        self._sampler = ActionSampler(self.action_space, len(self))
        self._sampler.seed(self._table.seeds.for_sampling())
        self._checked_step = lambda tasks, actions: Step(tasks, self.actions_for(actions, len(tasks)))

    def _join_spaces(self) -> None:
        """Each class compares the spaces as its namesake does."""
        specs = self._table.specs
        self.each_observation_space = [specs[task].observation_space for task in self._table.tasks]
        self.each_action_space = [specs[task].action_space for task in self._table.tasks]
        # The record of actions would otherwise take them to be in range, and keep them in fewer bits.
        specs[0] = specs[0]._replace(action_space=None)

    def actions_for(self, actions: Any, count: int) -> Actions:
        """Actions in a form from which each task gets what iterating over ``actions`` gives."""
        numeric = type(actions) is np.ndarray and actions.dtype.kind in "biuf"
        if numeric and actions.shape[:1] == (count,) and actions.shape[1:] == self._action_shape:
            # The pool turns the items of a flat array into Python's numbers, and leaves rows as they are.
            flat = actions.ndim == 1 and actions.dtype != _INT64
            return np.array(actions[:, None] if flat else actions, order="C")
        listed = [{AS_GIVEN: copy.deepcopy(action)} for action in actions]
        if len(listed) != count:
            raise ValueError(f"Expected {count} actions, one per env, but found {len(listed)}.")
        return listed

    def start_step(self, actions: Actions, tasks: Sequence[int] | None = None) -> None:
        """``send``, for what ``actions_for`` gave."""
        self._scheduler.send(Step(self._all_tasks if tasks is None else tasks, actions))

    def finish_step(self) -> StepResult:
        """``recv``. Waiting for all workers at once beforehand is quicker than its look at each."""
        scheduler = self._scheduler
        if scheduler.transport.in_flight:
            scheduler.call(scheduler.dispatcher.wait, self._all_tasks, (), Purpose.INSPECT)
        return scheduler.recv(None)[1]

    def take_step(self, actions: Actions) -> StepResult:
        """``step``, for what ``actions_for`` gave."""
        scheduler = self._scheduler
        return scheduler.call(scheduler.step, Step(self._all_tasks, actions), self._all_tasks, _TO_STEP)

    def present_states(self) -> Any:
        """Like ``latest_states``, with zeros for an env that has never been reset."""
        return self._scheduler.latest_states()

    def step_past_ends(self) -> None:
        """Let the tasks whose episodes have ended step on without a reset."""
        self._scheduler.health.set_status(self.finished, Status.READY)

    def start_reset(self, tasks: Sequence[int], keywords: Sequence[dict[str, Any]] = ()) -> Reset:
        """Start ``env.reset(**each)`` with each of ``keywords``, or without them a plain ``env.reset()``."""
        options = {}
        for task, each in zip(tasks, keywords, strict=False):
            options[task] = pickling.dump_options({KEYWORDS: each})
            if isinstance(each["seed"], int) and each["seed"] >= 0:
                self._table.seeds.latest[task] = each["seed"]  # a restarted task's seed is derived from it
        request = self._table.reset_request(tasks, {}, options, new_game=False)
        self._scheduler.call(self._start_reset, request, tasks, Purpose.RESET)
        return request

    def finish_reset(self, request: Reset) -> None:
        def finish(request: Reset) -> None:
            self._scheduler.ask(request, started=True)
            self._scheduler.health.set_status(request.tasks, Status.READY)
            self._scheduler.states(request.tasks)

        self._scheduler.call(finish, request, (), Purpose.INSPECT)
        if any(request.options.values()):
            self.set_options(None, request.tasks)

    def start_call(self, name: str, args: Any, kwargs: Any, ids: Ids = None) -> Access:
        request = self._access_request("call", name, (args, kwargs), ids, lasting=False)
        self._scheduler.call(self._scheduler.dispatcher.start, request, request.tasks, Purpose.INSPECT)
        return request

    def finish_call(self, request: Access) -> list[Any]:
        def finish(request: Request[bytes]) -> Reply[bytes]:
            return self._scheduler.ask(request, started=True)

        return self._answers(request, self._scheduler.call(finish, request, (), Purpose.INSPECT))

    def finishes_within(self, seconds: float) -> bool:
        """Wait that long at most for all that has been started."""
        scheduler = self._scheduler

        def wait(deadline: float) -> bool:
            while True:
                scheduler.dispatcher.collect(False)
                busy = scheduler.transport.is_busy(self._all_tasks)
                if not busy or time.monotonic() >= deadline:
                    return not busy
                time.sleep(_POLL_SECONDS)

        return scheduler.call(wait, time.monotonic() + seconds, (), Purpose.INSPECT)

    def terminate(self) -> None:
        """Kill the workers without closing their envs."""
        transport = self._scheduler.transport
        for share in transport.shares:
            transport.connection(share).kill()
        self.close()

    def _start_reset(self, request: Reset) -> None:
        # A reset is the first call after a failure, and rebuilt tasks are owed new seeds only by now.
        request.seeds = {task: self._table.seeds.for_reset(task, None) for task in request.tasks}
        self._scheduler.dispatcher.start(request)


def keeps_methods(envs: object, kind: type, *names: str) -> bool:
    """Whether no subclass overrides these methods of ``kind``. Only then may ``step`` go past them."""
    return all(getattr(type(envs), name) is getattr(kind, name) for name in names)


def with_own_errors(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call ``function``. If an env raises, raise its exception and not the pool's ``TaskError``."""
    try:
        return function(*args, **kwargs)
    except TaskError as error:
        own = error.__cause__
        if isinstance(own, UnpicklableError) and own.kind is not None:
            stand_in, own = own, own.kind.__new__(own.kind)
            own.args, own.__cause__ = stand_in.args, stand_in.__cause__
        if type(error) is not TaskError or not isinstance(own, Exception):
            raise
        note = "\n".join(filter(None, (error.summary, error.advice)))
    vars(own).setdefault("__notes__", []).append(note)  # `add_note` fails on a frozen dataclass
    raise own
