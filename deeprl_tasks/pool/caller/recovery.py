"""What follows a failure, as ``on_failure`` says. It reads from top to bottom:

    recover             takes the replies in which tasks have not carried out their request
      _resume_threads   first resumes side by side the threads that were lost together
      retry             decides whether a request is sent again, and sends it
        _move           gives tasks a process each, if their worker asks for that
        _mend           raises; or mends the tasks of one worker:
          _resume       builds them anew, and replays them from their checkpoints
          _restart      builds anew those that did not come back, and ends their episodes as truncated

An error that is raised leaves requests under way. The pool's next call begins with ``clean_up``.
"""

from collections.abc import Collection
from itertools import count
from typing import Any

from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.notices import logger
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.builder import Builder
from deeprl_tasks.pool.caller.checkpoints import Checkpoints
from deeprl_tasks.pool.caller.dispatcher import Dispatcher
from deeprl_tasks.pool.caller.moving import A_PROCESS_EACH, move_apart
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.messages import Configure, Mismatch, Move, Play, Reply, Request, Reset, Step
from deeprl_tasks.pool.protocol.packed import pack_info
from deeprl_tasks.pool.transports.base import Finished
from deeprl_tasks.tasks.engine import End

#: How often something is tried whose failures may be chance, and for which no task is charged a restart.
ATTEMPTS = 4
_RESET_ADVICE = "Call reset() to go on; it replaces lost workers."


