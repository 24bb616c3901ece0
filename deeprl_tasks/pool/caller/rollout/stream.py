"""A stream of rollouts: each is ordered, then played by every worker at its own pace, then delivered.

    next, call k      orders rollout k + ahead, with the policy as it is now
                      waits until all workers have played rollout k, and delivers it

So which policy plays a rollout never depends on timing. Nor does anything else that the caller can see. A
rollout's episodes are logged when it is delivered, and a failure in it is dealt with only when it is due.

A worker has one request in flight, as always, because the dispatcher must record each rollout, and may take a
checkpoint, before the next begins. With ``ahead=1`` that is enough: when ``next`` returns, each worker has
the only rollout that is left. With more, somebody must hand out the others while the caller is away. A thread
does that, and on Ray also fetches the replies. It is stopped whenever the caller comes back, so the two never
use the pool at once.
"""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from deeprl_tasks.common.arguments import whole_number
from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.guard import Phase
from deeprl_tasks.pool.caller.health import Status
from deeprl_tasks.pool.caller.rollout.joining import Order, Undelivered, join
from deeprl_tasks.pool.caller.rollout.stepwise import step_through
from deeprl_tasks.pool.caller.scheduler import Scheduler
from deeprl_tasks.pool.protocol.buffers import Slot
from deeprl_tasks.pool.protocol.messages import Play, Reply
from deeprl_tasks.pool.protocol.rollout.memory import FirstMemory
from deeprl_tasks.pool.protocol.rollout.packing import PickledPolicy
from deeprl_tasks.pool.protocol.rollout.trajectory import ActorStart, Trajectory

# How often the thread looks for workers that have finished.
_POLL_SECONDS = 0.003
_MOST_AHEAD = 1000

_tickets = count(1)


