"""Between the scheduler and the transport: sends each request, and records what the tasks have carried out.

Above it, a request either succeeds or raises. A reply with tasks that have not carried out their request goes
to the recovery, which raises, or mends the tasks and sends the request again.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from deeprl_tasks.pool.caller.checkpoints import Checkpoints, StateCopy
from deeprl_tasks.pool.caller.history import ActionHistory
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import messages
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.messages import QUIET, Episode, Reply, Request, SavedTask, Step
from deeprl_tasks.pool.transports.base import Finished, Transport

_REQUESTS_BETWEEN_COMPACTIONS = 256

T = TypeVar("T")
R = TypeVar("R", bound=Request[Any])


class Dispatcher:
    """Carries out the requests of one pool."""

    #: `Recovery.recover`, which needs this object in turn.
    recover: Callable[[Finished], None]

    def __init__(self, transport: Transport, table: TaskTable) -> None:
        self._transport, self._table, self._health = transport, table, table.health
        self._all_tasks = table.tasks
        specs = table.specs[0]
        self.history = ActionHistory(transport.shares, None if specs.as_given else specs.action_space)
        mode = transport.settings.on_failure
        self.checkpoints = Checkpoints(transport, self.history, table.tasks) if mode == "resume" else None
        #: The states that the caller got last, with which a restarted task's episode ends.
        self.shown = None if mode == "raise" else StateCopy(table.tasks)
        #: The extra episodes of the steps that have not been delivered.
        self.held_episodes: list[Episode] = []
        #: The reply to each task's latest command.
        self.answers: dict[int, Reply[Any]] = defaultdict(Reply)
        #: Called between the sending of a command and the wait for it. See `turns.py`.
        self.meanwhile: Callable[[], None] | None = None
        #: Each worker's reply to its rollout, until it is taken from here. Its failures await `retry`.
        self.played: dict[range, Reply[Any]] = {}
        self._until_compaction = _REQUESTS_BETWEEN_COMPACTIONS
        #: The tasks of the latest command, for `compact_if_due`. That may restart them, so the scheduler
        #: calls it only when it has noted what the command changed.
        self.commanded: Sequence[int] = ()

    def follow(self, buffers: Buffers | None) -> None:
        """Called when the pool gets its buffers, and with None when it lets go of them."""
        if self.shown:
            self.shown.follow(buffers)
        if self.checkpoints:
            self.checkpoints.follow(buffers)
        if buffers is None:
            self.history.spill.close()

    # Steps

    def submit(self, step: Step) -> None:
        self._until_compaction -= 1
        is_time = self.checkpoints and time.monotonic() >= self.checkpoints.earliest
        if self._until_compaction <= 0 or self.history.due or is_time:
            self.compact_if_due(step.tasks)
        restarted = self._health.restarted
        self._transport.submit(step.without(restarted) if restarted else step)

    def wait(self, tasks: Sequence[int]) -> None:
        """Take in replies until the workers of these tasks are idle."""
        transport = self._transport
        while transport.in_flight and (tasks is self._all_tasks or transport.is_busy(tasks)):
            self.collect(True)

    def collect(self, block: bool) -> None:
        """Take in the replies that have come; with ``block``, wait for at least one."""
        finished, failed = self._transport.collect(block), False
        for request, reply in finished:
            if reply is QUIET:
                self.record(request, reply)
            else:
                self.accept(request, reply)
                failed = failed or bool(reply.not_done)
        if failed:  # only now, so that a task which is resumed has all its finished steps on record
            self.recover(finished)

    def deliver(self, tasks: Sequence[int]) -> list[Episode]:
        """Note that the caller gets the results of these tasks' step, and return its extra episodes."""
        if self.shown:
            self.shown.update(tasks)
        return self.held_episodes and self._take_episodes(tasks)

    # Other requests

    def start(self, request: R) -> R:
        """Send a command and return it. The next command must be ``ask(request, started=True)``."""
        self._expect(request.tasks)
        self._transport.submit(request)
        return request

    def _expect(self, tasks: Sequence[int]) -> None:
        self.wait(tasks)
        self.answers.update(dict.fromkeys(tasks, Reply()))

    def ask(self, request: Request[T], started: bool = False) -> Reply[T]:
        """Carry out a command. The reply has the failures that leave the pool as it is."""
        if not started:
            self._expect(request.tasks)
        answer = self.answers[request.tasks[0]] if request.tasks else Reply()
        try:
            if not started:
                self._transport.submit(request)
            if self.meanwhile:
                self.meanwhile()
            self.wait(request.tasks)
        except BaseException:
            operation = request.operation if isinstance(request, messages.Access) else None
            if operation and (operation.lasting or operation.kind == "apply"):
                # The history cannot tell whether the others have made the change.
                self._health.damaged.update(set(request.tasks) - answer.values.keys())
            raise
        if isinstance(request, messages.Reset | messages.Access | messages.Configure):
            self._until_compaction -= 1
            self.commanded = request.tasks
        return answer

    def save(self, tasks: Sequence[int]) -> Reply[SavedTask]:
        """All that brings these tasks back to where they are."""
        reply = self.ask(messages.Save(tasks))
        return Reply(self.history.up_to_now(reply.values, self._transport.buffers), failures=reply.failures)

    # The record

    def accept(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Take in the part of one worker's reply that succeeded."""
        reply.forget(reply.not_done)
        done = request.without(reply.not_done)
        if isinstance(request, messages.Play):
            done = messages.Steps(done.tasks, reply.values[done.tasks[0]].actions if done.tasks else [])
            self._until_compaction -= len(done.actions)
        if done.tasks:
            self.record(done, reply)
        if isinstance(request, messages.Access):
            for task, changes in reply.changes.items():
                for change in changes:
                    payload = change.payload or request.operation.payload
                    self.history.add(messages.Access([task], change._replace(payload=payload)))
        if isinstance(request, Step):
            self.held_episodes += reply.extra_episodes
        elif isinstance(request, messages.Play):
            self.played[self._transport.share_of(request.tasks[0])] = reply
        else:
            self.answers[request.tasks[0]].add(Reply(reply.values, extra_episodes=reply.extra_episodes))

    def record(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Note a request that all its tasks have carried out."""
        if reply is not QUIET:
            self._table.note_reset_infos(reply.reset_infos.items())
        if self.checkpoints:
            self.checkpoints.note(request, reply)
        if type(request) is Step and request.tasks is self._all_tasks:
            return self.history.full_steps.append(request.actions)
        if isinstance(request, messages.Reset):
            self._table.note_reset(request)
            self._health.suspect.difference_update(request.tasks)
            self.drop_results(request.tasks)
        if isinstance(request, messages.Access) and request.operation.is_filming:
            self._table.filming.update(dict.fromkeys(request.tasks, request.operation))
        elif request.is_history and (rest := request.without(reply.changes)).tasks:
            self.history.add(rest)

    def drop_results(self, tasks: Collection[int]) -> None:
        """Forget these tasks' results that have not been delivered."""
        self._health.restarted.difference_update(tasks)
        self._take_episodes(tasks)

    def _take_episodes(self, tasks: Collection[int]) -> list[Episode]:
        held = self.held_episodes
        self.held_episodes = [episode for episode in held if episode[0] not in tasks]
        return [episode for episode in held if episode[0] in tasks]

    def adopt(self, saved: dict[int, SavedTask]) -> None:
        """Take ``saved`` as the past of these tasks, which a load has just replaced."""
        self.history.replace(saved)
        if self.checkpoints:
            self.checkpoints.adopt(saved)
        self.drop_results(saved)
        self._health.note_load(saved)

    def compact_if_due(self, tasks: Sequence[int]) -> None:
        """Shorten the logs of these tasks' workers, if it is time. To resume, that takes checkpoints."""
        self.commanded, history = (), self.history
        if self._until_compaction <= 0:
            self._until_compaction, history.due = _REQUESTS_BETWEEN_COMPACTIONS, set(self._transport.shares)
        shares = self._transport.shares_of(tasks)
        history.due.update(self.checkpoints.overdue(shares) if self.checkpoints else ())
        if due := [share for share in shares if share in history.due]:
            history.due.difference_update(due)
            self.wait([share[0] for share in due])
            if not self.checkpoints:
                return history.compact(due, self._transport.buffers)
            losses = self.checkpoints.take(due)
            self.recover([(messages.Save([loss.index]), Reply(failures=[loss])) for loss in losses])
