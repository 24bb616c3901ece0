"""One game of ``deeprl-tasks run``: choosing actions, stepping the pool, and counting."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.errors import TaskError
from deeprl_tasks.evaluation import Policy
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.pool.data.actions import ActionChecker, Actions, take
from deeprl_tasks.pool.data.batches import with_rows
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.rollout.policies import PolicyOutput, on_arrays
from deeprl_tasks.tasks.base import Info
from deeprl_tasks.tasks.gym import masks
from deeprl_tasks.testing.explaining import traced

RECENT = 100


class Game:
    """A pool, and what it has played so far."""

    def __init__(self, name: str, pool: ParallelizedTask) -> None:
        self.name = name
        self.steps = self.episodes = 0
        self._pool = pool
        self._processes = len(set(pool.pids))
        self._path = pool.paths[0]
        self._restarts = self._episode_steps = 0
        self._seconds = self._total = 0.0
        self._best = -math.inf
        self._recent: deque[float] = deque(maxlen=RECENT)

    @property
    def recent_return(self) -> float:
        return sum(self._recent) / len(self._recent) if self._recent else math.nan

    def summary(self) -> dict[str, Any]:
        episodes = self.episodes or math.nan
        return {
            "name": self.name,
            "game": self._pool.name,
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": self._total / episodes,
            "recent_return": self.recent_return,
            "best_return": self._best if self.episodes else math.nan,
            "mean_length": self._episode_steps / episodes,
            "seconds": self._seconds,
            "steps_per_second": self.steps / (self._seconds or math.nan),
            "restarts": self._restarts,
            "processes": self._processes,
            "path": self._path,
            "videos": [str(path) for path in self._pool.video_paths()],
        }

    def play(self, policy: Policy | None, seed: int, budget: int, in_episodes: bool) -> Iterator[None]:
        """Use up ``budget`` steps or episodes, and yield after each step of the pool.

        Each task gets its share beforehand and then stands still, so short episodes are not favoured.
        """
        pool, count = self._pool, len(self._pool)
        owed = budget // count + (np.arange(count) < budget % count)
        # For tasks that use the key "episode" for something of their own.
        totals, lengths = np.zeros(count), np.zeros(count, int)
        states = pool.reset()
        actor = _RandomActor(pool, states, seed) if policy is None else _PolicyActor(pool, policy)
        layout, playing = Layout(pool.observation_space), owed.nonzero()[0]
        started = time.monotonic()
        while playing.size:
            rows: Any = slice(None) if playing.size == count else playing
            actions = actor.act(states, playing)
            moved, rewards, dones, infos = pool.step(actions, None if playing.size == count else playing)
            states = moved if playing.size == count else with_rows(layout, states, playing.tolist(), moved)
            actor.observe(playing, infos)
            totals[rows] += rewards
            lengths[rows] += 1
            for position in dones.nonzero()[0].tolist():
                task, info = playing[position], infos[position]
                self._restarts += bool(info.get("restarted"))
                if "episode" in info:  # a lost life and a restart have none
                    self._add(*reported_episode(info) or (float(totals[task]), int(lengths[task])))
                    owed[task] -= in_episodes
                totals[task] = lengths[task] = 0
            if not in_episodes:
                owed[rows] -= 1
            self.steps += playing.size
            self._seconds = time.monotonic() - started
            playing = owed.nonzero()[0]
            yield

    def _add(self, total: float, length: int) -> None:
        self.episodes += 1
        self._total += total
        self._episode_steps += length
        self._best = max(self._best, total)
        self._recent.append(total)


class _PolicyActor:
    """The policy always sees a row for every task, as it does in ``evaluate``."""

    def __init__(self, pool: ParallelizedTask, policy: Policy) -> None:
        self._policy: Callable[[Any], Any] = on_arrays(policy)
        self._count = len(pool)
        self._checked = ActionChecker(pool.action_space)

    def act(self, states: Any, playing: NDArray[np.intp]) -> Actions:
        try:
            output = self._policy(states)
        except Exception as error:
            raise click.ClickException(f"The policy raised {traced(error)}") from error
        try:
            actions = self._checked(
                output.actions if isinstance(output, PolicyOutput) else output, self._count
            )
        except (TypeError, ValueError) as error:
            raise click.ClickException(f"The policy must return an action for each task. {error}") from error
        return actions if playing.size == self._count else take(actions, playing.tolist())

    def observe(self, playing: NDArray[np.intp], infos: Sequence[Info]) -> None:
        pass


class _RandomActor:
    """Draws legal actions if the tasks show a mask at their first reset."""

    def __init__(self, pool: ParallelizedTask, states: Any, seed: int) -> None:
        self._pool = pool
        self._checked = ActionChecker(pool.action_space)
        self._infos = pool.reset_infos
        self._asks = _has_mask_method(pool)
        self._masked = self._asks or masks.mask_in(states, *self._infos) is not None
        self._space = copy.deepcopy(pool.action_space)
        if self._space is not None:
            self._space.seed(seed)

    def act(self, states: Any, playing: NDArray[np.intp]) -> Any:
        pool = self._pool
        if self._space is None:
            return pool.call("sample_action", ids=playing)
        if not self._masked:
            actions = pool.sample_actions()
            everyone = playing.size == len(pool)
            return actions if everyone else take(self._checked(actions, len(pool)), playing.tolist())
        if self._asks:
            allowed = pool.call(masks.METHOD, ids=playing)
        elif (column := masks.mask_in(states)) is not None:
            allowed = [_row(column, task) for task in playing]
        else:
            allowed = [masks.mask_in(self._infos[task]) for task in playing]
        try:
            return [masks.legal_action(self._space, mask) for mask in allowed]
        except ValueError as error:
            raise click.ClickException(f"{pool.name}: {error}") from error

    def observe(self, playing: NDArray[np.intp], infos: Sequence[Info]) -> None:
        if self._masked:  # otherwise the pool is spared building the infos
            for task, info in zip(playing, infos, strict=True):
                self._infos[task] = info.get("reset_info", info)


def _has_mask_method(pool: ParallelizedTask) -> bool:
    try:
        pool.call(masks.METHOD, ids=[0])
    except TaskError as error:
        if isinstance(error.__cause__, AttributeError) and repr(masks.METHOD) in str(error.__cause__):
            return False
        raise
    return True


def _row(column: Any, task: int) -> Any:
    if isinstance(column, dict):
        return {key: _row(part, task) for key, part in column.items()}
    return tuple(_row(part, task) for part in column) if isinstance(column, tuple) else column[task]
