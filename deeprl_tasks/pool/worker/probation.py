"""Tasks earn the right to share a process. Until then, all that they do can be done again elsewhere.

the first requests    are logged, and followed by a look. If the tasks have disturbed each other, the
                      request is void: the reply is a `Move`, with the log up to the last clean look.
                      If they mostly wait, the next request is void.
later ones            get a look now and then. A conflict can then only be reported.
"""

import copy
import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.pool.protocol import messages, pickling
from deeprl_tasks.pool.protocol.buffers import state_of
from deeprl_tasks.pool.protocol.messages import QUIET, Move, Reply, Request, SavedTask, Step, Steps
from deeprl_tasks.pool.protocol.progress import TICK
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.sharing import SharingWatch

#: Probation lasts this many steps. It ends after the fewest if there is nothing to see, or looks are slow.
_MOST_STEPS, _FEWEST_STEPS, _LOOK_SECONDS = 200, 12, 0.1
_MOST_BYTES = 16 * 2**20
#: Later looks take this part of the time.
_LOOK_SHARE = 0.002
#: A task waits if it has slept through most of this many calls in a row, or of one this long.
_WAITING_CALLS, _WAITING_SECONDS = 8, 0.02
_CAN_BE_VOID = Step | messages.Reset | messages.Access | messages.Play | messages.Stage
_WAITING = "they mostly wait"


