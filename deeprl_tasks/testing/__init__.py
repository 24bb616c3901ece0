"""Smoke tests for a task, be it built in or your own."""

from collections.abc import Callable, Iterable
from typing import Any

from deeprl_tasks.pool.protocol.rollout.policies import Policy
from deeprl_tasks.testing.checks import DEFAULT_MAX_STEPS, DEFAULT_TIMEOUT, Outcome, TaskChecker

__all__ = ["CheckFailed", "Outcome", "check_task"]


class CheckFailed(AssertionError):
    """A task has failed some checks. The message has the causes, and ``outcomes`` has every check."""

    def __init__(self, message: str, outcomes: dict[str, Outcome] | None = None) -> None:
        super().__init__(message)
        self.outcomes = outcomes or {}


def check_task(
    task_fn: str | Callable[..., Any],
    *,
    policy: Policy | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    max_steps: int = DEFAULT_MAX_STEPS,
    skip: str | Iterable[str] = (),
    resume: bool = False,
    seed: int = 0,
    strict: bool = False,
) -> dict[str, Outcome]:
    """Check that a task builds, steps, keeps to its spaces, repeats, ends episodes and works in a pool.

    ``task_fn`` is a name or a function, as for a pool. Actions come from ``policy``, a function or an
    ``Actor``, or else are random and legal. A build or a step that takes ``timeout`` seconds is stopped.
    ``skip`` names any of "spaces", "seed", "episodes" and "worker", or kinds of warnings. ``resume`` adds a
    check of snapshots, and ``strict`` makes a check fail if it has a warning. An episode must end within
    ``max_steps`` and, unless one of those two is set, within ``timeout``.

    Raises ``CheckFailed``, or returns each check's outcome by name.
    """
    __tracebackhide__ = True
    checker = TaskChecker(task_fn, policy, timeout, max_steps, skip, resume, seed, strict)
    outcomes = {outcome.check: outcome for outcome in checker.outcomes()}
    if failed := [outcome for outcome in outcomes.values() if outcome.status == "failed"]:
        causes = "".join(
            "\n".join([f"\n\n{outcome.check}: {outcome.detail}", *outcome.warnings]) for outcome in failed
        )
        names = ", ".join(outcome.check for outcome in failed)
        raise CheckFailed(f"{checker.name} fails these checks: {names}.{causes}", outcomes)
    return outcomes
