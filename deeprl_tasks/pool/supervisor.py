"""Decides what each call on a pool means for its workers, and keeps the pool consistent when one fails."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import numpy as np

from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool.assembly import Assembly
from deeprl_tasks.pool.crew import Crew, Shard
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.delivery import Delivery, StepResult
from deeprl_tasks.pool.dispatcher import Dispatcher
from deeprl_tasks.pool.ledger import Ledger
from deeprl_tasks.pool.protocol import Access, Command, Reply, Request
from deeprl_tasks.pool.recovery import Recovery
from deeprl_tasks.pool.roster import UNSETTLED, Roster
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.pool.waiting import pass_on
from deeprl_tasks.tasks.gym.spaces import Space

# Between calls a pool is idle. It is broken after a failure or an interrupt, until its workers are settled.
_IDLE, _IN_CALL, _BROKEN, _CLOSED = range(4)


class _Call(AbstractContextManager[None]):
    """Not a generator, which an interrupt could leave suspended, to be ended at some later time."""

    def __init__(self, leave: Callable[[int], None]) -> None:
        self._leave = leave

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._leave(_IDLE if error is None else _BROKEN)


class Supervisor:
    delivery: Delivery
    ledger: Ledger

    def __init__(self, transport: Transport, settings: Settings) -> None:
        self.roster = Roster(settings.placement.num_workers, settings.seed, settings.autoreset)
        self.crew = Crew(transport, settings.timeout, settings.start_timeout, self._absorb)
        self.assembly = Assembly(self.crew, self.roster)
        self.recovery = Recovery(
            self.crew, self.roster, self.assembly, settings.on_failure, settings.max_restarts
        )
        self.dispatcher = Dispatcher(self.crew, self.roster, self.recovery, self._check_open)
        self._settings = settings
        self._checkpoints = self.recovery.checkpoints
        self._owner = os.getpid()
        self._phase = _IDLE
        #: The frame that is inside `calling`.
        self._caller: FrameType | None = None
        #: Tasks that were sent an action, and whose results the caller has not received.
        self._pending: set[int] = set()
        self._notices_given: set[str] = set()

    def start(self) -> None:
        settings = self._settings
        blueprint = settings.blueprint
        one_kernel = blueprint.kernels and not blueprint.check_finite and len(blueprint.task_fns) == 1
        self.assembly.start(settings.placement, len(blueprint.task_fns), one_kernel)
        self.ledger = Ledger(self.roster.specs, settings.info_keywords)
        if (space := self.roster.specs[0].observation_space) is not None:
            self.attach(space)

    def attach(self, space: Space) -> None:
        buffers, settings = self.assembly.allocate(space), self._settings
        self.delivery = Delivery(
            buffers, self.roster, self.ledger, settings.copy, settings.on_failure != "raise"
        )
        self.assembly.attach(buffers)
        if self._checkpoints:
            self._checkpoints.keep_states(self.roster.tasks)

    def step(self, actions: Actions, tasks: Sequence[int] | None) -> StepResult:
        roster = self.roster
        if (
            tasks is not None
            or self._phase
            or self._pending
            or roster.unready
            or roster.restarted
            or self._checkpoints
        ):
            with self.calling(roster.tasks if tasks is None else tasks, to_step=True):
                return self.step_within_call(actions, tasks)
        self._phase = _IN_CALL
        try:
            replies = self.crew.step_all(actions)
            if replies is None:
                replies = self.dispatcher.await_steps(roster.tasks)
            result = self.delivery.step(None, replies)
        except BaseException:
            self._leave(_BROKEN)
            raise
        if self._phase == _IN_CALL:
            self._phase = _IDLE
        return result

    def step_within_call(self, actions: Actions, tasks: Sequence[int] | None) -> StepResult:
        chosen = self.roster.tasks if tasks is None else tasks
        self.dispatcher.submit_steps(actions, chosen)
        return self.delivery.step(tasks, self.dispatcher.await_steps(chosen))

    def send(self, actions: Actions, tasks: Sequence[int]) -> None:
        with self.calling(tasks, to_step=True):
            self._pending.update(tasks)
            self.dispatcher.submit_steps(actions, tasks)

    def recv(self, min_ready: int | None) -> tuple[list[int], StepResult]:
        self._check_usable()
        if not self._pending:
            broken = self._phase == _BROKEN
            dropped = " A failure or an interrupt dropped what was sent; call reset()." if broken else ""
            raise NotReady(f"Nothing is pending. Call send() before recv().{dropped}")
        with self.calling(()):
            wanted = min(min_ready or len(self._pending), len(self._pending))
            self.dispatcher.collect(block=False)
            while len(self.dispatcher.arrived) < wanted:
                self.dispatcher.collect(block=True)
            tasks = sorted(self.dispatcher.arrived)
            self._pending.difference_update(tasks)
            everyone = len(tasks) == len(self.roster.tasks)
            return tasks, self.delivery.step(None if everyone else tasks, self.dispatcher.await_steps(tasks))

    def reset(
        self,
        tasks: Sequence[int],
        seeds: Sequence[int | None],
        options: Sequence[bytes | None],
        new_game: bool,
    ) -> Any:
        with self.calling(tasks, mend=True):
            self.reset_within_call(tasks, seeds, options, new_game)
            return self.delivery.states(None if tasks == self.roster.tasks else tasks)

    def reset_within_call(
        self,
        tasks: Sequence[int],
        seeds: Sequence[int | None],
        options: Sequence[bytes | None],
        new_game: bool,
    ) -> None:
        """A None among ``options`` keeps that task's own."""
        roster = self.roster
        given = dict(zip(tasks, seeds, strict=True))
        orders = {
            task: (roster.seeds.for_reset(task, given[task]), roster.options[task] if each is None else each)
            for task, each in zip(tasks, options, strict=True)
        }
        requests = {}
        for shard, its in self.crew.group(tasks).items():
            reseeds = len(its) == len(shard.tasks) and all(orders[task][0] is not None for task in its)
            global_seed = roster.seeds.for_globals(shard.tasks[0]) if reseeds else None
            request = (Command.RESET, {task: orders[task] for task in its}, new_game, global_seed)
            requests[shard] = (its, request)
        replies = self.run(requests)
        if self.assembly.buffers is None and replies:
            self.attach(replies[0].value)

    def access(self, tasks: Sequence[int], access: Access) -> list[Any]:
        with self.calling(tasks):
            groups = self.crew.group(tasks).items()
            replies = self.run({shard: (its, (Command.ACCESS, its, access)) for shard, its in groups})
        # Outside the call: these fail it alone, and leave the pool as it is.
        self.raise_any(replies)
        results = {task: pickled for reply in replies for task, pickled in reply.value.items()}
        return [self._unpickled(task, results[task], access) for task in tasks]

    def configure(self, options: dict[int, bytes], autoreset: bool) -> None:
        """Set some tasks' options, and whether all tasks reset by themselves."""
        roster = self.roster
        tasks = list(options) if autoreset == roster.autoreset else roster.tasks
        with self.calling(tasks, mend=True):
            if autoreset and not roster.autoreset and (restarted := sorted(roster.restarted)):
                # They were left for the caller to reset, which now it will not do.
                self.reset_within_call(restarted, [None] * len(restarted), [None] * len(restarted), True)
                roster.restarted.update(restarted)
            roster.autoreset = autoreset
            for task, pickled in options.items():
                roster.options[task] = pickled
            requests = {}
            for shard, its in self.crew.group(tasks).items():
                its_options = {task: options[task] for task in its if task in options}
                requests[shard] = (its, (Command.CONFIGURE, its_options, autoreset))
            self.raise_any(self.run(requests))

    def ask_all(self, command: Command) -> list[Reply]:
        """Each shard's answer to a command that takes its tasks."""
        return self.run({shard: (shard.tasks, (command, shard.tasks)) for shard in self.crew.shards})

    def close(self) -> None:
        if self._phase == _CLOSED or os.getpid() != self._owner:
            return
        self._phase = _CLOSED
        try:
            failures = self.crew.dismiss(self.crew.shards)
        finally:
            if self.assembly.buffers is not None:
                self.assembly.buffers.release()
            self.crew.transport.close()
        self.raise_any([Reply(failures=failures)])

    def calling(
        self, tasks: Sequence[int], *, to_step: bool = False, mend: bool = False
    ) -> AbstractContextManager[None]:
        """Around every call on the pool. Any exception from inside leaves all tasks in need of a reset.

        With ``mend``, lost workers are replaced first; without, they are an error.
        """
        self._check_usable()
        roster = self.roster
        if self._pending and (pending := self._pending.intersection(tasks)):
            raise NotReady(f"Task {min(pending)} is pending. Call recv() for its result first.")
        if to_step and roster.unready and (unready := [task for task in tasks if task in roster.unready]):
            raise NotReady(f"Task {unready[0]} {roster.unready[unready[0]]}. Call reset() before it steps.")
        broken, call = self._phase == _BROKEN, _Call(self._leave)
        self._caller, self._phase = sys._getframe(1), _IN_CALL
        try:
            if broken:
                self._settle(mend)
        except BaseException:
            self._leave(_BROKEN)
            raise
        return call

    def run(self, requests: Mapping[Shard, tuple[Sequence[int], Request]]) -> list[Reply]:
        """Queue a request, for some tasks, on each of these shards, and wait for the replies."""
        return self.dispatcher.run(requests)

    def raise_any(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            for failure in reply.failures:
                raise failure.error(self.roster.name_of(failure.index))

    def _check_open(self) -> None:
        if self._phase == _CLOSED:
            raise NotReady("The pool is closed. Make a new ParallelizedTask.")
        if os.getpid() != self._owner:
            raise NotReady("The pool belongs to the process that made it. Make another in this one.")

    def _check_usable(self) -> None:
        self._check_open()
        if self._phase == _IN_CALL and self._caller is not None and not _is_running(self._caller):
            self._leave(_BROKEN)  # an interrupt came just as that call began or ended
        if self._phase == _IN_CALL:
            raise NotReady(
                "The pool is in the middle of another call. Use it from one thread at a time, "
                "and have a signal handler only set a flag that your loop checks."
            )

    def _leave(self, phase: int) -> None:
        if phase == _BROKEN:
            self.roster.unready = dict.fromkeys(self.roster.tasks, UNSETTLED)
            self.roster.restarted.clear()
            self._pending.clear()
            self.dispatcher.arrived.clear()
        if self._phase != _CLOSED:  # a signal handler may have closed the pool meanwhile
            self._phase = phase
        self._caller = None

    def _settle(self, mend: bool) -> None:
        crew = self.crew
        crew.settle()
        for shard in crew.shards:
            if shard.worker.alive:
                # It may have missed a change of autoreset. This also finds a worker that died unnoticed.
                crew.ask(shard, (Command.CONFIGURE, {}, self.roster.autoreset))
        if self._checkpoints:
            self._checkpoints.outdate()
        if mend:
            self.recovery.mend()
        elif self.recovery.damaged or not all(shard.worker.alive for shard in crew.shards):
            raise NotReady("The pool has lost tasks. Call reset(), which replaces them.")

    def _absorb(self, reply: Reply) -> None:
        self.roster.reset_infos.update(reply.reset_infos)
        if reply.cells and self.assembly.buffers:
            self.assembly.buffers.put_loose_cells(reply.cells)
        if reply.stray_episodes:
            tasks = np.array([task for task, _, _ in reply.stray_episodes])
            ends = np.array([(total, length, False) for _, total, length in reply.stray_episodes], np.float64)
            self.ledger.record(tasks, ends, self.ledger.elapsed)
        for message in reply.notices:
            if message not in self._notices_given:
                self._notices_given.add(message)
                pass_on(message)

    def _unpickled(self, task: int, pickled: bytes, access: Access) -> Any:
        try:
            return pickling.load(pickled)
        except Exception as error:
            raise TaskError(
                f"Task {task}'s {access.name!r} cannot be unpickled here: {error}", task
            ) from error


def _is_running(frame: FrameType) -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(each is frame for stack in stacks for each, _ in stack)