class Probation:
    """Takes the requests of one worker for which a look is ``due``, and all that are not steps."""

    def __init__(self) -> None:
        #: The tick from which on a step needs a look.
        self.due: float = 0
        self._last_look = 0, time.monotonic()
        self._is_open = self._is_reported = False
        self._payload_bytes = self._requests = 0
        self._move: Move | None = None
        self._saved: dict[int, SavedTask] = {}
        self._staged: dict[int, SavedTask] = {}
        self._log: list[Request[Any]] = []
        self._checksums: Counter[int] = Counter()
        self._calls: Counter[int] = Counter()
        self._waits: dict[int, int] = {}

    def begin(self, watch: SharingWatch, may_move: bool) -> None:
        """After a build. What the constructors showed has gone to the caller with the tasks' specs."""
        self._watch, self._is_open, self._is_reported, self.due = watch, may_move, bool(watch.conflict), 0

    def handle(self, request: Request[Any], batch: Batch, answer: Callable[[Any], Reply[Any]]) -> Reply[Any]:
        self._batch = batch
        if isinstance(request, Step) and type(request.tasks) is range:  # any range stands for all
            request = Step(range(batch.out.tasks[0], batch.out.tasks[-1] + 1), request.actions)
        if isinstance(request, messages.Stay):
            self._move = None
        if self._move and isinstance(request, _CAN_BE_VOID):
            return Reply(not_done=set(request.tasks), move=self._move)
        if self._is_open and (len(batch.tasks) == 1 or isinstance(request, messages.Exit)):
            self._close()
        if self._is_open:
            return self._try(request, answer)
        is_due = batch.progress[TICK] >= self.due or isinstance(request, messages.Exit)
        notices = self._look_late() if is_due and not self._move else []
        reply = answer(request)
        if notices:
            reply = Reply() if reply is QUIET else reply
            reply.notices += notices
        return reply

    def _observe(self, task: int, is_step: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make one of a task's steps or resets."""
        sleeps, wall, busy = _sleeps(), time.perf_counter(), time.process_time()
        result = function(*arguments)
        wall, busy = time.perf_counter() - wall, time.process_time() - busy
        # On a crowded machine wall time exceeds CPU time too, but then the process does not go to sleep.
        waited = busy < wall / 2 and _sleeps() > sleeps
        calls = _WAITING_CALLS if wall - busy > _WAITING_SECONDS else 1
        if waited or is_step:
            self._waits[task] = self._waits.get(task, 0) + calls if waited else 0
        self._calls[task] += is_step
        # One task goes first, since what several write could cancel out.
        if task == self._batch.tasks[0].index and self._watch.has_unknown_code:
            self._watch.look()
        if self._is_over(self._calls[task]):
            self._batch.observe(None)  # in the middle of a long rollout
        return result

    def _try(self, request: Request[Any], answer: Callable[[Any], Reply[Any]]) -> Reply[Any]:
        batch, watch = self._batch, self._watch
        if not isinstance(request, _CAN_BE_VOID):
            self._note(request, reply := answer(request))
            return reply
        started = [pooled.index for pooled in batch.tasks if pooled.started]
        states = [column.copy() for column in batch.buffers.states]
        if self._is_waiting():
            return self._void(request, _WAITING, started, states)
        is_first_reset = not started and isinstance(request, messages.Reset)
        batch.observe(self._observe)
        reply = answer(request)
        batch.observe(None)
        self._requests += 1
        # A first reset is where most tasks load their simulator.
        if watch.has_unknown_code and (is_first_reset or self._requests.bit_count() == 1):
            watch.look_anew(pooled.task for pooled in batch.tasks)
        elif watch.has_unknown_code:
            watch.look()
        # A first reset can be given up at no risk, even by tasks that never do the same thing twice.
        if watch.conflict or (is_first_reset and self._is_waiting()):
            return self._void(request, watch.conflict or _WAITING, started, states)
        self._note(request, reply)
        return reply

    def _note(self, request: Request[Any], reply: Reply[Any]) -> None:
        steps = max([len(self._log), *self._calls.values()])
        if (reply.not_done and request.moves) or (self._is_over(steps) and not self._is_waiting()):
            return self._close()
        request = request.without(reply.not_done)
        tasks = request.tasks
        match request:
            case Step():
                self._log.append(Steps(list(tasks), [copy.deepcopy(request.actions)]))
                self._add_rewards(tasks, self._batch.buffers.rewards[None, self._batch.rows(tasks)])
            case messages.Play():
                self._log.append(Steps(list(tasks), reply.values[tasks[0]].actions))
                self._add_rewards(tasks, reply.values[tasks[0]].rewards)
            case messages.Reset():
                self._log += [
                    request,
                    messages.Expect(tasks, self._states_of(tasks, self._batch.buffers.states)),
                ]
            case messages.Stage():
                self._staged = request.saved
            case messages.Commit():
                loaded = {task for task in tasks if request.accepted[task]}
                self._saved |= {task: self._staged[task] for task in loaded}
                self._log = messages.requests_among(self._log, set(self._batch.row_of) - loaded)
                self._checksums = Counter(
                    {task: bits for task, bits in self._checksums.items() if task not in loaded}
                )
            case messages.Access() if request.is_history:
                self._log += [] if request.operation.is_filming else [request]
                self._payload_bytes += len(request.operation.payload)
            case _ if request.is_history:
                self._log.append(request)

    def _add_rewards(self, tasks: Any, rewards: Any) -> None:
        sums = np.ascontiguousarray(rewards).view(np.uint64).sum(0)
        self._checksums.update(dict(zip(tasks, sums.tolist(), strict=True)))

    def _void(self, request: Request[Any], reason: str, started: list[int], states: list[Any]) -> Reply[Any]:
        batch = self._batch
        modes = (each.autoreset_before for each in self._log if isinstance(each, messages.Configure))
        mode: AutoresetMode = next(modes, batch.out.mode)
        born = {
            each.index: SavedTask(pickling.dump_data({"born": each.born}), [], []) for each in batch.tasks
        }
        shown = self._states_of(started, states)
        expected = {task: (shown[task], self._checksums[task] % 2**64) for task in started}
        resume = messages.Resume(list(born), born | self._saved, self._log, mode, expected)
        self._move = Move(reason, resume, is_needed=reason != _WAITING)
        self._close()
        return Reply(not_done=set(request.tasks), move=self._move)

    def _states_of(self, tasks: Any, columns: list[Any]) -> dict[int, Any]:
        return {
            task: state_of(self._batch.buffers.layout, columns, self._batch.row_of[task]) for task in tasks
        }

    def _is_waiting(self) -> bool:
        """One task is not enough, since the first often loads something for all."""
        return sum(calls >= _WAITING_CALLS for calls in self._waits.values()) > 1

    def _is_over(self, steps: int) -> bool:
        looks_on = self._watch.has_unknown_code and self._watch.seconds < _LOOK_SECONDS
        return steps >= (_MOST_STEPS if looks_on else _FEWEST_STEPS) or self._payload_bytes > _MOST_BYTES

    def _close(self) -> None:
        self._is_open, self._log, self._saved, self._staged = False, [], {}, {}

    def _look_late(self) -> list[str]:
        watch, tick, (last_tick, last_time) = self._watch, self._batch.progress[TICK], self._last_look
        before, self.due = watch.seconds, math.inf
        if self._is_reported or len(self._batch.tasks) == 1 or not watch.has_unknown_code:
            return []
        watch.look_anew(pooled.task for pooled in self._batch.tasks)
        if watch.conflict:
            self._is_reported = True
            return [
                f"Tasks that share a process may have disturbed each other, because {watch.conflict}. "
                "Pass processes=num_workers to give each its own."
            ]
        self._last_look = tick, (now := time.monotonic())
        spacing = (watch.seconds - before) / _LOOK_SHARE / max(now - last_time, 1e-6)
        self.due = tick + (tick - last_tick) * min(spacing, 4)
        return []


def _sleeps() -> int:
    """How often this process has given up the processor of its own accord."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().num_ctx_switches().voluntary
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