class Stream:
    """Rollouts of ``steps`` steps. While it is open, the pool refuses other calls."""

    def __init__(self, scheduler: Scheduler, steps: int, ahead: int, info_keys: Collection[str]) -> None:
        self._scheduler, self._guard, self._transport = scheduler, scheduler.guard, scheduler.transport
        self._steps = whole_number("steps", steps, minimum=1)
        self._ahead = whole_number("ahead", ahead, minimum=0)
        if self._ahead > _MOST_AHEAD:
            raise ValueError(f"ahead must be at most {_MOST_AHEAD}, but is {ahead}. Give 1 or 2, as a rule.")
        self._info_keys = _checked_keys(info_keys)
        #: Whether it serves one call of `rollout`. It then always copies the states, and closing it drops
        #: none of the rollouts that a snapshot stored.
        self.single = False
        self.is_in_process = scheduler.transport.settings.processes == 0
        self._orders: deque[Order] = deque()
        #: The request that each busy worker is playing, and the order that it belongs to.
        self._playing: dict[range, tuple[Play, Order]] = {}
        #: The workers that cannot go on by themselves, each with the reply that has its failures, if any.
        self._stuck: dict[range, Reply[Any] | None] = {}
        self._thread: threading.Thread | None = None
        #: The thread holds this while it works. After a Ctrl-C in its `start`, nothing else tells if it runs.
        self._threads_turn = threading.RLock()
        self._caller_is_back = threading.Event()
        self._thread_error: BaseException | None = None

    def open(self) -> None:
        guard, table = self._guard, self._scheduler.table
        guard.check_phase()
        if table.autoreset is not AutoresetMode.SAME_STEP:
            raise NotReady("A rollout goes on past the ends of episodes. Set the pool's `autoreset` to True.")
        for stored in guard.undelivered:
            steps, keys = len(stored.rollout.rewards), list(stored.rollout.infos)
            if steps != self._steps or set(keys) != set(self._info_keys):
                raise ValueError(
                    f"The snapshot's rollouts have {steps} steps and the info_keys {keys}, but this call "
                    f"asks for {self._steps} and {list(self._info_keys)}. Ask for the same, or call reset() "
                    "to drop them."
                )
        table.health.set_status(table.tasks if guard.undelivered else (), Status.READY)
        table.health.check(table.tasks, to_step=True)
        guard.stream, guard.phase = self, Phase.STREAMING

    def next(self, policy: PickledPolicy, first_memory: FirstMemory | None, notes: list[Any]) -> Undelivered:
        """Order rollouts with ``policy`` until ``ahead`` follow the oldest, and deliver that."""
        undelivered = self._guard.undelivered

        def deliver(_: None) -> Undelivered:
            if (missing := self._ahead + 1 - len(undelivered) - len(self._orders)) > 0:
                self._order(policy, first_memory, notes, missing)
            self._advance(block=False)
            if policy.original is not None:  # it is no copy, so it must play before the caller changes it
                self._finish_all()
            elif not undelivered:
                self._finish_oldest()
            (oldest := undelivered.popleft()).log(self._scheduler.log)
            return oldest

        with self._callers_turn():
            return self._guard.call(deliver)

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """In this block all rollouts have been played, and the pool takes other calls."""
        with self._callers_turn():
            self._guard.call(self._finish_all)
            yield

    @property
    def is_open(self) -> bool:
        return self._guard.stream is self

    def close(self) -> None:
        """Tell the workers to stop, without waiting. If that drops rollouts, it is like an interrupt."""
        guard, table = self._guard, self._scheduler.table
        if not self.is_open or guard.phase is Phase.FORKED:
            return
        self._stop_thread()
        self._transport.stop_rollouts()
        drops = self._orders or (guard.undelivered and not self.single)
        # How far each task got is a matter of timing, so its next reset must start from a seed.
        for task in table.tasks if drops and self._ahead else ():
            table.seeds.renew(task)
        if guard.phase in (Phase.STREAMING, Phase.IDLE):
            self._scheduler.log.commit()
            table.health.set_status(table.tasks if guard.undelivered else (), Status.AHEAD)
            guard.phase = Phase.BROKEN if drops else Phase.IDLE
        if guard.phase is not Phase.IDLE:
            guard.undelivered.clear()
        guard.stream, self._orders, self._playing = None, deque(), {}

    # Ordering and playing

    def _order(self, policy: PickledPolicy, first: FirstMemory | None, notes: list[Any], times: int) -> None:
        table, transport = self._scheduler.table, self._transport
        in_use = [order.policy.weights for order in self._orders if isinstance(order.policy.weights, range)]
        packed = policy.pack(transport.place_for_weights(policy.size, in_use))
        for _ in range(times):
            table.rollouts += 1
            # The slot was last that of the rollout which the caller has just finished with.
            slot = Slot(table.rollouts % (self._ahead + 1), self._ahead + 1)
            shared = transport.rollout_states(self._steps, slot) is not None
            self._orders.append(
                Order(packed, first, notes, table.rollouts, self._info_keys, slot if shared else None)
            )

    def _advance(self, block: bool) -> None:
        """Take in the parts that have come, and give each idle worker its next one."""
        if self._thread_error is not None:
            raise self._thread_error
        dispatcher = self._scheduler.dispatcher
        if not dispatcher.played:
            dispatcher.collect(block)
        while dispatcher.played:
            share, reply = dispatcher.played.popitem()
            if reply.not_done:
                self._stuck[share] = reply
            else:
                self._take(share, reply)
        if idle := self._idle_workers():
            dispatcher.compact_if_due([task for share in idle for task in share])
            for share, order in idle.items():
                self._send(share, order)

    def _idle_workers(self) -> dict[range, Order]:
        """Each worker that has nothing to do, with the oldest order that it has not played."""
        idle = [share for share in self._transport.shares if share not in self._playing]
        return {
            share: order for order in reversed(self._orders) for share in idle if share not in order.parts
        }

    def _send(self, share: range, order: Order) -> None:
        scheduler, first = self._scheduler, order.first_memory
        request = Play(
            share,
            order.policy,
            self._steps,
            scheduler.table.seeds.for_policy(share.start, order.number),
            ActorStart(first, scheduler.carries.carry(share, first, scheduler.buffers)) if first else None,
            scheduler.carries.is_masked(share),
            scheduler.log.keywords,
            tuple(self._info_keys),
            order.slot,
            next(_tickets),
        )
        self._playing[share] = request, order
        # A restarted task has its first step's result waiting in the caller.
        if any(task in share for task in scheduler.health.restarted):
            self._stuck[share] = None
        else:
            scheduler.transport.submit(request)

    def _take(self, share: range, reply: Reply[Trajectory]) -> None:
        """Note one worker's part, while the buffers still show where it ended."""
        scheduler, trajectory = self._scheduler, reply.values[share.start]
        _, order = self._playing.pop(share)
        ended = trajectory.ends.nonzero()[1] + share.start
        scheduler.show(share)
        scheduler.health.note_ends(ended, trajectory.endings[2])
        scheduler.carries.note_rollout(share, trajectory.carry, ended.tolist())
        trajectory.next_states = [
            column[share.start : share.stop].copy() for column in scheduler.buffers.states
        ]
        trajectory.extra_episodes, order.parts[share] = reply.extra_episodes, trajectory

    def _finish_all(self, _: None = None) -> None:
        while self._orders:
            self._advance(block=False)
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        scheduler, transport, order = self._scheduler, self._transport, self._orders[0]
        while len(order.parts) < len(transport.shares):
            stuck = [share for share in self._stuck if share not in order.parts]
            for share in stuck[:1]:
                request = self._playing[share][0]
                if reply := self._stuck.pop(share):
                    scheduler.recovery.retry(request, reply)
                if reply and reply.move:
                    del self._playing[share]
                else:
                    self._take(share, step_through(scheduler, request, share))
            self._advance(block=not stuck)
        shared = order.slot and transport.rollout_states(self._steps, order.slot)
        if shared and (self.single or transport.settings.copy):
            shared = list(map(np.array, shared))
        layout, specs = scheduler.buffers.layout, scheduler.table.specs[0]
        self._guard.undelivered.append(join(order, shared, layout, specs, scheduler.log))
        self._orders.popleft()

    # The caller and the thread take turns

    @contextmanager
    def _callers_turn(self) -> Iterator[None]:
        self._stop_thread()
        if (guard := self._guard).phase is Phase.STREAMING:
            guard.phase = Phase.IDLE
        guard.check_phase()
        try:
            yield
        finally:
            if guard.phase is Phase.IDLE and guard.stream:
                guard.phase = Phase.STREAMING
            if guard.phase is not Phase.STREAMING:  # a call has raised, or the pool is closed
                self.close()
            elif self._needs_thread():
                self._caller_is_back.clear()
                self._thread = threading.Thread(target=self._keep_busy, name="collector", daemon=True)
                self._thread.start()

    def _needs_thread(self) -> bool:
        """Whether a worker has another order waiting, or a reply that only the caller's asking will fetch."""
        settings = self._transport.settings
        busy = [order for share, (_, order) in self._playing.items() if share not in self._stuck]
        return not self.is_in_process and any(
            settings.backend == "ray" or order is not self._orders[-1] for order in busy
        )

    def _keep_busy(self) -> None:
        try:
            with self._threads_turn:
                while not self._caller_is_back.wait(_POLL_SECONDS) and self._needs_thread():
                    self._advance(block=False)
        except BaseException as error:
            self._thread_error = error

    def _stop_thread(self) -> None:
        self._caller_is_back.set()
        with self._threads_turn:
            thread, self._thread = self._thread, None
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()


def _checked_keys(info_keys: Any) -> dict[str, bool]:
    """Each key, and whether its values must be objects."""
    keys = (info_keys,) if isinstance(info_keys, str) else info_keys
    if not isinstance(keys, Collection) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"info_keys must be a list of strings, but is {info_keys!r}.")
    kinds = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
    if any(kind is not object and kind is not None for kind in kinds.values()):
        raise TypeError(f"A dict of info_keys must give each key `object` or None, but is {info_keys!r}.")
    return {key: kind is object for key, kind in kinds.items()}
