"""The parent's side of a rollout: it sends the policy out, and joins what the workers bring back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.errors import NotReady
from deeprl_tasks.pool.crew import Shard
from deeprl_tasks.pool.data.actions import ActionChecker
from deeprl_tasks.pool.data.buffers import Columns, batch_of
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.protocol import Command
from deeprl_tasks.pool.recovery import ATTEMPTS
from deeprl_tasks.pool.rollout.policies import dump_policy
from deeprl_tasks.pool.rollout.result import Rollout
from deeprl_tasks.pool.rollout.trajectory import RolloutOrder, Trajectory
from deeprl_tasks.pool.supervisor import Supervisor
from deeprl_tasks.pool.transports.base import Worker
from deeprl_tasks.tasks.kernel import CUT_SHORT


def run(supervisor: Supervisor, checker: ActionChecker, policy: Callable[[Any], Any], steps: int) -> Rollout:
    roster, crew = supervisor.roster, supervisor.crew
    if not roster.autoreset:
        raise NotReady("A rollout goes on past the ends of episodes. Set the pool's `autoreset` to True.")
    pickled = dump_policy(policy)
    with supervisor.calling(roster.tasks, to_step=True):
        roster.rollouts += 1
        # Its arrays get no name here: a traceback would keep their memory after the pool has closed.
        history = partial(
            crew.transport.share_history, supervisor.delivery.buffers.layout, steps, len(roster.tasks)
        )
        shared = history() is not None
        orders = {
            shard: RolloutOrder(
                pickled,
                steps,
                roster.seeds.for_policy(shard.tasks[0], roster.rollouts),
                supervisor.ledger.keywords,
                shared,
            )
            for shard in crew.shards
        }
        sound = [shard for shard in crew.shards if roster.restarted.isdisjoint(shard.tasks)]
        replies = supervisor.run({shard: (shard.tasks, (Command.ROLLOUT, orders[shard])) for shard in sound})
        played = {
            shard: reply.value for shard, reply in zip(sound, replies, strict=True) if not reply.failures
        }
        restarted = np.zeros((steps, len(roster.tasks)), bool)
        parts = [
            played.get(shard) or _step_through(supervisor, checker, shard, orders[shard], restarted)
            for shard in crew.shards
        ]
        counted = np.repeat(
            [shard not in played for shard in crew.shards], [len(shard.tasks) for shard in crew.shards]
        )
        copied = list(map(np.array, history() or ())) if shared else None
        states = _joined_states(crew.shards, parts, copied)
        rollout = _join(supervisor, checker.layout, parts, states, counted, restarted)
        # Only now, since a task that is lost over this may be restarted, which overwrites its state.
        for shard in crew.shards:
            supervisor.dispatcher.checkpoint(shard)
        return rollout


class _RemotePolicy:
    """A policy that a shard's worker runs step by step. Here it could hang or crash the caller."""

    def __init__(self, supervisor: Supervisor, shard: Shard, order: RolloutOrder) -> None:
        self._supervisor = supervisor
        self._shard = shard
        self._order = order
        self._host: Worker | None = None
        self._seen: list[Any] = []

    def output_for(self, states: Any) -> Any:
        supervisor, shard = self._supervisor, self._shard
        self._seen.append(states)
        for _ in range(ATTEMPTS):
            # In a new worker it sees the earlier states again, which brings back its generators and memory.
            order, batches = (None, [states]) if shard.worker is self._host else (self._order, self._seen)
            self._host = shard.worker
            (reply,) = supervisor.run({shard: (shard.tasks, (Command.ACT, order, batches))})
            if not any(failure.lost for failure in reply.failures):
                break
        supervisor.raise_any([reply])
        return reply.value


