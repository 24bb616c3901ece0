"""Decides what each call on a pool means for its workers, and keeps the pool consistent when one fails."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeprl_tasks.errors import NotReady, TaskError
from deeprl_tasks.pool import pickling
from deeprl_tasks.pool.actions import Actions, take
from deeprl_tasks.pool.assembly import Assembly
from deeprl_tasks.pool.crew import Crew, Job, Shard
from deeprl_tasks.pool.delivery import Delivery, StepResult
from deeprl_tasks.pool.failures import Failure
from deeprl_tasks.pool.ledger import Ledger
from deeprl_tasks.pool.protocol import NONE_DONE, Access, Command, Reply, Request, remember
from deeprl_tasks.pool.recovery import Recovery
from deeprl_tasks.pool.roster import UNSETTLED, Roster
from deeprl_tasks.pool.settings import Settings
from deeprl_tasks.pool.transports.base import Transport
from deeprl_tasks.pool.waiting import pass_on
from deeprl_tasks.tasks.spaces import Space

# Between calls a pool is idle. It is broken after a failure or an interrupt, until its workers are settled.
_IDLE, _IN_CALL, _BROKEN, _CLOSED = range(4)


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
        self._settings = settings
        self._checkpoints = self.recovery.checkpoints
        self._owner = os.getpid()
        self._phase = _IDLE
        #: Tasks that were sent an action, and whose results the caller has not received.
        self._pending: set[int] = set()
        self._arrived: dict[int, Reply] = {}
        self._notices_given: set[str] = set()

    def start(self) -> None:
        settings = self._settings
        blueprint = settings.blueprint
        one_kernel = blueprint.kernels and not blueprint.check_finite and len(blueprint.task_fns) == 1
        self.assembly.start(settings.placement, one_kernel)
        self.ledger = Ledger(self.roster.specs, settings.info_keywords)
        if (space := self.roster.specs[0].observation_space) is not None:
            self.attach(space)

    def attach(self, space: Space) -> None:
        buffers, settings = self.assembly.attach(space), self._settings
        self.delivery = Delivery(
            buffers, self.roster, self.ledger, settings.copy, settings.on_failure != "raise"
        )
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
                replies = self._await_steps(roster.tasks)
            result = self.delivery.step(None, replies)
        except BaseException:
            self._leave(_BROKEN)
            raise
        if self._phase == _IN_CALL:
            self._phase = _IDLE
        return result

    def step_within_call(self, actions: Actions, tasks: Sequence[int] | None) -> StepResult:
        chosen = self.roster.tasks if tasks is None else tasks
        self._submit_steps(actions, chosen)
        return self.delivery.step(tasks, self._await_steps(chosen))

    def send(self, actions: Actions, tasks: Sequence[int]) -> None:
        with self.calling(tasks, to_step=True):
            self._pending.update(tasks)
            self._submit_steps(actions, tasks)

    def recv(self, min_ready: int | None) -> tuple[list[int], StepResult]:
        self._check_usable()
        if not self._pending:
            dropped = " A failure or an interrupt dropped what was sent; call reset()." * (
                self._phase == _BROKEN
            )
            raise NotReady(f"Nothing is pending. Call send() before recv().{dropped}")
        with self.calling(()):
            wanted = min(min_ready or len(self._pending), len(self._pending))
            self.crew.collect(False, self._finish)
            while len(self._arrived) < wanted:
                self.crew.collect(True, self._finish)
            tasks = sorted(self._arrived)
            self._pending.difference_update(tasks)
            everyone = len(tasks) == len(self.roster.tasks)
            return tasks, self.delivery.step(None if everyone else tasks, self._await_steps(tasks))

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
            requests[shard] = (
                its,
                (Command.RESET, {task: orders[task] for task in its}, new_game, global_seed),
            )
        replies = self.run(requests)
        if self.assembly.buffers is None:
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
            roster.autoreset = autoreset
            for task, pickled in options.items():
                roster.options[task] = pickled
            self.raise_any(
                self.run(
                    {
                        shard: (
                            its,
                            (
                                Command.CONFIGURE,
                                {task: options[task] for task in its if task in options},
                                autoreset,
                            ),
                        )
                        for shard, its in self.crew.group(tasks).items()
                    }
                )
            )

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

    @contextmanager
    def calling(self, tasks: Sequence[int], *, to_step: bool = False, mend: bool = False) -> Iterator[None]:
        """Around every call on the pool. Any exception from inside leaves all tasks in need of a reset.

        With ``mend``, lost workers are replaced first; without, they are an error.
        """
        self._check_usable()
        roster = self.roster
        if self._pending and (pending := self._pending.intersection(tasks)):
            raise NotReady(f"Task {min(pending)} is pending. Call recv() for its result first.")
        if to_step and (
            unready := [task for task in tasks if task in roster.unready] if roster.unready else ()
        ):
            raise NotReady(f"Task {unready[0]} {roster.unready[unready[0]]}. Call reset() before it steps.")
        broken = self._phase == _BROKEN
        self._phase = _IN_CALL
        try:
            if broken:
                self._settle(mend)
            yield
        except BaseException:
            self._leave(_BROKEN)
            raise
        self._leave(_IDLE)

    def run(self, requests: dict[Shard, tuple[Sequence[int], Request]]) -> list[Reply]:
        """Queue a request, for some tasks, on each of these shards, and wait for the replies."""
        jobs = [Job(shard, tasks, request) for shard, (tasks, request) in requests.items()]
        for job in jobs:
            self.crew.submit(job)
        while not all(job.reply for job in jobs):
            self.crew.collect(True, self._finish)
        return [job.reply for job in jobs if job.reply]

    def raise_any(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            for failure in reply.failures:
                raise failure.error(self.roster.name_of(failure.index))

    def _check_usable(self) -> None:
        if self._phase == _CLOSED:
            raise NotReady("The pool is closed. Make a new ParallelizedTask.")
        if os.getpid() != self._owner:
            raise NotReady("The pool belongs to the process that made it. Make another in this one.")
        if self._phase == _IN_CALL:
            raise NotReady(
                "The pool is in the middle of another call. Use it from one thread at a time, "
                "and have a signal handler only set a flag that your loop checks."
            )

    def _leave(self, phase: int) -> None:
        if self._phase != _CLOSED:  # a signal handler may have closed the pool meanwhile
            self._phase = phase
        if phase == _BROKEN:
            self.roster.unready = dict.fromkeys(self.roster.tasks, UNSETTLED)
            self.roster.restarted.clear()
            self._pending.clear()
            self._arrived.clear()

    def _settle(self, mend: bool) -> None:
        crew = self.crew
        crew.settle()
        for shard in crew.shards:
            if shard.worker.alive:
                crew.ask(shard, (Command.PATH, shard.tasks))  # finds a worker that died unnoticed
        if mend:
            self.recovery.mend()
        elif self.recovery.damaged or not all(shard.worker.alive for shard in crew.shards):
            raise NotReady("The pool has lost tasks. Call reset(), which replaces them.")

    def _submit_steps(self, actions: Actions, tasks: Sequence[int]) -> None:
        if tasks == self.roster.tasks:
            jobs = [
                Job(shard, shard.tasks, (Command.STEP, None, actions[shard.rows]))
                for shard in self.crew.shards
            ]
        else:
            position = {task: place for place, task in enumerate(tasks)}
            jobs = [
                Job(shard, its, (Command.STEP, its, take(actions, [position[task] for task in its])))
                for shard, its in self.crew.group(tasks).items()
            ]
        for job in jobs:
            if not self.roster.restarted or self._narrow(job, set(job.tasks)):
                self.crew.submit(job)

    def _narrow(self, job: Job, wanted: set[int]) -> bool:
        """Cut a step down to ``wanted``, less the restarted, which drop this action. True if any is left."""
        restarted = self.roster.restarted.intersection(job.tasks)
        self._arrived.update(dict.fromkeys(restarted, NONE_DONE))
        places = [place for place, task in enumerate(job.tasks) if task in wanted and task not in restarted]
        job.tasks = [job.tasks[place] for place in places]
        job.request = (Command.STEP, job.tasks, take(job.request[2], places))
        return bool(places)

    def _await_steps(self, tasks: Sequence[int]) -> list[Reply]:
        arrived = self._arrived
        replies: dict[int, Reply] = {}
        for task in tasks:
            while task not in arrived:
                self.crew.collect(True, self._finish)
            reply = arrived.pop(task)
            replies[id(reply)] = reply
        return list(replies.values())

    def _finish(self, job: Job) -> None:
        """Take in a reply. A job that must be done again goes back to the head of its queue, with none."""
        reply, shard = job.reply or Reply(), job.shard
        lost = not shard.worker.alive
        failed = set(job.tasks) if lost else {failure.index for failure in reply.failures}
        self._count(job, [task for task in job.tasks if task not in failed] if failed else job.tasks, reply)
        if lost or (failed and job.request[0] in (Command.STEP, Command.RESET, Command.ROLLOUT)):
            self._retry(job, reply.failures, failed)
        elif self._checkpoints and (failures := self._checkpoints.take_if_due(shard)):
            self.recover(shard, failures, may_resume=True)

    def _count(self, job: Job, tasks: Sequence[int], reply: Reply) -> None:
        """Note that ``tasks`` have carried out the job."""
        roster, (command, *arguments) = self.roster, job.request
        if command == Command.STEP:
            self._arrived.update(dict.fromkeys(tasks, reply))
        elif command == Command.RESET:
            self.recovery.cured(tasks)
            for task in tasks:
                roster.options[task] = arguments[0][task][1]
                roster.seeds.used(task)
                roster.unready.pop(task, None)
                roster.restarted.discard(task)
        elif command == Command.ACCESS:
            for task in tasks if arguments[1].lasting else ():
                remember(roster.changes[task], arguments[1])
        elif command == Command.ROLLOUT and self._checkpoints and not reply.failures:
            self._checkpoints.note_rollout(job.shard, reply.value)
            return
        elif command != Command.CONFIGURE:
            return
        if self._checkpoints and tasks:
            self._checkpoints.note(job.shard, tasks, job.request)

    def _retry(self, job: Job, failures: list[Failure], failed: set[int]) -> None:
        shard, command = job.shard, job.request[0]
        culprits = {failure.index for failure in failures if failure.was_running}
        again = bool(culprits & job.culprits)
        job.culprits |= culprits
        if (
            command == Command.ROLLOUT
            and shard.worker.alive
            and failures[0].recoverable
            and self.recovery.mode != "raise"
        ):
            shard.worker.kill()  # all its tasks have run ahead of what the caller knows
        if not (command == Command.RESET and self.recovery.second_chance(shard, failures)):
            self.recover(shard, failures, may_resume=not again)
        if command == Command.STEP:
            redo = self._narrow(job, failed)
        elif command == Command.RESET:
            _, orders, *rest = job.request
            job.tasks = [task for task in job.tasks if task in failed]
            # A task keeps the seed that it was asked to play, unless that is what makes it fail.
            seeds = {task: None if again and task in culprits else orders[task][0] for task in job.tasks}
            orders = {
                task: (self.roster.seeds.for_reset(task, seeds[task]), orders[task][1]) for task in job.tasks
            }
            job.request, redo = (command, orders, *rest), True
        else:
            # A call that itself kills its worker is not tried over and over; the caller gets its error.
            redo = command not in (Command.ROLLOUT, Command.COMMIT) and (
                not culprits or (self._checkpoints is not None and not again)
            )
        if redo:
            job.reply = None
            shard.queue.appendleft(job)

    def recover(self, shard: Shard, failures: Sequence[Failure], may_resume: bool) -> None:
        if self._phase == _CLOSED or os.getpid() != self._owner:
            self._check_usable()
        self.recovery.recover(shard, failures, may_resume)
        for queued in [job for job in shard.queue if job.request[0] == Command.STEP]:
            if not self._narrow(queued, set(queued.tasks)):
                shard.queue.remove(queued)
        for queued in [job for job in shard.queue if job.request[0] == Command.RESET]:
            orders = queued.request[1]
            orders.update(
                {
                    task: (self.roster.seeds.for_reset(task, seed), options)
                    for task, (seed, options) in orders.items()
                }
            )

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
