"""The caller's side of a rollout: it sends the policy out, and joins what the workers bring back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.data.actions import Actions, action_checker
from deeprl_tasks.pool.data.buffers import Columns, batch_of
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.messages import Act, Play, Step
from deeprl_tasks.pool.recovery.base import ATTEMPTS
from deeprl_tasks.pool.rollout.player import POLICY
from deeprl_tasks.pool.rollout.result import Rollout
from deeprl_tasks.pool.rollout.trajectory import Trajectory, play
from deeprl_tasks.pool.scheduler import Scheduler
from deeprl_tasks.pool.transports.connection import Connection
from deeprl_tasks.tasks.engine import End


def run(scheduler: Scheduler, action_layout: Layout, steps: int, policy: bytes) -> Rollout:
    """Play a rollout with the pickled ``policy``, within a call."""
    table, transport, recovery = scheduler.table, scheduler.transport, scheduler.recovery
    table.rollouts += 1
    recovery.review(table.tasks)
    seeds = {share.start: table.seeds.for_policy(share.start, table.rollouts) for share in transport.shares}
    # Keep these arrays out of local variables: a traceback would keep the shared memory mapped.
    shared = transport.rollout_states(steps) is not None
    request = Play(table.tasks, policy, steps, seeds, scheduler.log.keywords, shared)
    # A restarted task has its first step's result waiting, which only `step` can deliver.
    restarted = {task for share in transport.shares_of(list(recovery.restarted)) for task in share}
    played = scheduler.ask(request.without(restarted)).values
    parts = [
        played.get(share.start) or _step_through(scheduler, request.only(share), share)
        for share in transport.shares
    ]
    history = list(map(np.array, transport.rollout_states(steps) or ())) if shared else None
    states = _joined_states(transport.shares, parts, history)
    unlogged = np.array([transport.share_of(task).start in played for task in table.tasks])
    return _join(scheduler, action_layout, parts, states, unlogged)


def _step_through(scheduler: Scheduler, request: Play, share: range) -> Trajectory:
    """After a failure, play one worker's part step by step, so that ``on_failure`` applies to each."""
    table, check = scheduler.table, action_checker(scheduler.table.specs[0].action_space)

    def checked(actions: Any, count: int) -> Actions:
        try:
            return check(actions, count)
        except (TypeError, ValueError) as error:
            raise table.error(Failure.caught(share.start, POLICY, error)) from error

    def take_step(actions: Actions) -> None:
        scheduler.step(Step(share, actions))

    seen = [column[share.start : share.stop] for column in scheduler.recovery.last_seen()]
    policy = _remote_policy(scheduler, request, share)
    return play(request.steps, policy, checked, take_step, scheduler.buffers.view(share), seen)


def _remote_policy(scheduler: Scheduler, request: Play, share: range) -> Callable[[Any], Any]:
    """The policy, run by the worker of ``share``. In this process it could hang or crash the caller."""
    host: Connection | None = None
    shown: list[Any] = []

    def policy(states: Any) -> Any:
        nonlocal host
        shown.append(states)
        for _ in range(ATTEMPTS):
            # In a new worker it sees the earlier states again, which brings back its generators and memory.
            earlier, host = host, scheduler.transport.connection(share)
            reply = scheduler.ask(
                Act(share, None, [states]) if host is earlier else Act(share, request, shown)
            )
            if not any(failure.lost for failure in reply.failures):
                break
        scheduler.table.raise_first(reply.failures)
        return reply.values[share.start]

    return policy


def _join(
    scheduler: Scheduler,
    action_layout: Layout,
    parts: Sequence[Trajectory],
    states: Columns,
    unlogged: NDArray[Any],
) -> Rollout:
    """Put the workers' parts side by side, and log the episodes of the tasks that are ``unlogged``."""
    log, layout, now = scheduler.log, scheduler.buffers.layout, scheduler.log.elapsed
    ends = _side_by_side([part.ends for part in parts])
    steps, tasks = ends.nonzero()
    # The parts list their ends one worker after another; this puts them in the order of time.
    order = np.argsort(np.concatenate([part.ends.nonzero()[0] for part in parts]), kind="stable")
    _, returns, lengths, *terminal_states = (
        np.concatenate(columns)[order] for columns in zip(*(part.endings for part in parts), strict=True)
    )
    if (new := unlogged[tasks].nonzero()[0]).size:
        infos = []
        if log.keywords:
            listed = [info for part in parts for info in part.infos or [{}] * len(part.endings[0])]
            infos = [listed[position] for position in order[new]]
        log.record(tasks[new], returns[new], lengths[new], now, infos)
        scheduler.recovery.note_ends(tasks[new], lengths[new])
    episodes = zip(returns.tolist(), lengths.tolist(), steps.tolist(), tasks.tolist(), strict=True)
    return Rollout(
        states=batch_of(layout, states),
        actions=_joined_actions(action_layout, [part.actions for part in parts]),
        rewards=_side_by_side([part.rewards for part in parts]),
        dones=ends.astype(bool),
        truncated=(ends & End.TRUNCATED).astype(bool),
        restarted=(ends & End.RESTARTED).astype(bool),
        extras={key: _side_by_side([part.extras[key] for part in parts]) for key in parts[0].extras},
        next_states=scheduler.states(list(scheduler.table.tasks)),
        terminal_observations=batch_of(layout, terminal_states),
        episodes=[
            {"r": total, "l": length, "t": round(now, 6), "step": step, "task": task}
            | ({"game": log.games[task]} if log.games else {})
            for total, length, step, task in episodes
            if length
        ],
    )


def _joined_states(shares: Sequence[range], parts: Sequence[Trajectory], history: Columns | None) -> Columns:
    """A part that has no states of its own has left them in ``history``."""
    if history is None:
        return [_side_by_side(columns) for columns in zip(*(part.states for part in parts), strict=True)]
    for share, part in zip(shares, parts, strict=True):
        for leaf, column in enumerate(part.states):
            history[leaf][:, share.start : share.stop] = column
    return history


def _side_by_side(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays, axis=1)


def _joined_actions(layout: Layout, parts: Sequence[Any]) -> Any:
    if layout.flat:
        return _side_by_side(list(map(np.asarray, parts)))
    steps = [
        [layout.split(action, "actions") for actions in step for action in actions]
        for step in zip(*parts, strict=True)
    ]
    columns: list[Any] = []
    for position, leaf in enumerate(layout.leaves):
        column = tuple(tuple(action[position] for action in step) for step in steps)
        numeric = not leaf.loose or all(
            isinstance(action, int | float | np.generic | np.ndarray) for action in column[0]
        )
        columns.append(np.array(column) if numeric else column)
    return layout.join(columns)