def _step_through(
    supervisor: Supervisor, checker: ActionChecker, shard: Shard, order: RolloutOrder, restarted: NDArray[Any]
) -> Trajectory:
    """After a failure, play a shard's part step by step from here, so that ``on_failure`` applies to each."""
    delivery, tasks = supervisor.delivery, shard.tasks
    layout = delivery.buffers.layout
    policy = _RemotePolicy(supervisor, shard, order)
    trajectory = Trajectory.empty(layout, order.steps, len(tasks))
    for step in range(order.steps):
        columns = delivery.last_seen(tasks)
        for kept, column in zip(trajectory.states, columns, strict=True):
            kept[step] = column
        output = policy.output_for(batch_of(layout, columns))
        try:
            actions = trajectory.act(lambda given: given, checker, output, len(tasks))
        except (TypeError, ValueError) as error:
            failure = Failure.caught(tasks[0], "the rollout's policy", error)
            raise failure.error(supervisor.roster.name_of(tasks[0])) from error
        _, trajectory.rewards[step], dones, infos = supervisor.step_within_call(actions, list(tasks))
        if dones.any():
            trajectory.note_ends(step, delivery.buffers, shard.rows)
            restarted[step, shard.rows] = [info.get("restarted") is True for info in infos]
    trajectory.pack()
    return trajectory


def _join(
    supervisor: Supervisor,
    action_layout: Layout,
    parts: Sequence[Trajectory],
    states: Columns,
    counted: NDArray[Any],
    restarted: NDArray[Any],
) -> Rollout:
    """Put the workers' parts side by side, and log the episodes of the tasks that are not ``counted`` yet."""
    delivery, now = supervisor.delivery, supervisor.ledger.elapsed
    layout = delivery.buffers.layout
    dones = _side_by_side([part.dones for part in parts])
    steps, tasks = dones.nonzero()
    # The parts list their ends one worker after another; this puts them in the order of time.
    order = np.argsort(np.concatenate([part.dones.nonzero()[0] for part in parts]), kind="stable")
    ends = np.concatenate([np.zeros((0, 3)), *(ends for part in parts for ends in part.ends)])[order]
    terminal_states = [
        np.concatenate([column[:0], *(each[leaf] for part in parts for each in part.terminal_states)])[order]
        for leaf, column in enumerate(delivery.buffers.terminal_states)
    ]
    if (new := (~counted[tasks]).nonzero()[0]).size:
        infos = []
        if supervisor.ledger.keywords:
            listed = [info for part in parts for info in part.infos or [{}] * int(part.dones.sum())]
            infos = [listed[position] for position in order[new]]
        delivery.count(tasks[new], ends[new], now, infos)
    truncated = np.zeros_like(dones)
    truncated[steps, tasks] = ends[:, CUT_SHORT]
    return Rollout(
        states=batch_of(layout, states),
        actions=_joined_actions(action_layout, [part.actions for part in parts]),
        rewards=_side_by_side([part.rewards for part in parts]),
        dones=dones,
        truncated=truncated,
        restarted=restarted,
        extras={key: _side_by_side([part.extras[key] for part in parts]) for key in parts[0].extras},
        next_states=delivery.states(list(supervisor.roster.tasks)),
        terminal_observations=batch_of(layout, terminal_states),
        episodes=[
            {"r": total, "l": int(length), "t": round(now, 6), "step": step, "task": task}
            | ({"game": delivery.games[task]} if delivery.games else {})
            for (total, length, _), step, task in zip(
                ends.tolist(), steps.tolist(), tasks.tolist(), strict=True
            )
            if length
        ],
    )


def _joined_states(shards: Sequence[Shard], parts: Sequence[Trajectory], history: Columns | None) -> Columns:
    """A part that has no states of its own has left them in ``history``."""
    if history is None:
        return [_side_by_side(columns) for columns in zip(*(part.states for part in parts), strict=True)]
    for shard, part in zip(shards, parts, strict=True):
        for leaf, column in enumerate(part.states):
            history[leaf][:, shard.rows] = column
    return history


def _side_by_side(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays, axis=1)


def _joined_actions(layout: Layout, parts: Sequence[Any]) -> Any:
    if layout.flat:
        return _side_by_side(parts)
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
