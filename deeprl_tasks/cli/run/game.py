"""One game of ``deeprl-tasks run``, and its running statistics."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from deeprl_tasks.cli.run.actions import RandomActions, policy_actions
from deeprl_tasks.evaluation import Policy, play, shares
from deeprl_tasks.pool.parallelized import ParallelizedTask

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
        """Play ``budget`` steps or episodes, and yield after each step of the pool."""
        pool = self._pool
        states = pool.reset()
        choose = RandomActions(pool, states, seed) if policy is None else policy_actions(policy, pool)
        started = time.monotonic()
        for step in play(pool, states, choose, shares(budget, len(pool)), in_episodes):
            if isinstance(choose, RandomActions):
                choose.observe(step)
            for _, total, length in step.episodes:
                self.episodes += 1
                self._total += total
                self._episode_steps += length
                self._best = max(self._best, total)
                self._recent.append(total)
            for row in step.dones.nonzero()[0].tolist():
                self._restarts += bool(step.infos[row].get("restarted"))
            self.steps += step.tasks.size
            self._seconds = time.monotonic() - started
            yield