class Recovery:
    """Deals with the failures that its ``dispatcher`` meets."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._table, self._health = builder, builder.table, builder.table.health
        self._transport, self._settings = builder.transport, builder.transport.settings
        self.dispatcher = Dispatcher(builder.transport, builder.table)
        self.dispatcher.recover, self._checkpoints = self.recover, self.dispatcher.checkpoints
        self._asked_to_move: set[range] = set()
        #: The latest request of each task that `_resume_threads` has sent again.
        self._sent_again: dict[int, Request[Any]] = {}

    def recover(self, finished: Finished) -> None:
        """A rollout's failure is left to its stream, which calls ``retry`` when that rollout is due."""
        if self._checkpoints and self._settings.recipe.threads:
            self._resume_threads(self._checkpoints, finished)
        for request, reply in finished:
            if (reply.not_done or reply.failures) and type(request) is not Play:
                self.retry(request, reply)

    def _resume_threads(self, checkpoints: Checkpoints, finished: Finished) -> None:
        """Resume side by side the threads that were lost together. What fails is left for ``retry``.

        A request that is lost again is left too: taking the tasks one by one shows which is at fault.
        """
        transport, mode = self._transport, self._table.autoreset
        lost = {
            failure.index: (request, reply)
            for request, reply in finished
            for failure in reply.failures
            if failure.lost and request.repeatable and self._sent_again.get(failure.index) is not request
        }
        if len(lost) < 2 and all(reply.failures[0].was_running for _, reply in lost.values()):
            return
        self._health.damaged.update(lost)
        built = [task for task in lost if not self._builder.rebuild(transport.share_of(task), [task])]
        outcome = self._builder.resume([checkpoints.resume_request([task], mode) for task in built])
        for task in built:
            request, reply = lost[task]
            if mismatch := outcome.values.get(task):
                self._restart(transport.share_of(task), reply.failures, self._warn_of({task: mismatch}))
                reply.failures = []
            elif not (task in outcome.not_done or self._builder.reapply([task])):
                logger.warning("%s Resumed it where it was.", self._headline(reply.failures[0]))
                self._health.damaged.remove(task)
                self._sent_again[task] = request.among(reply.not_done)
                reply.failures, reply.not_done = [], set()
                transport.submit(self._sent_again[task])

    def retry(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Recover from the failures in one worker's reply, and send what is left of the request again."""
        original, share = request, self._transport.share_of(request.tasks[0])
        if reply.move:
            return self._move(request, share, reply.move)
        culprits: set[int] = set()
        unseeded: set[int] = set()
        for attempt in count(1):
            running = {failure.index for failure in reply.failures if failure.was_running}
            # A loss between tasks is most likely chance, but the request itself could be the cause.
            again = bool(running & culprits) if running else attempt >= ATTEMPTS
            culprits |= running
            rebuilt: set[int] = set()
            if reply.failures:
                harmed = request.moves or any(failure.lost for failure in reply.failures)
                # A call that itself kills its worker is not tried over and over; the caller gets its error.
                worth_it = request.moves or not running or bool(self._checkpoints and not again)
                repeats = harmed and request.repeatable and worth_it
                if harmed:
                    rebuilt = self._mend(request, share, reply, may_resume=not (again and repeats))
                if not repeats:
                    return self.dispatcher.answers[request.tasks[0]].add(
                        Reply(failures=reply.failures, not_done=reply.not_done)
                    )
            request = original.among(reply.not_done)
            if isinstance(request, Step):
                request = request.without(self._health.restarted)
            elif isinstance(original, Reset):
                # A task that had its reset and was then built anew needs it again.
                request = reset = original.among(reply.not_done | rebuilt)
                # A task keeps the seed that it was asked to play, unless that is what makes it fail.
                unseeded |= running if again else set()
                for task, seed in reset.seeds.items():
                    reset.seeds[task] = self._table.seeds.for_reset(task, None if task in unseeded else seed)
            if not request.tasks:
                return
            reply = self._transport.ask(request)
            self.dispatcher.accept(request, reply)
            if not reply.not_done:
                return

    def _move(self, request: Request[Any], share: range, move: Move) -> None:
        """The first of a worker's void requests moves the tasks. A rollout is sent again by its stream."""
        transport = self._transport
        if len(share) > 1 and share not in self._asked_to_move:
            self._asked_to_move.add(share)
            self._health.damaged.update(share)
            try:
                failure = move_apart(self._builder, share, move)
            finally:
                self.dispatcher.history.rearrange(transport.shares)
            if failure:
                advice = f"The tasks were moved apart because {move.reason}. Pass processes=num_workers."
                raise self._table.error(failure, f"{advice} {_RESET_ADVICE}")
            self._health.damaged.difference_update(share)
            if len(self._asked_to_move) == 1 and share not in transport.shares:
                logger.warning(A_PROCESS_EACH, move.reason, len(self._table.tasks))
        for _, part in () if isinstance(request, Play) else transport.split(request):
            transport.submit(part)

    def _mend(self, request: Request[Any], share: range, reply: Reply[Any], may_resume: bool) -> set[int]:
        """Make the tasks of an idle worker usable again, or raise. Returns those that started over."""
        health, failures = self._health, reply.failures
        failed = {failure.index for failure in failures}
        if self._settings.on_failure == "raise":
            if isinstance(request, Reset) and self._transport.is_alive(share) and failed <= health.suspect:
                health.suspect -= failed  # a reset has not cured them
                self.rebuild(failed, [share])
                return failed
            health.suspect |= failed
            raise self._table.error(failures[0], _RESET_ADVICE)
        if fatal := [failure for failure in failures if not failure.recoverable]:
            raise self._table.error(fatal[0], _RESET_ADVICE)
        is_lost = any(failure.lost for failure in failures)
        affected = set(share) if is_lost else reply.not_done | self._lost_with(share)
        hopeless = set() if may_resume else failed
        lost = hopeless | self._resume(share, affected - hopeless, hopeless)
        for failure in failures:
            if failure.index not in lost:
                logger.warning("%s Resumed it where it was.", self._headline(failure))
        return lost and self._restart(share, [failure for failure in failures if failure.index in lost], lost)

    def _resume(self, share: range, tasks: set[int], hopeless: set[int]) -> set[int]:
        """Bring ``tasks`` back to where they were, and never the ``hopeless``. Returns those that did not."""
        if not tasks or not self._checkpoints:
            return tasks
        for _ in range(ATTEMPTS):
            self._health.damaged.update(tasks, self._lost_with(share))
            if not (failures := self._builder.rebuild(share, sorted(tasks))):
                request = self._checkpoints.resume_request(sorted(tasks), self._table.autoreset)
                reply = self._transport.ask(request)
                mismatches = reply.values
                if not (failures := reply.failures or self._builder.reapply(tasks - mismatches.keys())):
                    break
            tasks = tasks | self._lost_with(share) - hopeless
        else:
            reason = f"{ATTEMPTS} attempts failed. {self._headline(failures[0])}"
            mismatches = dict.fromkeys(sorted(tasks), Mismatch(reason))
        self._health.damaged -= tasks - mismatches.keys()
        return self._warn_of(mismatches)

    def _warn_of(self, mismatches: dict[int, Mismatch]) -> set[int]:
        for task, mismatch in mismatches.items():
            logger.warning(
                "%s cannot be resumed, and is restarted: %s", self._table.title(task), mismatch.reason
            )
        return set(mismatches)

    def _restart(self, share: range, failures: list[Failure], tasks: set[int]) -> set[int]:
        """Returns ``tasks``, and any others that failures on the way have cost."""
        while True:
            self._health.damaged.update(tasks)
            for failure in failures:
                self._charge(failure, len(tasks) - 1)
            playing = list(filter(self._health.is_playing, sorted(tasks)))
            if not (failures := self._rebuild(share) or self._write_results(playing)):
                return tasks
            tasks = tasks | self._resume(share, self._lost_with(share) - tasks, tasks)

    def _charge(self, failure: Failure, bystanders: int) -> None:
        """A task is restarted up to ``max_restarts`` times between two of its finished episodes."""
        restarts, limit = self._health.restarts.pop(failure.index, 0), self._settings.max_restarts
        if restarts >= limit:
            failure.problem += (
                f"\nGiving up: it was restarted {restarts} times without finishing an episode "
                f"(max_restarts={limit})."
            )
            raise self._table.error(failure, _RESET_ADVICE)
        self._health.restarts[failure.index] = restarts + 1
        logger.warning(
            "%s Restarting it (%d of %d)%s.%s",
            self._headline(failure),
            restarts + 1,
            limit,
            f", and {bystanders} more in its worker" if bystanders else "",
            failure.trace and f"\n{failure.trace.rstrip()}",
        )

    def _rebuild(self, share: range) -> list[Failure]:
        """Build one worker's damaged tasks anew, with their lasting changes and with new seeds."""
        damaged = self._health.damaged
        damaged.update(self._lost_with(share))
        if not (tasks := [task for task in share if task in damaged]):
            return []
        for task in tasks:
            self._table.seeds.renew(task)
        if self._checkpoints:
            self._checkpoints.forget(tasks)
        changes = self.dispatcher.history.start_over(tasks)
        if not (failures := self._builder.rebuild(share, tasks) or self._builder.reapply(tasks, changes)):
            damaged.difference_update(tasks)
        return failures

    def _write_results(self, tasks: list[int]) -> list[Failure]:
        """Give rebuilt tasks their next step's result: a truncated episode, or the reset that was due."""
        table, dispatcher, buffers = self._table, self.dispatcher, self._transport.buffers
        if not (tasks and buffers):
            return []
        dispatcher.drop_results(tasks)
        same_step, resetting = table.autoreset is AutoresetMode.SAME_STEP, self._health.resetting
        if due := [task for task in tasks if same_step or task in resetting]:
            reset = table.reset_request(due, {}, {}, new_game=True)
            reply = self._transport.ask(reset)
            if reply.failures:
                return reply.failures
            dispatcher.record(reset, reply)
            dispatcher.held_episodes += reply.extra_episodes
        buffers.clear_results(tasks)
        for task in tasks:
            reset_info = table.reset_infos.get(task, b"")
            buffers.reset_infos.put(task, reset_info)
            buffers.infos.put(task, reset_info if task in resetting else pack_info({"restarted": True}))
            buffers.ends[task] = End.BEGAN if task in resetting else End.TRUNCATED | End.RESTARTED
        cut_short = [task for task in tasks if task not in resetting]
        for leaf, shown in enumerate(dispatcher.shown.columns if dispatcher.shown else ()):
            buffers.terminal_states[leaf][cut_short] = shown[cut_short]
            if not same_step:
                buffers.states[leaf][cut_short] = shown[cut_short]
        self._health.restarted.update(tasks)
        return []

    # What the scheduler asks for

    def write_results(self, rebuilt: set[int]) -> None:
        """Give rebuilt tasks the result of their next step, as the present mode of autoreset has it."""
        for share in self._transport.shares:
            tasks = rebuilt.intersection(share)
            if failures := self._write_results(sorted(tasks)):
                self._restart(share, failures, tasks | self._lost_with(share))

    def clean_up(self, may_rebuild: bool) -> None:
        """After an error or an interrupt, drop all that was under way. Lost tasks are rebuilt, or raise."""
        transport, table, dispatcher = self._transport, self._table, self.dispatcher
        if self._checkpoints:  # tasks may have carried out requests that were never recorded
            self._checkpoints.take_soon(transport.shares)
        dispatcher.drop_results(table.tasks)
        dispatcher.commanded, dispatcher.played = (), {}
        transport.abandon_requests()
        for share in filter(transport.is_alive, transport.shares):
            # The worker may have missed a change of autoreset. This also finds one that died unnoticed.
            transport.ask(Configure(share, {}, table.autoreset, table.autoreset))
        if may_rebuild:
            self.rebuild((), transport.shares)
        elif self._health.damaged or not all(map(transport.is_alive, transport.shares)):
            raise NotReady("The pool has lost tasks. Call reset(), which replaces them.")

    def rebuild(self, tasks: Collection[int], shares: list[range]) -> None:
        """Build ``tasks`` anew, and all of ``shares`` that are lost or damaged. They still need a reset."""
        self._health.damaged.update(tasks)
        for share in shares:
            self._table.raise_first(self._rebuild(share))

    def _lost_with(self, share: range) -> set[int]:
        return set() if self._transport.is_alive(share) else set(share)

    def _headline(self, failure: Failure) -> str:
        return failure.headline(self._table.name_of(failure.index))
