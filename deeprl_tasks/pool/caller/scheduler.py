"""The scheduler: it submits steps, waits for them and delivers their results. It guards every call.

    ParallelizedTask.step      checks the actions
      Scheduler.step           submit, wait, deliver
        Dispatcher             records what is done; after a failure, Recovery raises, restarts or resumes
          Transport  -- Step -->  ProcessWrapper.handle     in each worker
                     <- Reply --    Engine.step             steps its tasks
      Scheduler._deliver  <======  Buffers                  states, rewards, ends and infos
        EpisodeLog             writes a row for each finished episode

A step counts when it is delivered. Only then are its episodes logged, so a replay doubles no row.

**Interrupts.** Ctrl-C, or an exception from a signal handler, can come between any two lines. Some workers
have then got a request and others have not, and a reply may be half read. Undoing that on the spot would be
open to the next interrupt. So ``Scheduler.call`` only marks the pool as broken, which cannot fail, and takes
back the episodes that the caller will not get. The next call cleans up. It takes every task's status as
unknown, waits for or replaces each busy worker, and refuses to step until the tasks have been reset. An error
from a task is handled in the same way.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import cache, partial
from itertools import repeat
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.dispatcher import Dispatcher
from deeprl_tasks.pool.caller.episode_log import EpisodeLog
from deeprl_tasks.pool.caller.health import Health, Status
from deeprl_tasks.pool.caller.recovery import Recovery
from deeprl_tasks.pool.caller.rollout.carries import CarryTable
from deeprl_tasks.pool.caller.rollout.joining import Undelivered
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import compiled, messages
from deeprl_tasks.pool.protocol.actions import action_checker, actions_as_given
from deeprl_tasks.pool.protocol.buffers import Buffers, batch_of, state_of
from deeprl_tasks.pool.protocol.infos import Endings, Infos
from deeprl_tasks.pool.protocol.messages import Reply, Request, Step
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import CLOSED
from deeprl_tasks.tasks.gym.spaces import Space

StepResult: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], Infos]
T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])
_POLL_SECONDS = 0.001


class Purpose(Enum):
    """What a call does with its tasks, which decides the statuses that it accepts."""

    STEP = auto()
    INSPECT = auto()
    #: Lost workers are replaced first. For the other two purposes, they are an error.
    RESET = auto()


class _Phase(Enum):
    """What the pool as a whole is doing."""

    IDLE = auto()
    IN_CALL = auto()
    #: A collector is open, and between two of its calls.
    STREAMING = auto()
    #: A request has been started, and nobody has waited for it yet. The next call does.
    STARTED = auto()
    BROKEN = auto()
    CLOSED = auto()
    #: This process is a fork of the one that made the pool.
    FORKED = auto()


# Looking up a member on its enum is slow, and every step needs these.
_IDLE, _IN_CALL, _BROKEN, _TO_STEP = _Phase.IDLE, _Phase.IN_CALL, _Phase.BROKEN, Purpose.STEP
_SAME_STEP, _NEXT_STEP, _FINISHED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, Status.FINISHED

_REFUSALS = {
    _Phase.CLOSED: CLOSED,
    _Phase.FORKED: "The pool belongs to the process that made it. Make another in this one.",
    _Phase.IN_CALL: "The pool is in the middle of another call. Use it from one thread at a time, "
    "and have a signal handler only set a flag that your loop checks.",
    _Phase.STREAMING: "The pool's collector is open, and only state_dict() and save() reach the tasks "
    "meanwhile. Leave its `with` block, or close() it.",
}


class OpenStream(Protocol):
    """What the rest of the pool needs of a collector's ``Stream``."""

    single: bool

    def at_rest(self) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class Scheduler:
    """Runs the calls on one pool, one at a time."""

    #: Set by `attach`, as soon as the layout of the states is known.
    buffers: Buffers

    def __init__(self, settings: Settings, table: TaskTable, builder: Builder) -> None:
        self.table, self.builder, self.transport = table, builder, builder.transport
        self._all_tasks = table.tasks
        self._phase = _IDLE
        self.health = Health(table.tasks)
        space, self.as_given = table.specs[0].action_space, table.specs[0].as_given
        self._check_actions = partial(actions_as_given, space) if self.as_given else action_checker(space)
        module = compiled.extension() or compiled
        self._copy_rows = self._copy_results = module.copy_rows
        self._read_ends = module.read_ends
        if not settings.copy:
            self._copy_results = compiled.view_rows
            self._read_ends = partial(compiled.read_ends_into, np.zeros(len(table.tasks), bool))
        self.log = EpisodeLog(table.specs, settings.info_keywords)
        self.dispatcher = Dispatcher(self.transport, table, self.health)
        self.recovery = Recovery(builder, table, self.health, self.dispatcher)
        self.carries = CarryTable(table)
        #: The open collector's stream, and the rollouts that have been played but not delivered.
        self.stream: OpenStream | None = None
        self.undelivered: deque[Undelivered] = deque()
        _schedulers.add(self)
        if (states := table.specs[0].observation_space) is not None:
            self.attach(states)

    def attach(self, space: Space) -> None:
        try:
            self.builder.attach(space)
        finally:
            if self.transport.buffers is not None:
                self.buffers = self.transport.buffers
                self.dispatcher.follow(self.buffers)

    # The step. `step` runs within a `call`, and `send` and `recv` make their own.

    def checked_step(self, tasks: Sequence[int], actions: Any) -> Step:
        return Step(tasks, self._check_actions(actions, len(tasks)))

    def step(self, step: Step) -> StepResult:
        if self.health.statuses:
            self._admit_finished(step.tasks)
        self.dispatcher.submit(step)
        self.dispatcher.wait(step.tasks)
        return self._deliver(step.tasks)

    def send(self, step: Step) -> None:
        def submit(step: Step) -> None:
            self._admit_finished(step.tasks)
            self.health.set_status(step.tasks, Status.PENDING)
            self.dispatcher.submit(step)

        self.call(submit, step, step.tasks, _TO_STEP)

    def recv(self, min_ready: int | None) -> tuple[Sequence[int], StepResult]:
        self._check_phase()
        pending = set(self.health.having(Status.PENDING))
        if not pending:
            dropped = " A failure or an interrupt dropped what was sent; call reset()."
            raise NotReady(
                f"Nothing is pending. Call send() before recv().{dropped * (self._phase is _BROKEN)}"
            )

        def receive(wanted: int) -> tuple[Sequence[int], StepResult]:
            if wanted == len(self._all_tasks):  # quicker than the look at each worker below
                self.dispatcher.wait(self._all_tasks)
            else:
                self.dispatcher.collect(wanted == len(pending))
            while len(ready := pending - self.transport.stepping()) < wanted:
                self.dispatcher.collect(True)
            tasks = self._all_tasks if len(ready) == len(self._all_tasks) else sorted(ready)
            self.health.set_status(tasks, Status.READY)
            return tasks, self._deliver(tasks)

        return self.call(receive, min(min_ready or len(pending), len(pending)), (), Purpose.INSPECT)

    def finishes_within(self, seconds: float) -> bool:
        """Wait that long at most for all that has been started."""

        def wait(deadline: float) -> bool:
            self.dispatcher.collect(False)
            while (busy := self.transport.is_busy(self._all_tasks)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self.dispatcher.collect(False)
            return not busy

        phase = self._phase
        self._phase = _IDLE if phase is _Phase.STARTED else phase
        finishes = self.call(wait, time.monotonic() + seconds, (), Purpose.INSPECT)
        self._phase = phase if phase is _Phase.STARTED else self._phase
        return finishes

    def _admit_finished(self, tasks: Sequence[int]) -> None:
        """Let the finished ones among these tasks take a step. In the mode NEXT_STEP, that is their reset."""
        health, unseeded = self.health, self.table.seeds.unused
        finished = [task for task in health.statuses if health.statuses[task] is _FINISHED and task in tasks]
        health.set_status(finished, Status.READY)
        if self.table.autoreset is _NEXT_STEP:
            health.resetting.update(finished)
            # One that was rebuilt after its end needs its new seed, which a reset by the worker would lack.
            if rebuilt := unseeded and [task for task in finished if task in unseeded]:
                self.dispatcher.wait(rebuilt)
                self.recovery.write_results(set(rebuilt))

    def _deliver(self, tasks: Sequence[int]) -> StepResult:
        """Copy the results of the finished step out of the buffers, and log its episodes."""
        buffers = self.buffers
        rows = None if tasks is self._all_tasks else tasks
        columns = self._copy_results(buffers.step_arrays, rows)
        rewards = columns.pop()
        states = columns[0] if buffers.layout.flat else batch_of(buffers.layout, columns)
        dones, ended, began = self._read_ends(buffers.ends, rows)
        reply, endings = self.dispatcher.deliver(tasks), None if ended is None else self._endings(ended)
        infos = Infos(tasks, buffers.infos.take(rows), endings, began)
        if self.carries.unstepped:
            self.carries.note_step(tasks)
        if began is not None:
            self.health.note_beginnings(began.tolist())
            self.take_reset_infos(began)
        if endings is not None:
            log, (_, returns, lengths, *_) = self.log, endings.rows
            if self.health.restarts or self.health.restarted:
                self.health.note_ends(ended, lengths)
            log.record(ended, returns, lengths, endings.time, infos[dones] if log.keywords else ())
        if reply is not None and reply.extra_episodes:
            self.log.record_extra(reply.extra_episodes)
        return states, rewards, dones, infos

    def take_reset_infos(self, tasks: NDArray[np.intp]) -> list[bytes] | None:
        """Note the infos of the resets that a step has made, and return them unless all are empty."""
        packed = self.buffers.reset_infos.take(tasks)
        if packed or self.table.reset_infos:
            self.table.note_reset_infos(zip(tasks.tolist(), packed or repeat(b""), strict=False))
        return packed

    def _endings(self, tasks: NDArray[np.intp]) -> Endings:
        buffers, log, were_reset = self.buffers, self.log, self.table.autoreset is _SAME_STEP
        if self.carries.memories:
            self.carries.note_ends(tasks.tolist())
        if not were_reset:
            self.health.set_status(tasks.tolist(), _FINISHED)
        return Endings(
            tasks,
            self._copy_rows(buffers.end_arrays, tasks),
            were_reset,
            self.take_reset_infos(tasks) if were_reset else None,
            buffers.given_last_states.take(tasks) if were_reset and self.as_given else None,
            buffers.layout,
            time.monotonic() - log.started,
            log.games,
        )

    # Other requests. `start` makes its own calls, and the others run within one.

    def start(
        self, request_of: Callable[[], R], finish: Callable[[R], T], tasks: Sequence[int], purpose: Purpose
    ) -> Callable[[], T]:
        """Send a request, and return the function that waits for it. ``finish`` must ask with ``started``."""

        def send(_: None) -> R:
            self.dispatcher.start(request := request_of())
            return request

        @cache
        def wait() -> T:
            if self._phase is _Phase.STARTED:
                self._phase = _IDLE
            return self.call(finish, request, (), Purpose.INSPECT)

        request = self.call(send, None, tasks, purpose)
        self._wait_for_started, self._phase = wait, _Phase.STARTED
        return wait

    def ask(self, request: Request[T], started: bool = False) -> Reply[T]:
        reply = self.dispatcher.ask(request, started)
        if reply.extra_episodes:
            self.log.record_extra(reply.extra_episodes)
        return reply

    def prepared(self, reset: messages.Reset) -> messages.Reset:
        """A worker whose tasks all get seeds seeds its global generators too."""
        for share in self.transport.shares_of(reset.tasks) if not self.as_given else ():
            if all(reset.seeds.get(task) is not None for task in share):
                reset.global_seeds[share.start] = self.table.seeds.for_globals(share.start)
        self.drop_undelivered()
        return reset

    def reset(self, reset: messages.Reset, started: bool = False) -> None:
        spaces = self.ask(reset if started else self.prepared(reset), started).values
        self.carries.note_reset(reset.tasks)
        self.health.set_status(reset.tasks, Status.READY)
        if self.transport.buffers is None and spaces:
            self.attach(spaces[min(spaces)])

    def configure(self, request: messages.Configure) -> None:
        table = self.table
        table.raise_first(self.ask(request).failures)
        table.autoreset = request.autoreset
        for task, options in request.options.items():
            table.options[task] = options
        if request.autoreset != request.autoreset_before:
            self.recovery.write_results(self.health.restarted)

    def show(self, tasks: Sequence[int]) -> None:
        """Note that the caller gets the states which these tasks have now."""
        if self.dispatcher.shown:
            self.dispatcher.shown.update(tasks)

    def states(self, tasks: Sequence[int]) -> Any:
        """Deliver the states of tasks that have been reset or loaded."""
        self.show(tasks)
        rows = None if tasks is self._all_tasks else tasks
        return batch_of(self.buffers.layout, self._copy_results(self.buffers.states, rows))

    def state(self, task: int) -> Any:
        """A copy of one task's state."""
        return state_of(self.buffers.layout, self.buffers.states, task)

    def latest_states(self) -> Any:
        self._check_phase()
        self.health.check(self._all_tasks, to_step=False)
        return batch_of(self.buffers.layout, self._copy_rows(self.buffers.states, None))

    # A collector's stream, which has the pool to itself

    def begin_stream(self, stream: OpenStream) -> None:
        self._check_phase()
        if self.undelivered:
            self.health.set_status(self._all_tasks, Status.READY)
        self.health.check(self._all_tasks, to_step=True)
        self.stream, self._phase = stream, _Phase.STREAMING

    def admit_stream(self) -> None:
        """Let the stream's own calls through, until ``resume_stream``."""
        if self._phase is _Phase.STREAMING:
            self._phase = _IDLE
        self._check_phase()

    def resume_stream(self) -> bool:
        """False if the stream cannot go on, because a call has raised or the pool is closed."""
        if self._phase is _IDLE and self.stream:
            self._phase = _Phase.STREAMING
        return self._phase is _Phase.STREAMING

    def end_stream(self, drops: bool) -> None:
        """If the stream ``drops`` rollouts, the pool is as after an interrupt."""
        if self._phase in (_Phase.STREAMING, _IDLE):
            self.log.commit()
            self.health.set_status(self._all_tasks if self.undelivered else (), Status.AHEAD)
            self._phase = _BROKEN if drops else _IDLE
        if self._phase is not _IDLE:
            self.undelivered.clear()
        self.stream = None

    def drop_undelivered(self) -> None:
        """Forget the rollouts that a snapshot stored, since the tasks will not go on from them."""
        if self.undelivered:
            logger.warning("The %d rollouts that the snapshot stored are dropped.", len(self.undelivered))
            self.undelivered.clear()
            self.health.set_status(self.health.having(Status.AHEAD), Status.READY)

    @property
    def is_forked(self) -> bool:
        return self._phase is _Phase.FORKED

    # Statuses, and the guard around every call

    def status(self, task: int) -> Status:
        return Status.UNKNOWN if self._phase is _BROKEN else self.health.statuses.get(task, Status.READY)

    def finished(self) -> list[int]:
        return (
            self.health.having(Status.FINISHED) if self.health.statuses and self._phase is not _BROKEN else []
        )

    def call(self, work: Callable[[Any], T], argument: Any, tasks: Sequence[int], purpose: Purpose) -> T:
        """Return ``work(argument)``. Any exception from it leaves all tasks in need of a reset."""
        phase = self._phase
        if phase is not _IDLE or self.health.statuses:
            self._check_phase()
            mode = self.table.autoreset
            steps_on = mode is _NEXT_STEP or (self.as_given and mode is not _SAME_STEP)
            self.health.check(tasks, purpose is _TO_STEP, _FINISHED if steps_on else None)
        if self.log.uncommitted:
            self.log.commit()
        try:
            self._phase = _IN_CALL
            if phase is _BROKEN:
                self.recovery.clean_up(may_rebuild=purpose is Purpose.RESET)
            result = work(argument)
            if self.dispatcher.commanded:
                self.dispatcher.compact_if_due(self.dispatcher.commanded)
            if self._phase is not _IN_CALL:  # a signal handler has closed the pool
                raise NotReady(CLOSED)
            self._phase = _IDLE
            return result
        except BaseException:
            if self._phase is _IN_CALL or self._phase is _IDLE:
                self._phase = _BROKEN
            self.log.roll_back()
            raise

    def close(self) -> None:
        """If an interrupt cuts this short, calling it again finishes the job."""
        if not self.is_forked:
            if self.stream:
                self.stream.close()
            self._phase = _Phase.CLOSED
            self.dispatcher.follow(None)
            self.table.raise_first(self.transport.close())

    def disown(self) -> None:
        """In a fork of the caller: refuse every call, and leave the workers to the process that has them."""
        self._phase = _Phase.FORKED

    def _check_phase(self) -> None:
        if self._phase is _Phase.STARTED:
            self._wait_for_started()
        if self._phase in _REFUSALS:
            raise NotReady(_REFUSALS[self._phase])
        if self._phase is _BROKEN:
            self.health.set_status(self._all_tasks, Status.UNKNOWN)
            self.health.resetting.clear()
            self.undelivered.clear()
            self.log.roll_back()  # a second interrupt may have cut the first attempt short


_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


def _disown_in_child() -> None:
    for scheduler in _schedulers:
        scheduler.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
