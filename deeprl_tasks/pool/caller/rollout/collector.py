"""``Collector``: the caller's handle on a stream of rollouts."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Self

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.caller.guard import CallGuard
from deeprl_tasks.pool.caller.rollout.result import Rollout
from deeprl_tasks.pool.caller.rollout.stream import Stream
from deeprl_tasks.pool.protocol.rollout.memory import leaves_of
from deeprl_tasks.pool.protocol.rollout.packing import PickledPolicy
from deeprl_tasks.pool.protocol.rollout.policies import Policy, check_policy
from deeprl_tasks.pool.protocol.rollout.torch_pickling import uncompiled
from deeprl_tasks.pool.worker.rollout.driver import first_memory


class Collector:
    """An endless iterator of rollouts, which ``collect`` returns. Leaving its ``with`` block closes it."""

    def __init__(self, pool: Any, stream: Stream, policy: Policy) -> None:
        check_policy(policy)
        # The pool may be a view with spaces of its own. Holding it also keeps it from being collected.
        self._pool, self._stream, self._policy = pool, stream, uncompiled(policy)
        #: What `through` was given.
        self._filters: list[tuple[Any, Any]] = []
        self._finalizer = weakref.finalize(self, stream.close)
        stream.open()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Rollout:
        if not self._stream.is_open:
            raise NotReady("The collector was closed, or ended by an error. Call collect() for a new one.")
        policy, notes = self._policy, list[Any]()
        for _, prepare in reversed(self._filters):
            if prepare:
                policy, note = prepare(policy)
                notes.insert(0, note)
        first = first_memory(policy, self._pool.observation_space, self._pool.action_space)
        try:
            pickled = PickledPolicy(policy)
        except TypeError:
            if not self._stream.is_in_process:
                raise
            pickled = PickledPolicy(policy, self._policy)
        delivered = self._stream.next(pickled, first, notes)
        name = self._pool.task_fn if isinstance(self._pool.task_fn, str) else None
        rollout, its_notes = replace(delivered.rollout, made_from=name), iter(delivered.notes)
        # A snapshot stores named tuples as plain ones.
        if first and first.fits(leaves := leaves_of(rollout.memory), (len(self._pool),)):
            rollout = replace(rollout, memory=first.nest(leaves))
        for deliver, prepare in self._filters:
            rollout = deliver(rollout, next(its_notes, None) if prepare else None)
        return rollout

    def close(self) -> None:
        """Drop the undelivered rollouts. If there were any, the pool then needs a reset or a load."""
        self._stream.close()
        self._finalizer.detach()  # a Ctrl-C that came while it ran would be lost

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def through(
        self,
        deliver: Callable[[Rollout, Any], Rollout],
        prepare: Callable[[Any], tuple[Policy, Any]] | None = None,
    ) -> Self:
        """For code that wraps a pool: pass each rollout through ``deliver(rollout, note)``.

        ``prepare(policy)`` returns the policy to send in its place, and the note for the rollouts
        that this one plays. A note is plain data, since snapshots store it.
        """
        self._filters.append((deliver, prepare))
        return self


def single_rollout(
    pool: Any, guard: CallGuard, policy: Policy, steps: int, info_keys: Collection[str]
) -> Rollout:
    """The first rollout of a collector with nothing ahead. A normalised pool overrides ``collect``."""
    earlier = guard.stream
    try:
        collector: Collector = pool.collect(policy, steps, ahead=0, info_keys=info_keys)
        with collector:
            guard.stream.single = True
            return next(collector)
    finally:
        # An interrupt may have come before the block began, or while it was closing the collector.
        if guard.stream not in (None, earlier):
            guard.stream.close()
