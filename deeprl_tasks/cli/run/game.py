"""One game of ``deeprl-tasks run``: a pool, a policy, and all that a checkpoint holds of them."""

import time
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import click

from deeprl_tasks.cli.run.filming import Filming
from deeprl_tasks.cli.run.policy_state import PolicyState
from deeprl_tasks.cli.run.random_policy import random_policy
from deeprl_tasks.cli.run.settings import Settings
from deeprl_tasks.cli.run.totals import Totals
from deeprl_tasks.errors import SnapshotError, TaskError
from deeprl_tasks.evaluation.scoring import play, shares
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.pool.worker.rollout.driver import Driver
from deeprl_tasks.tasks.state.generators import global_states, set_global_states
from deeprl_tasks.testing.reports import explained, traced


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

    def play(self) -> Iterator[None]:
        """Play what is left of the budget, and yield after each step of the pool."""
        started, count = time.monotonic() - self.totals.seconds, len(self._pool)
        steps = play(self._pool, self._states, self._driver, self._left, bool(self._settings.episodes))
        try:
            for step in steps:
                self.is_ending = step.tasks.size < count
                self._filming.observe(step)
                self.totals.add(step)
                self.totals.seconds = time.monotonic() - started
                yield
        except (TypeError, ValueError) as error:  # a task's own errors are TaskErrors
            raise click.ClickException(f"The policy must return an action for each task. {error}") from error

    def get_state(self) -> dict[str, Any]:
        # A task may draw from torch's global generator, which a snapshot leaves out.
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
