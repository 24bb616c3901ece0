"""The scheduler: it submits steps, waits for them and delivers their results.

    ParallelizedTask.step      checks the actions
      Scheduler.step           within a Scheduler.call: submit, wait, deliver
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

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from deeprl_tasks.common.stopwatch import Stopwatch
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.dispatcher import Dispatcher
from deeprl_tasks.pool.caller.episode_log import EpisodeLog
from deeprl_tasks.pool.caller.guard import CallGuard, Phase, Purpose
from deeprl_tasks.pool.caller.health import Health, Status
from deeprl_tasks.pool.caller.recovery import Recovery
from deeprl_tasks.pool.caller.rollout.carries import CarryTable
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import compiled, messages
from deeprl_tasks.pool.protocol.actions import action_checker, actions_as_given
from deeprl_tasks.pool.protocol.buffers import Buffers, batch_of, state_of
from deeprl_tasks.pool.protocol.infos import Endings, Infos, View
from deeprl_tasks.pool.protocol.messages import Reply, Request, Step
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import CLOSED
from deeprl_tasks.tasks.gym.spaces import Space

StepResult: TypeAlias = tuple[Any, NDArray[np.float64], NDArray[np.bool_], Infos]
T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])
_LONGEST_PAUSE_SECONDS = 0.005


# Looking up a member on its enum is slow, and every step needs these.
_IDLE, _IN_CALL, _BROKEN, _PENDING = Phase.IDLE, Phase.IN_CALL, Phase.BROKEN, Status.PENDING
_SAME_STEP, _NEXT_STEP, _FINISHED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, Status.FINISHED


def pause_after(seconds: float) -> float:
    """The time until the next look at the workers, which adds only a little to a wait of ``seconds``."""
    return min(seconds / 16, _LONGEST_PAUSE_SECONDS)


class Scheduler:
    """Runs the calls on one pool, one at a time."""

    #: Set by `attach`, as soon as the layout of the states is known.
    buffers: Buffers

    def __init__(self, settings: Settings, table: TaskTable, builder: Builder) -> None:
        self.table, self.builder, self.transport = table, builder, builder.transport
        self._all_tasks = table.tasks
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
        self.guard = CallGuard(table, self.health, self.log)
        if (states := table.specs[0].observation_space) is not None:
            self.attach(states)

    def attach(self, space: Space) -> None:
        try:
            self.builder.attach(space)
        finally:
            if self.transport.buffers is not None:
                self.buffers = self.transport.buffers
                self._view = View(self.buffers.layout, {})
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

        self.call(submit, step, step.tasks, Purpose.STEP)

    def recv(self, least: int, most: int, timeout: float | None) -> tuple[Sequence[int], StepResult]:
        self.guard.check_phase()
        # In the order of sending, so that a limit on their number starves none.
        pending = [task for task, status in self.health.statuses.items() if status is _PENDING]
        if not pending:
            dropped = " A failure or an interrupt dropped what was sent; call reset()."
            raise NotReady(
                f"Nothing is pending. Call send() before recv().{dropped * (self.guard.phase is _BROKEN)}"
            )

        def ready() -> list[int]:
            stepping = self.transport.stepping()
            return [task for task in pending if task not in stepping] if stepping else pending

        def receive(wanted: int) -> tuple[Sequence[int], StepResult]:
            if timeout is not None:
                self._collect_until(lambda: len(ready()) >= wanted, timeout)
            elif wanted == len(self._all_tasks):  # quicker than the look at each worker below
                self.dispatcher.wait(self._all_tasks)
            else:
                self.dispatcher.collect(wanted == len(pending))
            while len(chosen := ready()[:most]) < wanted and timeout is None:
                self.dispatcher.collect(True)
            tasks = self._all_tasks if len(chosen) == len(self._all_tasks) else sorted(chosen)
            self.health.set_status(tasks, Status.READY)
            return tasks, self._deliver(tasks)

        return self.call(receive, min(least, len(pending)), (), Purpose.INSPECT)

    def finishes_within(self, seconds: float) -> bool:
        """Wait that long at most for all that has been started."""
        wait = partial(self._collect_until, lambda: not self.transport.is_busy(self._all_tasks))
        guard, phase = self.guard, self.guard.phase
        guard.phase = _IDLE if phase is Phase.STARTED else phase
        finishes = self.call(wait, seconds, (), Purpose.INSPECT)
        guard.phase = phase if phase is Phase.STARTED else guard.phase
        return finishes

    def _collect_until(self, is_over: Callable[[], bool], seconds: float) -> bool:
        clock = Stopwatch()
        self.dispatcher.collect(False)
        while not (over := is_over()) and (waited := clock.read()) < seconds:
            time.sleep(pause_after(waited))
            self.dispatcher.collect(False)
        return over

    def _admit_finished(self, tasks: Sequence[int]) -> None:
        """Let the finished ones among these tasks take a step. In the mode NEXT_STEP, that is their reset."""
        health, unseeded = self.health, self.table.seeds.unused
        either = tasks if len(tasks) < len(health.statuses) else health.statuses
        finished = [task for task in either if health.statuses.get(task) is _FINISHED and task in tasks]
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
        extra, endings = self.dispatcher.deliver(tasks), None if ended is None else self._endings(ended)
        infos = Infos(tasks, buffers.infos.take(rows), endings, began, states, self._view)
        if self.carries.unstepped:
            self.carries.note_step(tasks)
        if began is not None:
            self.health.note_beginnings(began.tolist())
            self.take_reset_infos(began)
        if (files := self.log.files).all_alike and not files.evaluation_start:
            files.steps += len(tasks)  # what `count` would do, without the time of a call
        else:
            files.count(tasks)
        if endings is not None:
            log, returns, lengths = self.log, endings.rows[1], endings.rows[2]
            if self.health.restarts or self.health.restarted:
                self.health.note_ends(ended, lengths)
            log.record(ended, returns, lengths, endings.time, infos[dones] if log.keywords else ())
        if extra:
            self.log.record_extra(extra)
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

    # Other requests. These run within a call.

    def ask(self, request: Request[T], started: bool = False) -> Reply[T]:
        reply = self.dispatcher.ask(request, started)
        if reply.extra_episodes:
            self.log.record_extra(reply.extra_episodes)
        return reply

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
        self.guard.check_phase()
        self.health.check(self._all_tasks, to_step=False)
        return batch_of(self.buffers.layout, self._copy_rows(self.buffers.states, None))

    # What surrounds every call

    def call(self, work: Callable[[Any], T], argument: Any, tasks: Sequence[int], purpose: Purpose) -> T:
        """Return ``work(argument)``. Any exception from it leaves all tasks in need of a reset."""
        guard = self.guard
        phase = guard.phase
        if phase is not _IDLE or self.health.statuses:
            guard.admit(tasks, purpose)
        if self.log.uncommitted:
            self.log.commit()
        try:
            guard.phase = _IN_CALL
            if phase is _BROKEN:
                self.recovery.clean_up(may_rebuild=purpose is Purpose.RESET)
            result = work(argument)
            if self.dispatcher.commanded:
                self.dispatcher.compact_if_due(self.dispatcher.commanded)
            if guard.phase is not _IN_CALL:  # a signal handler has closed the pool
                raise NotReady(CLOSED)
            guard.phase = _IDLE
            return result
        except BaseException:
            if guard.phase is _IN_CALL or guard.phase is _IDLE:
                guard.phase = _BROKEN
            self.log.roll_back()
            raise

    def start(
        self, request_of: Callable[[], R], finish: Callable[[R], T], tasks: Sequence[int], purpose: Purpose
    ) -> Callable[[], T]:
        """Send a request, and return the function that waits for it. ``finish`` must ask with ``started``."""

        def send(_: None) -> R:
            self.dispatcher.start(request := request_of())
            return request

        @cache
        def wait() -> T:
            if self.guard.phase is Phase.STARTED:
                self.guard.phase = _IDLE
            return self.call(finish, request, (), Purpose.INSPECT)

        request = self.call(send, None, tasks, purpose)
        self.guard.wait_for_started, self.guard.phase = wait, Phase.STARTED
        return wait

    def close(self) -> None:
        """If an interrupt cuts this short, calling it again finishes the job."""
        if not self.guard.is_forked:
            self.guard.close()
            self.log.files.record_steps()
            self.dispatcher.follow(None)
            self.table.raise_first(self.transport.close())
