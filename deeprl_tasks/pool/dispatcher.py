"""Runs jobs to their end: notes what tasks have carried out, and has what failed recovered and done again."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from deeprl_tasks.pool.crew import Crew, Job, Shard
from deeprl_tasks.pool.data.actions import Actions, take
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.protocol import NONE_DONE, Command, Reply, Request, remember
from deeprl_tasks.pool.recovery import ATTEMPTS, Recovery
from deeprl_tasks.pool.roster import Roster

# An exception in one of these leaves its task in an unknown state. In any other, it fails the request alone.
_MOVES = (Command.STEP, Command.RESET, Command.ROLLOUT)
# Other requests build on what a new worker lacks, so their callers deal with a loss.
_REPEATABLE = (Command.ACCESS, Command.CONFIGURE, Command.PATH, Command.SNAPSHOT, Command.STAGE)
_LOGGED = (Command.STEP, Command.RESET, Command.ACCESS, Command.CONFIGURE)


class Dispatcher:
    """``check_open`` raises in a fork of the caller, or if a signal handler has closed the pool."""

    def __init__(
        self, crew: Crew, roster: Roster, recovery: Recovery, check_open: Callable[[], None]
    ) -> None:
        self._crew = crew
        self._roster = roster
        self._recovery = recovery
        self._checkpoints = recovery.checkpoints
        self._check_open = check_open
        #: The reply to each task's step, from when it is finished until it is delivered.
        self.arrived: dict[int, Reply] = {}

    def run(self, requests: Mapping[Shard, tuple[Sequence[int], Request]]) -> list[Reply]:
        """Queue a request, for some tasks, on each of these shards, and wait for the replies."""
        jobs = [Job(shard, tasks, request) for shard, (tasks, request) in requests.items()]
        for job in jobs:
            self._crew.submit(job)
        while not all(job.reply for job in jobs):
            self.collect(block=True)
        return [job.reply for job in jobs if job.reply]

    def submit_steps(self, actions: Actions, tasks: Sequence[int]) -> None:
        crew = self._crew
        if tasks == self._roster.tasks:
            jobs = [
                Job(shard, shard.tasks, (Command.STEP, None, actions[shard.rows])) for shard in crew.shards
            ]
        else:
            position = {task: place for place, task in enumerate(tasks)}
            jobs = [
                Job(shard, its, (Command.STEP, its, take(actions, [position[task] for task in its])))
                for shard, its in crew.group(tasks).items()
            ]
        for job in jobs:
            if not self._roster.restarted or self._narrow(job, set(job.tasks)):
                crew.submit(job)

    def await_steps(self, tasks: Sequence[int]) -> list[Reply]:
        arrived = self.arrived
        replies: dict[int, Reply] = {}
        for task in tasks:
            while task not in arrived:
                self.collect(block=True)
            reply = arrived.pop(task)
            replies[id(reply)] = reply
        return list(replies.values())

    def collect(self, block: bool) -> None:
        """Take in the replies that have come; with ``block``, wait for at least one."""
        self._check_open()
        self._crew.collect(block, self._finish)

    def checkpoint(self, shard: Shard) -> None:
        """Snapshot an idle shard, if ``on_failure="resume"`` needs that now."""
        if self._checkpoints and (failures := self._checkpoints.take_if_due(shard)):
            self._recover(shard, failures, shard.tasks, may_resume=True)

    def _finish(self, job: Job, reply: Reply) -> None:
        """Take in a reply. A job that must be done again goes back to the head of its queue, with none."""
        command = job.request[0]
        failed = {failure.index for failure in reply.failures}
        lost = not job.shard.worker.alive
        if lost or (failed and command == Command.ROLLOUT):
            failed = set(job.tasks)  # in a rollout, all have run ahead of what the caller will get
        self._crew.absorb(_without(reply, failed) if failed else reply)
        if done := [task for task in job.tasks if task not in failed] if failed else job.tasks:
            self._count(job, done, reply)
        if lost or (failed and command in _MOVES):
            self._retry(job, reply.failures, failed)
        elif command in _LOGGED:
            self.checkpoint(job.shard)

    def _count(self, job: Job, tasks: Sequence[int], reply: Reply) -> None:
        """Note that ``tasks`` have carried out the job."""
        roster, (command, *arguments) = self._roster, job.request
        if command == Command.STEP:
            self.arrived.update(dict.fromkeys(tasks, reply))
        elif command == Command.RESET:
            self._recovery.cured(tasks)
            for task in tasks:
                roster.options[task] = arguments[0][task][1]
                roster.seeds.used(task)
                roster.unready.pop(task, None)
                roster.restarted.discard(task)
        elif command == Command.ACCESS and arguments[1].lasting:
            for task in tasks:
                remember(roster.changes[task], arguments[1])
        if self._checkpoints and command in _LOGGED:
            self._checkpoints.note(job.shard, tasks, job.request)
        elif self._checkpoints and command == Command.ROLLOUT:
            self._checkpoints.note_rollout(job.shard, reply.value)

    def _retry(self, job: Job, failures: Sequence[Failure], failed: set[int]) -> None:
        shard, command = job.shard, job.request[0]
        culprits = {failure.index for failure in failures if failure.was_running}
        job.setbacks += 1
        # With no culprit the loss is most likely chance, but the request itself could be the cause.
        again = bool(culprits & job.culprits) if culprits else job.setbacks >= ATTEMPTS
        job.culprits |= culprits
        if command in (Command.STEP, Command.RESET):
            redo = True
        else:
            # A call that itself kills its worker is not tried over and over; the caller gets its error.
            redo = command in _REPEATABLE and (not culprits or bool(self._checkpoints and not again))
        if not (command == Command.RESET and self._recovery.second_chance(shard, failures)):
            affected = sorted(failed) if shard.worker.alive else shard.tasks
            self._recover(shard, failures, affected, may_resume=not (again and redo))
        if command == Command.STEP:
            redo = self._narrow(job, failed)
        elif command == Command.RESET:
            # A task keeps the seed that it was asked to play, unless that is what makes it fail.
            self._reorder(job, failed, unseeded=culprits if again else set())
        if redo:
            job.reply = None
            shard.queue.appendleft(job)

    def _recover(
        self, shard: Shard, failures: Sequence[Failure], affected: Sequence[int], may_resume: bool
    ) -> None:
        self._check_open()
        self._recovery.recover(shard, failures, affected, may_resume)
        for job in list(shard.queue):
            if job.request[0] == Command.RESET:
                self._reorder(job, set(job.tasks), unseeded=set())
            elif job.request[0] == Command.STEP and not self._narrow(job, set(job.tasks)):
                shard.queue.remove(job)

    def _narrow(self, job: Job, wanted: set[int]) -> bool:
        """Cut a step down to ``wanted``, less the restarted, which drop this action. True if any is left."""
        restarted = self._roster.restarted.intersection(job.tasks)
        self.arrived.update(dict.fromkeys(restarted, NONE_DONE))
        places = [place for place, task in enumerate(job.tasks) if task in wanted and task not in restarted]
        job.tasks = [job.tasks[place] for place in places]
        job.request = (Command.STEP, job.tasks, take(job.request[2], places))
        return bool(places)

    def _reorder(self, job: Job, wanted: set[int], unseeded: set[int]) -> None:
        """Cut a reset down to ``wanted``, with the seeds that rebuilt tasks are owed."""
        command, orders, *rest = job.request
        job.tasks = [task for task in job.tasks if task in wanted]
        renewed = {
            task: (self._roster.seeds.for_reset(task, None if task in unseeded else seed), options)
            for task, (seed, options) in orders.items()
            if task in wanted
        }
        job.request = (command, renewed, *rest)


def _without(reply: Reply, tasks: set[int]) -> Reply:
    """``reply``, less what it says of the resets and episodes of ``tasks``."""
    return dataclasses.replace(
        reply,
        reset_infos={task: info for task, info in reply.reset_infos.items() if task not in tasks},
        stray_episodes=[episode for episode in reply.stray_episodes if episode[0] not in tasks],
    )
