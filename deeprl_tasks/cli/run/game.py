"""One game of ``deeprl-tasks run``: a pool, a policy, and all that a checkpoint holds of them."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from deeprl_tasks.cli.run.policy_state import PolicyState
from deeprl_tasks.cli.run.random_policy import random_policy
from deeprl_tasks.cli.run.settings import Settings
from deeprl_tasks.errors import SnapshotError, TaskError
from deeprl_tasks.evaluation.scoring import PlayedStep, play, shares
from deeprl_tasks.monitor.video import Episodes, Series
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.state.generators import global_states, set_global_states
from deeprl_tasks.testing.reports import explained, traced

RECENT = 100


@dataclass
class Totals:
    """What a game has played so far. All of it is plain data, which a checkpoint stores."""

    steps: int = 0
    episodes: int = 0
    restarts: int = 0
    seconds: float = 0.0
    returns: float = 0.0
    lengths: int = 0
    best: float = -math.inf
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))

    @property
    def recent_return(self) -> float:
        return sum(self.recent) / len(self.recent) if self.recent else math.nan

    def add(self, step: PlayedStep) -> None:
        for _, total, length in step.episodes:
            self.episodes += 1
            self.returns += total
            self.lengths += length
            self.best = max(self.best, total)
            self.recent.append(total)
        for row in step.dones.nonzero()[0].tolist():
            self.restarts += bool(step.infos[row].get("restarted"))
        self.steps += step.tasks.size

    def summary(self) -> dict[str, Any]:
        episodes = self.episodes or math.nan
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": self.returns / episodes,
            "recent_return": self.recent_return,
            "best_return": self.best if self.episodes else math.nan,
            "mean_length": self.lengths / episodes,
            "seconds": self.seconds,
            "steps_per_second": self.steps / (self.seconds or math.nan),
            "restarts": self.restarts,
        }


class Filming:
    """Counts the first task's episodes, and films the ``chosen`` ones to ``log_dir``, if any are chosen.

    After a resume, filming starts with the next episode, so that no video begins in the middle of one.
    """

    def __init__(self, pool: ParallelizedTask, log_dir: Path | None, chosen: Episodes | None) -> None:
        self._pool, self._chosen = pool, chosen
        self._series = Series.create(log_dir / "videos") if log_dir and chosen else None
        self._tag = self._series and self._series.tag
        self._episodes, self._in_episode, self._is_on = 0, False, False

    def paths(self) -> list[str]:
        return [str(file.path) for file in (self._series.files() if self._series else ()) if not file.writer]

    def observe(self, step: PlayedStep) -> None:
        if step.tasks[0] == 0:
            self._in_episode = not (step.episodes and step.episodes[0][0] == 0)
            if not self._in_episode:
                self._episodes += 1
                self.start()

    def start(self) -> None:
        """Begin to film, unless the task is in the middle of an episode."""
        if self._series is None or self._is_on or self._in_episode:
            return
        for file in self._series.files():
            if file.episode >= self._episodes:  # it is from after the checkpoint, and will be played again
                file.path.unlink()
        # A camera goes on with the episode whose draft it finds, as it does after a worker's death.
        self._series.place(self._pool.name, 0, self._episodes)[1].touch()
        self._pool.call_lasting("start_filming", *self._series, self._chosen, 0, ids=[0])
        self._is_on = True

    def get_state(self) -> Any:
        return self._tag, self._episodes, self._in_episode

    def set_state(self, state: Any) -> None:
        tag, self._episodes, self._in_episode = state
        self._tag = tag or self._tag
        if self._series and tag:
            self._series = self._series._replace(tag=tag)


class _Driver(Driver):
    """Turns the policy's exceptions into messages for the command line."""

    def actions(self, states: Any, acting: Any = None, present: Any = None) -> Any:
        try:
            return super().actions(states, acting, present)
        except (TaskError, click.ClickException):
            raise
        except Exception as error:
            raise click.ClickException(f"The policy raised {traced(error)}") from error


