"""The worker: it holds some of a pool's tasks and answers requests, whichever transport brings them."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.layers import innermost
from deeprl_tasks.common.notices import holding_notices
from deeprl_tasks.monitor import sb3
from deeprl_tasks.pool.protocol import messages, pickling
from deeprl_tasks.pool.protocol.buffers import Buffers, state_of
from deeprl_tasks.pool.protocol.failures import GivenUp
from deeprl_tasks.pool.protocol.layout import Layout, space_like
from deeprl_tasks.pool.protocol.messages import QUIET, Reply, Request, Step
from deeprl_tasks.pool.protocol.output import Output, Send
from deeprl_tasks.pool.protocol.progress import IDLE, RUNNING, TICK, Progress, running
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.pool.protocol.timing import Time
from deeprl_tasks.pool.worker.batch import Batch
from deeprl_tasks.pool.worker.checkpoint import checkpoint_of
from deeprl_tasks.pool.worker.closing import close_in_turn
from deeprl_tasks.pool.worker.factory import TaskFactory
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.pool.worker.probation import Probation
from deeprl_tasks.pool.worker.replayer import Replayer
from deeprl_tasks.pool.worker.rollout.player import Player
from deeprl_tasks.pool.worker.staging import Staging
from deeprl_tasks.pool.worker.timer import Timer
from deeprl_tasks.tasks.recording import all_layers


@dataclass(frozen=True)
class Surroundings:
    """What a transport provides to a worker."""

    progress: Progress
    #: Gives the buffers of all the pool's tasks, from their layout and their number.
    open_buffers: Callable[[Layout, int], Buffers]
    #: Gives that many bytes of shared memory for a rollout's states.
    open_rollout: Callable[[int], Any] | None = None
    #: Gives a copy, which is free until it is written to, of a policy's weights in shared memory.
    open_weights: Callable[[range], Any] | None = None
    #: False in the caller's process, where the worker leaves torch's generator and the modules alone.
    own_process: bool = True
    #: False if the caller cannot see the buffers, so that replies must carry the rows.
    shares_memory: bool = True
    #: Takes a log record or a print to the caller, which looks for them when it gets a reply.
    send_output: Send = lambda output: None
    #: The descriptor of the file with the recipe's large arrays, if there is one.
    array_file: int = -1
    #: Tells the guardian that the worker is closing its tasks, and may need that many seconds more.
    ask_for_time: Callable[[float], None] = lambda seconds: None


class ProcessWrapper:
    """One worker of a pool. ``STEP``, ``RESET``, ``EXIT`` and ``SPECS`` are its main commands."""

    STEP, RESET, EXIT, SPECS = range(4)

    _batch: Batch

    def __init__(self, surroundings: Surroundings, recipe: TaskRecipe | None = None) -> None:
        self._surroundings = surroundings
        self.factory = TaskFactory(
            recipe, surroundings.own_process, surroundings.array_file, self._send_output
        )
        self._progress = surroundings.progress
        self._tasks: dict[int, PooledTask] = {}
        self._autoreset = AutoresetMode.SAME_STEP
        #: The buffers of the whole pool, or None before `Attach`.
        self._pool_buffers: Buffers | None = None
        #: This worker's rows. Before `Attach`, these are private arrays that take states of any form.
        self._buffers = Buffers(Layout(spaces.Space()), 0)
        self._sends_rows = False
        self._has_batch = False
        #: Holds the tasks of a load, from `Stage` to `Commit`.
        self._staging: Staging | None = None
        self._player = Player(surroundings.own_process, surroundings.open_rollout, surroundings.open_weights)
        self._reply: Reply[Any] = Reply()
        self._probation = Probation()
        #: This request's rows for Stable-Baselines3's monitors: each one's task, and what writes it.
        self._monitor_rows: list[tuple[int, Callable[[], None]]] = []
        #: None unless the pool is being profiled.
        self._timer: Timer | None = None

    def handle(self, request: Request[Any]) -> Reply[Any]:
        """Carry out one request."""
        self._progress[TICK] += 1
        if self._timer:
            self._timer.begin(request, self._batch if self._has_batch else None)
        try:
            if type(request) is Step and self._progress[TICK] < self._probation.due:
                reply = self._take_step(request)
            elif (self._has_batch and not request.builds) or isinstance(request, messages.Stage):
                reply = self._probation.handle(request, self._batch, self._take)
            else:
                reply = self._take(request)
            if self._monitor_rows:
                reply = self._write_monitor_rows(request, reply)
            self._progress[RUNNING] = IDLE
        except GivenUp:
            reply, self._monitor_rows = Reply(), []
        finally:
            if self._timer:
                self._timer.end()
        return reply

    def _write_monitor_rows(self, request: Request[Any], reply: Reply[Any]) -> Reply[Any]:
        """Leave out the rows of a replay, and those of the tasks that have not carried out ``request``."""
        rows, self._monitor_rows = self._monitor_rows, []
        reply = Reply() if reply is QUIET else reply
        for task, write in () if isinstance(request, messages.Stage | messages.Resume) else rows:
            if task not in reply.not_done:
                with running(self._progress, reply, task, "writing its Monitor's file"):
                    write()
        return reply

    def _take(self, request: Request[Any]) -> Reply[Any]:
        return self._take_step(request) if type(request) is Step else self._take_command(request)

    def _take_step(self, step: Step) -> Reply[None]:
        batch = self._batch
        rows = None if type(step.tasks) is range else batch.rows(step.tasks)
        batch.engine.step(rows, step.actions)
        if self._sends_rows or batch.out.has_long_value:
            batch.out.has_long_value = False
            self._send_rows(batch.out.reply, batch.out.tasks if rows is None else step.tasks, after_step=True)
        return QUIET if batch.out.unsent is None else batch.out.take_reply()

    def _take_command(self, request: Request[Any]) -> Reply[Any]:
        # In the caller's process, notices can go straight to its log.
        holding: AbstractContextManager[list[str]]
        holding = holding_notices() if self._surroundings.own_process else nullcontext([])
        self.factory.watch.has_just_built = False
        if self._has_batch:
            self._batch.out.unsent = None  # an interrupt may have left part of a step's reply
        with holding as notices:
            reply = self._reply = Reply(notices=notices)
            self._carry_out(request)
        if self._has_batch:
            reply.add(self._batch.out.take_reply())
            if self._sends_rows and request.changes_states:
                self._send_rows(reply, [task for task in request.tasks if self._tasks[task].started])
        return reply

    def _carry_out(self, request: Request[Any]) -> None:
        match request:
            case messages.Build():
                self._build(request)
            case messages.Attach():
                self._attach(request)
            case messages.Reset():
                self._reset(request)
            case messages.Access():
                self._batch.access(request)
            case messages.Reapply():
                for task, changes in request.changes.items():
                    for change in changes:
                        self._batch.access(messages.Access([task], change))
            case messages.Configure():
                self._autoreset = request.autoreset
                if self._has_batch:
                    self._batch.configure(request)
            case messages.Reseed():
                self._batch.reseed(request)
            case messages.Paths():
                self._reply.values = {task: self._batch.path(task) for task in request.tasks}
            case Time(start=True):
                self._timer = self._timer or Timer(self.factory.recipe.threads)
            case Time() if self._timer:
                self._reply.values[request.tasks[0]], self._timer = self._timer.stop(), None
            case messages.Save():
                self._save(request)
            case messages.Stage():
                self._stage(request)
            case messages.Commit():
                self._commit([task for task in request.tasks if request.accepted[task]])
            case messages.Resume():
                self._resume(request)
            case messages.Play():
                self._player.play(self._batch, request, self._pool_buffers or self._buffers)
            case messages.Act():
                self._player.act(self._batch, request)
            case messages.Exit():
                self._exit()

    def _send_output(self, output: Output) -> None:
        self._surroundings.send_output(output)
        if self._has_batch and threading.current_thread() is threading.main_thread():
            _ = self._batch.out.reply  # so that a step under way is answered with a message

    def _build(self, request: messages.Build) -> None:
        self._end_batch()
        for task in request.tasks:
            if task in self._tasks:
                self._discard(self._tasks.pop(task))
            with self._running(task, "the worker's initializer"):
                self.factory.prepare(request)
            if not self._reply.failures:
                with self._running(task, "its constructor"):
                    pooled = self._tasks[task] = self._new_task(task, request.seeds[task], request.appends)
                    self._reply.values[task] = pickling.dump_code(pooled.specs(self.factory.watch.conflict))
            if self._reply.failures:
                return
        if self._pool_buffers is None and len(self._buffers.rewards) != len(self._tasks):
            self._buffers = Buffers(self._buffers.layout, len(self._tasks))
        self._probation.begin(self.factory.watch, request.may_move)
        self._start_batch()

    def _new_task(self, task: int, seed: int, appends: bool) -> PooledTask:
        pooled = self.factory.build(task, seed, appends)
        pooled.monitor_files = sb3.hold_rows(
            all_layers(pooled.task), lambda write: self._monitor_rows.append((task, write))
        )
        return pooled

    def _attach(self, request: messages.Attach) -> None:
        self._end_batch()
        first, private, surroundings = request.tasks[0], self._buffers, self._surroundings
        with self._running(first, "starting its batch"):
            layout = pickling.load(request.layout)
            self._pool_buffers = surroundings.open_buffers(layout, request.count)
            self._buffers = self._pool_buffers.view(range(first, request.tasks[-1] + 1))
            has_loose = surroundings.own_process and any(leaf.loose for leaf in layout.leaves)
            self._sends_rows = has_loose or not surroundings.shares_memory
            self._autoreset = request.autoreset
        if not self._reply.failures:
            self._copy_positions(private, request.tasks, request.tasks)
            self._start_batch()

    def _reset(self, request: messages.Reset) -> None:
        self._batch.reset(request)
        if self._pool_buffers is None:
            for task in request.without(self._batch.out.reply.not_done).tasks[:1]:
                state = state_of(self._buffers.layout, self._buffers.states, self._batch.row_of[task])
                self._reply.values[task] = space_like(state)

    def _save(self, request: messages.Save) -> None:
        rows = self._batch.rows(request.tasks)
        self._batch.engine.save(rows)
        for task, row in zip(request.tasks, rows, strict=True):
            with self._running(task, "saving its state"), self._tasks[task].generators.in_use:
                self._reply.values[task] = checkpoint_of(self._tasks[task], self._buffers, row)

    def _stage(self, request: messages.Stage) -> None:
        def build(task: int, seed: int) -> PooledTask:
            self._refuse_neighbour()
            return self._new_task(task, seed, bool(self._tasks[task].monitor_files))

        self._commit([])
        self._staging = Staging(self._batch, request, build)
        if self._staging.new_tasks and not request.use_present:
            with self._running(request.tasks[0], "its constructor"):
                self._refuse_neighbour()

    def _commit(self, accepted: Sequence[int]) -> None:
        staging, self._staging = self._staging, None
        if staging is None:
            return
        staging.overwrite(accepted)
        order, wanted = [pooled.index for pooled in staging.new_tasks], set(accepted)
        replaced = [task for task in order if task in wanted]
        if replaced:
            self._end_batch()
        for new in staging.new_tasks:
            if new is not (present := self._tasks[new.index]):
                self._tasks[new.index], unused = (new, present) if new.index in wanted else (present, new)
                if innermost(new.task) is not innermost(present.task):  # a `task_fn` may give one env again
                    self._discard(unused)
        if replaced and staging.replayer:
            self._copy_positions(staging.replayer.buffers, order, replaced)
            self._start_batch()

    def _refuse_neighbour(self) -> None:
        """A task that must be alone is not loaded beside its old self. The caller then tries a new worker."""
        if len(self._tasks) == 1 and self._has_process_to_itself():
            watch = self.factory.watch
            watch.look(counts=watch.has_unknown_code)
            if watch.conflict:
                raise RuntimeError(f"Two of these cannot share a process, because {watch.conflict}.")

    def _has_process_to_itself(self) -> bool:
        return self._surroundings.own_process and not self.factory.recipe.threads

    def _resume(self, request: messages.Resume) -> None:
        with self._batch.opened(request.tasks) as opened:
            replayer = Replayer([pooled for _, pooled in opened], self._buffers.layout, self._progress)
            replayer.restore(request.saved)
            replayer.catch_up(request, self.factory.recipe.kernels and not self.factory.recipe.check_finite)
            self._reply.values = replayer.mismatches
            self._copy_positions(replayer.buffers, request.tasks, request.without(replayer.mismatches).tasks)

    def _exit(self) -> None:
        self._commit([])
        self._has_batch, self._timer = False, None
        # The log's handler keeps this object to the very end, when ale-py would report the tasks as leaked.
        vars(self).pop("_batch", None)
        if self._tasks and self._has_process_to_itself():
            limit = self.factory.recipe.close_timeout or math.inf
            ask_for_time = self._surroundings.ask_for_time
            close_in_turn(deque(self._tasks), self._close, self._progress, limit, ask_for_time)
        for task in list(self._tasks):
            self._close(task)

    def _close(self, task: int) -> None:
        with self._running(task, "close"):
            self._tasks.pop(task).task.close()

    def _start_batch(self) -> None:
        """Give the tasks, which have changed, a new engine."""
        tasks, recipe = [self._tasks[task] for task in sorted(self._tasks)], self.factory.recipe
        if len(tasks) != len(self._buffers.rewards) or not tasks:
            return  # an earlier constructor failed, and the caller has yet to ask for that task again
        with self._running(tasks[0].index, "starting its batch"):
            kernels = recipe.kernels and self._pool_buffers is not None
            self._batch = Batch(
                tasks, self._buffers, self._progress, self._autoreset, kernels, recipe.check_finite
            )
            self._has_batch = True

    def _end_batch(self) -> None:
        if self._has_batch:
            self._batch.engine.save(range(len(self._batch.tasks)))
            self._reply.add(self._batch.out.take_reply())
            self._has_batch = False

    def _copy_positions(self, source: Buffers, order: Sequence[int], tasks: Iterable[int]) -> None:
        """Bring the rows of ``tasks`` over from ``source``, whose rows are for the tasks in ``order``."""
        first, source_rows = min(self._tasks), {task: row for row, task in enumerate(order)}
        for task in tasks:
            if self._tasks[task].started:
                with self._running(task, "reset"):
                    self._buffers.copy_position(task - first, source, source_rows[task])

    def _send_rows(self, reply: Reply[Any], tasks: Sequence[int], after_step: bool = False) -> None:
        if self._pool_buffers is not None:
            reply.rows = self._pool_buffers.get_rows(
                list(tasks), after_step, self._surroundings.shares_memory
            )

    def _running(self, task: int, activity: str) -> AbstractContextManager[None]:
        return running(self._progress, self._reply, task, activity)

    def _discard(self, pooled: PooledTask) -> None:
        self._progress[RUNNING] = pooled.index
        self._progress[TICK] += 1
        self.factory.discard(pooled, len(self._buffers.rewards))
