"""One worker's part of a rollout: the loop in which the policy and a batch take turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.pool.batch import Batch
from deeprl_tasks.pool.data.actions import ActionChecker, Actions
from deeprl_tasks.pool.data.buffers import Buffers, Columns, batch_of
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.infos import Endings, Infos
from deeprl_tasks.pool.protocol import LOADING, NONE_DONE, RUNNING, TICK, Progress, Reply
from deeprl_tasks.pool.rollout.policies import PolicyOutput, load_policy
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym.spaces import gymnasium_space


class RolloutOrder(NamedTuple):
    policy: bytes
    steps: int
    seed: int
    #: The keys of the infos that the monitor's rows need.
    keywords: Sequence[str]
    #: Whether the states go to the transport's shared history, and not into the reply.
    shared: bool


@dataclass
class Trajectory:
    """What some consecutive tasks did. Arrays are time-major."""

    states: Columns
    rewards: NDArray[np.float64]
    dones: NDArray[np.bool_]
    #: The next three have an entry for each `done`, in the order of `dones.nonzero()`.
    ends: list[NDArray[np.float64]] = field(default_factory=list)
    terminal_states: list[Columns] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)
    actions: Any = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def empty(cls, layout: Layout, steps: int, count: int) -> "Trajectory":
        states = [np.empty((steps, count, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
        return cls(states, np.empty((steps, count)), np.zeros((steps, count), bool))

    def act(self, policy: Callable[[Any], Any], checker: ActionChecker, states: Any, count: int) -> Actions:
        """Ask the policy for one step's actions, and keep all that it returns."""
        output = policy(states)
        if type(output) is PolicyOutput:
            output, extras = output
            if self.actions and extras.keys() != self.extras.keys():
                raise ValueError(f"Expected the extras {list(self.extras)} again, but found {list(extras)}.")
            for key, value in extras.items():
                array = np.array(value)
                if array.shape[:1] != (count,):
                    raise ValueError(
                        f"Expected extras[{key!r}] to have {count} rows, but found {array.shape}."
                    )
                self.extras.setdefault(key, []).append(array)
        elif self.extras:
            raise ValueError(f"Expected the extras {list(self.extras)} again, but found none.")
        actions = checker(output, count)
        self.actions.append(actions)
        return actions

    def note_ends(self, step: int, buffers: Buffers, rows: slice) -> NDArray[np.intp]:
        """Keep what the buffers hold of tasks that are done. Returns their positions."""
        self.dones[step] = dones = buffers.dones[rows]
        positions = dones.nonzero()[0]
        self.ends.append(buffers.ends[rows].take(positions, 0))
        self.terminal_states.append([column[rows].take(positions, 0) for column in buffers.terminal_states])
        return positions

    def pack(self) -> None:
        """Join the steps' small arrays, which are slow to pickle one by one."""
        if self.ends:
            self.ends = [np.concatenate(self.ends)]
            self.terminal_states = [
                [np.concatenate(parts) for parts in zip(*self.terminal_states, strict=True)]
            ]
        if isinstance(self.actions[0], np.ndarray):
            self.actions = np.array(self.actions)
        self.extras = {key: np.array(arrays) for key, arrays in self.extras.items()}


def play(
    batch: Batch,
    progress: Progress,
    reply: Reply,
    order: RolloutOrder,
    own_process: bool,
    history: Columns | None,
) -> Trajectory | None:
    """Run a rollout on ``batch``. What else the parent must hear, a failure included, goes into ``reply``."""
    buffers, tasks = batch.buffers, range(min(batch.slots), max(batch.slots) + 1)
    layout, count, rows = buffers.layout, len(tasks), slice(tasks.start, tasks.stop)
    checker = ActionChecker(gymnasium_space(batch.slots[tasks[0]].task.action_space))
    trajectory = Trajectory.empty(layout, order.steps, count)
    current, rewards = [column[rows] for column in buffers.states], buffers.rewards[rows]
    kept_states = trajectory.states
    if history is not None:
        kept_states, trajectory.states = [column[:, rows] for column in history], []
    pairs, only = list(zip(kept_states, current, strict=True)), current[0] if layout.flat else None
    try:
        progress[RUNNING], progress[TICK] = tasks[0], LOADING
        policy = load_policy(order.policy, order.seed, own_process)
        for step in range(order.steps):
            progress[RUNNING], progress[TICK] = tasks[0], step + 1 << 24
            for kept, column in pairs:
                kept[step] = column
            # The policy gets a copy, since it may scale its input in place.
            states = batch_of(layout, [column.copy() for column in current]) if only is None else only.copy()
            result = batch.step(None, trajectory.act(policy, checker, states, count))
            trajectory.rewards[step] = rewards
            if result is NONE_DONE:
                continue
            if result.failures:
                reply.failures += result.failures
                return None
            reply.reset_infos.update(result.reset_infos)
            reply.stray_episodes += result.stray_episodes
            if result.any_done:
                positions = trajectory.note_ends(step, buffers, rows)
                if order.keywords:
                    ends, terminal_states = trajectory.ends[-1], trajectory.terminal_states[-1]
                    endings = Endings(positions + tasks[0], ends, terminal_states, layout, 0.0, True, None)
                    infos = Infos(tasks, [result], endings)[positions]
                    trajectory.infos += [
                        {key: info[key] for key in order.keywords if key in info} for info in infos
                    ]
        trajectory.pack()
    except BaseException as error:
        failure = Failure.caught(tasks[0], "the rollout's policy", error)
        failure.recoverable = False
        reply.failures.append(failure)
        return None
    reply.cells = buffers.loose_cells(tasks)
    return trajectory
