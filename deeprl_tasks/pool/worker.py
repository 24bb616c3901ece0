"""The worker: it holds some of a pool's tasks and answers commands, whichever transport brings them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from deeprl_tasks.common.notices import holding_notices
from deeprl_tasks.pool.batch import Batch, note_reset
from deeprl_tasks.pool.data import pickling, shipping
from deeprl_tasks.pool.data.actions import Actions
from deeprl_tasks.pool.data.buffers import Buffers, Columns, history
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout, space_like
from deeprl_tasks.pool.data.seeds import seed_global_generators
from deeprl_tasks.pool.kernel_batch import KernelBatch, shared_kernel_factory
from deeprl_tasks.pool.protocol import (
    IDLE,
    LOADING,
    RUNNING,
    TICK,
    Access,
    Blueprint,
    Command,
    Progress,
    Reply,
    Request,
    load_options,
)
from deeprl_tasks.pool.replay import LoggedRequest, capture
from deeprl_tasks.pool.restorer import Restorer
from deeprl_tasks.pool.rollout.policies import load_policy
from deeprl_tasks.pool.rollout.trajectory import RolloutOrder, Trajectory, play
from deeprl_tasks.pool.slot import Slot
from deeprl_tasks.pool.waiting import HINT, WaitingWatch
from deeprl_tasks.tasks.gym.spaces import Space, copy_of


class ProcessWrapper:
    """One worker of a pool. ``STEP``, ``RESET``, ``EXIT`` and ``SPECS`` are its main commands.

    ``open_buffers(layout, count)`` gives the arrays that its results go to, and ``open_history(size)`` the
    memory for a rollout's states. A worker that is not in its ``own_process`` leaves the global generators
    alone.
    """

    STEP = Command.STEP
    RESET = Command.RESET
    EXIT = Command.EXIT
    SPECS = Command.SPECS

    _batch: Batch

    def __init__(
        self,
        progress: Progress,
        open_buffers: Callable[[Layout, int], Buffers],
        own_process: bool = True,
        blueprint: Blueprint | None = None,
        open_history: Callable[[int], Any] | None = None,
    ) -> None:
        self._progress = progress
        self._open_buffers = open_buffers
        self._open_history = open_history
        self._own_process = own_process
        self._slots: dict[int, Slot] = {}
        self._attached = False
        #: First states that wait for the buffers, whose layout they decide.
        self._held_states: dict[int, Any] = {}
        #: Holds the tasks of a load, from STAGE to COMMIT.
        self._loading: Restorer | None = None
        self._watch: WaitingWatch | None = None
        self._reply = Reply()
        if blueprint is not None:
            self._adopt(blueprint)

    def handle(self, request: Request) -> Reply:
        """Carry out one request."""
        progress = self._progress
        progress[TICK] += 1
        if request[0] == 0:  # STEP, spelt for speed
            if self._watch is None:
                reply = self._batch.step(request[1], request[2])
            else:
                reply = self._watched_step(self._watch, request[1], request[2])
        else:
            # In the caller's process, notices can go straight to its log.
            holding: AbstractContextManager[list[str]]
            holding = holding_notices() if self._own_process else nullcontext([])
            with holding as notices:
                reply = self._reply = Reply(notices=notices)
                reply.value = self._carry_out(request)
        progress[RUNNING] = IDLE
        return reply

    def _carry_out(self, request: Request) -> Any:
        return getattr(self, f"_{Command(request[0]).name.lower()}")(*request[1:])

    def _adopt(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._task_fns = shipping.Unpacker(blueprint)

    # One method per command. What it returns is the reply's value.

    def _setup(self, blueprint: Blueprint, first_request: Request) -> Any:
        self._adopt(blueprint)
        return self._carry_out(first_request)

    def _specs(self, tasks: Sequence[int], global_seed: int | None) -> dict[int, bytes]:
        """Build these tasks, in place of any that there were, and describe them."""
        specs = {}
        with self._opened(tasks):
            for task in tasks:
                self._discard(task)
                with self._running(task, "its constructor"):
                    task_fn = self._task_fns.get(task)
                    # After loading the function, which may import torch.
                    self._seed_globals(global_seed)
                    global_seed = None
                    self._slots[task] = Slot(task, task_fn, self._blueprint.log_dir)
                    specs[task] = pickling.dump_code(self._slots[task].specs())
                if self._reply.failures:
                    break
            for task in sorted(self._slots):  # a batch steps them in this order
                self._slots[task] = self._slots.pop(task)
        return specs

    def _attach(self, space: bytes, count: int, autoreset: bool) -> None:
        """Open the buffers, and start the batch that writes to them."""
        with self._running(min(self._slots), "starting its batch"):
            buffers = self._open_buffers(Layout(pickling.load(space)), count)
            blueprint = self._blueprint
            if blueprint.kernels and not blueprint.check_finite and shared_kernel_factory(self._slots):
                self._batch = KernelBatch(self._slots, buffers, self._progress)
            else:
                self._batch = Batch(self._slots, buffers, self._progress, blueprint.check_finite)
                self._watch = WaitingWatch() if len(self._slots) > 1 else None
            self._batch.autoreset = autoreset
            self._attached = True
        if self._attached:
            held, self._held_states = self._held_states, {}
            for task, state in held.items():
                with self._running(task, "reset"):
                    self._batch.write(buffers.states, task, state)
            self._send_cells(held)

    def _reset(
        self, orders: dict[int, tuple[int | None, bytes]], new_game: bool, global_seed: int | None
    ) -> Space | None:
        """Reset each task with its seed and pickled options. Without buffers, say what space they need."""
        self._seed_globals(global_seed)
        with self._opened(list(orders)):
            for task, (seed, options) in orders.items():
                with self._running(task, "reset"):
                    slot = self._slots[task]
                    slot.options = load_options(options)
                    slot.had_reset_info = True
                    state = slot.reset(seed, new_game)
                    note_reset(slot, self._reply)
                    if self._attached:
                        self._batch.write(self._batch.buffers.states, task, state)
                    else:
                        self._held_states[task] = copy_of(state)
        self._send_cells(orders)
        return next(map(space_like, self._held_states.values()), None)

    def _access(self, tasks: Sequence[int], access: Access) -> dict[int, bytes]:
        results = {}
        method = {"call": "call", "get": "get_attr", "set": "set_attr"}[access.kind]
        with self._opened(tasks):
            for task in tasks:
                with self._running(task, f"{method}({access.name!r})"):
                    results[task] = pickling.dump_code(self._slots[task].access(access))
        return results

    def _configure(self, options: dict[int, bytes], autoreset: bool) -> None:
        with self._opened(list(options)):
            for task, pickled in options.items():
                with self._running(task, "set_options"):
                    self._slots[task].options = load_options(pickled)
        if self._attached:
            self._batch.autoreset = autoreset

    def _path(self, tasks: Sequence[int]) -> list[str]:
        return [self._batch.path if self._attached else Batch.path] * len(tasks)

    def _reapply(self, changes: dict[int, list[Access]]) -> None:
        for task, accesses in changes.items():
            for access in accesses:
                self._access([task], access)

    def _snapshot(self, tasks: Sequence[int]) -> dict[int, bytes]:
        saved = {}
        buffers = self._batch.buffers if self._attached else None
        with self._opened(tasks):
            for task in tasks:
                with self._running(task, "saving its state"):
                    saved[task] = pickling.dump_code(capture(self._slots[task], buffers))
        return saved

    def _stage(self, saved: dict[int, bytes]) -> dict[int, tuple[str, bool]]:
        self._commit([])
        loading = self._loading = self._restorer()
        mismatches = {}
        for task, pickled in saved.items():
            with self._running(task, "its constructor"):
                slot = Slot(task, self._task_fns.get(task), self._blueprint.log_dir)
                if mismatch := loading.stage(slot, pickled):
                    mismatches[task] = mismatch
        return mismatches

    def _commit(self, tasks: Sequence[int]) -> None:
        loading, self._loading = self._loading, None
        if loading is not None:
            with self._opened(tasks):
                loading.commit(tasks)
            self._send_cells(tasks)

    def _resume(
        self, saved: dict[int, bytes | None], log: list[LoggedRequest], expected: Columns
    ) -> dict[int, str]:
        with self._opened(list(saved)):
            mismatches = self._restorer().resume(saved, log, expected)
        self._send_cells(list(saved))
        return mismatches

    def _rollout(self, order: RolloutOrder) -> Trajectory | None:
        buffers, shared = self._batch.buffers, None
        if order.shared and self._open_history:
            shared = history(buffers.layout, order.steps, len(buffers.rewards), self._open_history)
        return play(self._batch, self._progress, self._reply, order, self._own_process, shared)

    def _act(self, order: RolloutOrder | None, batches: Sequence[Any]) -> Any:
        """The policy's output for the last of these batches of states. With ``order``, it starts anew."""
        output = None
        with self._running(min(self._slots), "the rollout's policy"):
            if order is not None:
                self._progress[TICK] = LOADING
                self._policy = load_policy(order.policy, order.seed, self._own_process)
            for states in batches:
                self._progress[TICK] += 1
                output = self._policy(states)
        return output

    def _exit(self) -> None:
        self._commit([])
        while self._slots:
            task = next(iter(self._slots))
            with self._running(task, "close"):
                self._slots.pop(task).task.close()

    def _watched_step(self, watch: WaitingWatch, tasks: Sequence[int] | None, actions: Actions) -> Reply:
        reply = watch.timed(self._batch.step, tasks, actions)
        if watch.finished:
            self._watch = None
            if watch.mostly_waiting:
                return dataclasses.replace(reply, notices=[HINT])
        return reply

    @contextmanager
    def _running(self, task: int, activity: str) -> Iterator[None]:
        """Tell the parent which task runs, and put its exception, if any, into the reply."""
        self._progress[RUNNING] = task
        self._progress[TICK] += 1
        try:
            yield
        except BaseException as error:
            self._reply.failures.append(Failure.caught(task, activity, error))

    def _opened(self, tasks: Sequence[int]) -> AbstractContextManager[None]:
        return self._batch.opened(tasks) if self._attached else nullcontext()

    def _restorer(self) -> Restorer:
        return Restorer(self._slots, self._batch if self._attached else None, self._progress)

    def _send_cells(self, tasks: Iterable[int]) -> None:
        if self._attached:
            self._reply.cells = self._batch.buffers.loose_cells(tasks)

    def _discard(self, task: int) -> None:
        if task in self._slots:
            self._progress[RUNNING] = task
            with suppress(Exception):  # it has failed already, and that is what the caller hears of
                self._slots.pop(task).task.close()

    def _seed_globals(self, seed: int | None) -> None:
        if seed is not None and self._own_process:
            seed_global_generators(seed)
