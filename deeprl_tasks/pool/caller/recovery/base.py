"""The layer between the scheduler and the transport, through which every request to the tasks goes.

Above it, a request either succeeds or raises. It records what the tasks have carried out, keeps the replies
to steps until they are delivered, and deals with failures. This class raises them; its subclasses restart
or resume the tasks, and the request is then sent again.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, TypeVar

from numpy.typing import NDArray

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.recovery.history import ActionHistory
from deeprl_tasks.pool.caller.startup import Builder
from deeprl_tasks.pool.caller.task_table import TaskTable
from deeprl_tasks.pool.protocol import messages
from deeprl_tasks.pool.protocol.buffers import Columns
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import QUIET, Reply, Request, SavedTask, Step

#: How often something is tried whose failures may be chance, and for which no task is charged a restart.
ATTEMPTS = 4
RESET_ADVICE = "Call reset() to go on; it replaces lost workers."
_REQUESTS_BETWEEN_REVIEWS = 256

T = TypeVar("T")


class Recovery:
    """Carries out requests with ``on_failure="raise"``. ``is_playing`` says if a task is in an episode."""

    #: Whether a failed task goes on from where it was.
    _resumes = False

    def __init__(
        self, table: TaskTable, builder: Builder, is_playing: Callable[[int], bool], max_restarts: int
    ) -> None:
        self._transport = transport = builder.transport
        self._table, self._builder, self._is_playing = table, builder, is_playing
        self._max_restarts = max_restarts
        self._all_tasks = table.tasks
        self._history = ActionHistory(transport.shares, table.specs[0].action_space)
        #: Tasks that were restarted. The result of their next step is in the buffers already.
        self.restarted: set[int] = set()
        #: The replies to steps that have not been delivered, and to the command that is under way.
        self._step_replies: Reply[Any] | None = None
        self._answer: Reply[Any] = Reply()
        #: Each worker's reply to its rollout, until it is taken from here. Its failures await `retry`.
        self.played: dict[range, Reply[Any]] = {}
        #: Tasks that must be rebuilt before anything else is asked of them.
        self._damaged: set[int] = set()
        #: Tasks whose failure was raised. One gets rebuilt if a reset alone does not cure it.
        self._suspects: set[int] = set()
        self._until_review = _REQUESTS_BETWEEN_REVIEWS
        #: The tasks of the latest command, for `review`. That may restart them, so the scheduler calls it
        #: only when it has noted what the command changed.
        self.unreviewed: Sequence[int] = ()
        #: The tasks that were built anew during the present attempt at a request.
        self._rebuilt: set[int] = set()
        #: The shares of the workers whose logs are due to be folded.
        self._due: set[range] = set()

    # Steps

    def submit(self, step: Step) -> None:
        self._until_review -= 1
        if self._until_review <= 0 or self._due:
            self.review(step.tasks)
        self._transport.submit(step.without(self.restarted) if self.restarted else step)

    def wait(self, tasks: Sequence[int]) -> None:
        """Take in replies until the workers of these tasks are idle."""
        transport = self._transport
        while transport.in_flight and (tasks is self._all_tasks or transport.is_busy(tasks)):
            self.collect(True)

    def collect(self, block: bool) -> None:
        """Take in the replies that have come; with ``block``, wait for at least one."""
        finished = self._transport.collect(block)
        for request, reply in finished:
            if reply is QUIET:
                self._record(request)
            else:
                self._accept(request, reply)
        # Only now, so that a task which is resumed has all its finished steps on record.
        for request, reply in finished:
            if reply.not_done and type(request) is not messages.Play:
                self.retry(request, reply)

    def deliver(self, tasks: Sequence[int]) -> Reply[Any] | None:
        """Note that the caller gets the results of these tasks' step, and return its reply if it has one."""
        reply = self._step_replies
        if reply is not None and len(tasks) < len(self._all_tasks):
            part = reply.extract(set(tasks))
            self._step_replies = reply if reply.infos or reply.reset_infos or reply.extra_episodes else None
            return part
        self._step_replies = None
        return reply

    # Other requests

    def start(self, request: Request[Any]) -> None:
        """Send a command and return. The next command must be ``ask(request, started=True)``."""
        self._answer = Reply()
        self._transport.submit(request)

    def ask(self, request: Request[T], started: bool = False) -> Reply[T]:
        """Carry out a command. The reply has the failures that leave the pool as it is."""
        if not started:
            self.wait(request.tasks)
            self._answer = Reply()
        answer = self._answer
        try:
            if not started:
                self._transport.submit(request)
            self.wait(request.tasks)
        except BaseException:
            if isinstance(request, messages.Access) and request.operation.lasting:
                # The history cannot tell whether the others have made the change.
                self._damaged.update(set(request.tasks) - answer.values.keys())
            raise
        if isinstance(request, messages.Reset | messages.Access | messages.Configure):
            self._until_review -= 1
            self.unreviewed = request.tasks
        return answer

    def save(self, tasks: Sequence[int]) -> Reply[SavedTask]:
        """All that brings these tasks back to where they are."""
        reply = self.ask(messages.Save(tasks))
        saved: Reply[SavedTask] = Reply(failures=reply.failures)
        for share, part in self._transport.split(messages.Save(list(reply.values))):
            checkpoints = {task: reply.values[task] for task in part.tasks}
            saved.values |= self._history.up_to_now(share, checkpoints, self._transport.buffers)
        return saved

    def lasting_changes(self, tasks: Sequence[int]) -> dict[int, list[messages.Operation]]:
        changes: dict[int, list[messages.Operation]] = {}
        for share, part in self._transport.split(messages.Save(tasks)):
            saved = self._history.up_to_now(share, dict.fromkeys(part.tasks, b""), None)
            changes |= {task: each.changes for task, each in saved.items()}
        return changes

    def review(self, tasks: Sequence[int]) -> None:
        """Fold the logs of these tasks' workers, if it is time."""
        self.unreviewed = ()
        if self._until_review <= 0:
            self._until_review, self._due = _REQUESTS_BETWEEN_REVIEWS, set(self._transport.shares)
        if due := [share for share in self._transport.shares_of(tasks) if share in self._due]:
            self._due.difference_update(due)
            self.wait([share[0] for share in due])
            self._shorten_logs(due)

    def adopt(self, saved: dict[int, SavedTask]) -> None:
        """Take ``saved`` as the past of these tasks, which a load has just replaced."""
        for share, part in self._transport.split(messages.Save(list(saved))):
            self._history.replace(share, {task: saved[task] for task in part.tasks})
        self._forget_results(saved)
        self._damaged.difference_update(saved)

    # These matter only where tasks are restarted, for which the states that the caller got last are kept.

    def attached(self) -> None:
        """Called when the pool has got its buffers."""

    def release(self) -> None:
        """Called when the pool closes, to let go of the buffers."""

    def show(self, tasks: Sequence[int]) -> None:
        """Note that the caller gets these tasks' states."""

    def note_ends(self, tasks: NDArray[Any], lengths: NDArray[Any]) -> None:
        """Note that the caller gets these tasks' ends. A length of 0 means that no episode ended."""

    def last_seen(self) -> Columns:
        """The states that the caller got last."""
        return self._transport.buffers.states if self._transport.buffers else []

    def renew_restart_results(self, tasks: list[int]) -> None:
        """Give restarted tasks the waiting result that fits a new setting of autoreset."""

    # Getting back to a known state

    def settle(self, mend: bool) -> None:
        """After an error or an interrupt, drop all that was under way. Lost tasks need ``mend``, or raise."""
        transport, table = self._transport, self._table
        self._forget_results(table.tasks)
        self.unreviewed = ()
        self.played.clear()
        transport.abandon_requests()
        for share in transport.shares:
            if transport.is_alive(share):
                # The worker may have missed a change of autoreset. This also finds one that died unnoticed.
                transport.ask(messages.Configure(share, {}, table.autoreset, table.autoreset))
        if mend:
            self.rebuild(())
        elif self._damaged or not all(map(transport.is_alive, transport.shares)):
            raise NotReady("The pool has lost tasks. Call reset(), which replaces them.")

    def distrust(self, tasks: Collection[int]) -> None:
        """Have these tasks rebuilt before their next use, unless ``adopt`` is called first."""
        self._damaged.update(tasks)

    def trust(self, tasks: Collection[int]) -> None:
        self._damaged.difference_update(tasks)

    def rebuild(self, tasks: Collection[int]) -> None:
        """Build ``tasks`` anew, and all that are lost or damaged. They still need a reset."""
        self._damaged.update(tasks)
        for share in self._transport.shares:
            self._table.raise_first(self._rebuild(share))

    def _rebuild(self, share: range) -> list[Failure]:
        """Build one worker's damaged tasks anew, with their lasting changes and with new seeds."""
        self._damaged.update(self._lost_with(share))
        tasks = [task for task in share if task in self._damaged]
        if not tasks:
            return []
        for task in tasks:
            self._table.seeds.renew(task)
        self._rebuilt.update(tasks)
        changes = self._start_over(share, tasks)
        failures = self._builder.rebuild(share, tasks) or self._builder.reapply(changes)
        if not failures:
            self._damaged.difference_update(tasks)
        return failures

    def _lost_with(self, share: range) -> set[int]:
        return set() if self._transport.is_alive(share) else set(share)

    # Replies

    def _accept(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Take in the part of one worker's reply that succeeded."""
        reply.extract(reply.not_done)
        self._table.reset_infos.update(reply.reset_infos)
        done = request.without(reply.not_done)
        if isinstance(request, messages.Play):
            done = messages.Steps(done.tasks, reply.values[done.tasks[0]].actions if done.tasks else [])
            self._until_review -= len(done.actions)
        if done.tasks:
            self._record(done, reply)
        success = Reply(reply.values, reply.infos, reply.reset_infos, reply.extra_episodes)
        if isinstance(request, Step):
            self._hold(success)
        elif isinstance(request, messages.Play):
            self.played[self._transport.share_of(request.tasks[0])] = reply
        else:
            self._answer.add(success)

    def _hold(self, reply: Reply[Any]) -> None:
        if self._step_replies is None:
            self._step_replies = reply
        else:
            self._step_replies.add(reply)

    def _record(self, request: Request[Any], reply: Reply[Any] = QUIET) -> None:
        """Note a request that all its tasks have carried out."""
        if type(request) is Step and request.tasks is self._all_tasks:
            return self._history.full_steps.append(request.actions)
        if isinstance(request, messages.Reset):
            self._table.note_reset(request)
            self._suspects.difference_update(request.tasks)
            self._forget_results(request.tasks)
        if isinstance(request, messages.Access) and request.operation.is_filming:
            self._table.filming.update(dict.fromkeys(request.tasks, request.operation))
        elif request.is_history:
            self._history.add(self._transport.share_of(request.tasks[0]), request)

    def _forget_results(self, tasks: Collection[int]) -> None:
        self.restarted.difference_update(tasks)
        if self._step_replies is not None:
            self._step_replies.extract(set(tasks))

    def retry(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Recover from the failures in one worker's reply, and send what is left of the request again."""
        original = request
        culprits: set[int] = set()
        unseeded: set[int] = set()
        for attempt in count(1):
            self._rebuilt.clear()
            running = {failure.index for failure in reply.failures if failure.was_running}
            # A loss between tasks is most likely chance, but the request itself could be the cause.
            again = bool(running & culprits) if running else attempt >= ATTEMPTS
            culprits |= running
            if reply.failures and not self._may_repeat(request, reply, running, again):
                self._answer.add(Reply(failures=reply.failures, not_done=reply.not_done))
                return
            # A task that had its reset and was then built anew needs it again.
            lost_resets = self._rebuilt if isinstance(request, messages.Reset) else set()
            request = original.among(reply.not_done | lost_resets)
            if isinstance(request, Step):
                request = request.without(self.restarted)
            elif isinstance(request, messages.Reset):
                # A task keeps the seed that it was asked to play, unless that is what makes it fail.
                unseeded |= running if again else set()
                for task, seed in request.seeds.items():
                    given = None if task in unseeded else seed
                    request.seeds[task] = self._table.seeds.for_reset(task, given)
            if not request.tasks:
                return
            reply = self._transport.ask(request)
            self._accept(request, reply)
            if not reply.not_done:
                return

    def _may_repeat(self, request: Request[Any], reply: Reply[Any], running: set[int], again: bool) -> bool:
        """Recover the tasks that need it, and say whether to send the request again."""
        share = self._transport.share_of(request.tasks[0])
        lost = any(failure.lost for failure in reply.failures)
        if not (lost or request.moves):
            return False
        # A call that itself kills its worker is not tried over and over; the caller gets its error.
        repeat = request.repeatable and (request.moves or not running or (self._resumes and not again))
        affected = set(share) if lost else reply.not_done | self._lost_with(share)
        self._recover(request, share, reply.failures, affected, may_resume=not (again and repeat))
        return repeat

    # What the subclasses change

    def _recover(
        self,
        request: Request[Any],
        share: range,
        failures: list[Failure],
        affected: set[int],
        may_resume: bool,
    ) -> None:
        """Make the ``affected`` tasks of an idle worker usable again, or raise."""
        tasks = {failure.index for failure in failures}
        if (
            isinstance(request, messages.Reset)
            and self._transport.is_alive(share)
            and tasks <= self._suspects
        ):
            self._suspects -= tasks
            self._damaged |= tasks
            return self._table.raise_first(self._rebuild(share))
        self._suspects |= tasks
        raise self._table.error(failures[0], RESET_ADVICE)

    def _shorten_logs(self, shares: list[range]) -> None:
        self._history.fold(shares, self._transport.buffers)

    def _start_over(self, share: range, tasks: list[int]) -> dict[int, list[messages.Operation]]:
        return self._history.start_over(share, tasks)