class Game:
    """Plays ``pool`` for the budget of ``settings``, from the start or from a ``saved`` state.

    ``module`` is where ``policy`` comes from. Without a policy, the actions are random.
    """

    def __init__(
        self,
        name: str,
        pool: ParallelizedTask,
        settings: Settings,
        policy: Policy | None,
        module: ModuleType | None,
        saved: dict[str, Any] | None,
    ) -> None:
        self.name, self.totals = name, Totals()
        #: Whether a task has stood still because it had played its share of the budget.
        self.is_ending = False
        self._pool, self._settings = pool, settings
        self._shares = shares(settings.budget, len(pool))
        self._left = self._shares.copy()
        self._filming = Filming(pool, settings.log_dir, settings.video)
        self._states = pool.reset() if saved is None else self._load(saved["pool"])
        if policy is None:
            policy, spaces = random_policy(pool, self._states, settings.seed)
            self._policy_state = PolicyState(spaces)
        else:
            self._policy_state = PolicyState(policy, module)
        try:
            self._driver = _Driver.for_pool(policy, pool)
        except Exception as error:
            raise click.ClickException(f"Starting the policy raised {traced(error)}") from error
        if saved is not None:
            self._set_state(saved)
        self._filming.start()
        self._layout = {"processes": len(set(pool.pids)), "path": pool.paths[0]}

    @property
    def is_about_to_end(self) -> bool:
        """Whether this is the last moment that the game shares with one on a larger budget."""
        return not (self.is_ending or self._left.all())

    def summary(self) -> dict[str, Any]:
        names = {"name": self.name, "game": self._pool.name}
        return names | self.totals.summary() | self._layout | {"videos": self._filming.paths()}

    def play(self) -> Iterator[Totals]:
        """Play what is left of the budget, and yield the totals after each step of the pool."""
        started, count = time.monotonic() - self.totals.seconds, len(self._pool)
        steps = play(self._pool, self._states, self._driver, self._left, bool(self._settings.episodes))
        try:
            for step in steps:
                self.is_ending = step.tasks.size < count
                self._filming.observe(step)
                self.totals.add(step)
                self.totals.seconds = time.monotonic() - started
                yield self.totals
        except (TypeError, ValueError) as error:  # a task's own errors are TaskErrors
            raise click.ClickException(f"The policy must return an action for each task. {error}") from error

    def get_state(self) -> dict[str, Any]:
        # A task may draw from torch's generator of a GPU, which a snapshot leaves out.
        pids = self._pool.pids
        firsts = [pids.index(pid) for pid in set(pids)]
        return {
            "pool": self._pool.state_dict(),
            "played": self._shares - self._left,
            "is_ending": self.is_ending,
            "totals": vars(self.totals),
            "filming": self._filming.get_state(),
            "memory": self._driver.state_dict(),
            "policy": self._policy_state.get(),
            "workers": dict(zip(firsts, self._pool.apply(global_states, firsts), strict=True)),
            "globals": global_states(),
        }

    def _load(self, snapshot: dict[str, Any]) -> Any:
        try:
            return self._pool.load_state_dict(snapshot)
        except SnapshotError as error:
            raise click.ClickException(
                f"Cannot resume {self.name} exactly. {explained(error)}\n`deeprl-tasks check --resume` tests "
                "whether a task can be resumed. To start again, choose another --log-dir."
            ) from error

    def _set_state(self, saved: dict[str, Any]) -> None:
        self._left -= saved["played"]
        self.is_ending, self.totals = saved["is_ending"], Totals(**saved["totals"])
        self._filming.set_state(saved["filming"])
        try:
            self._driver.load_state_dict(saved["memory"])
        except ValueError as error:
            raise click.ClickException(f"Cannot resume {self.name}. {error}") from error
        self._policy_state.set(saved["policy"])
        for task, states in saved["workers"].items():
            self._pool.apply(partial(set_global_states, states), [task])
        set_global_states(saved["globals"])
