"""Our own contenders: one pool for each layout asked for."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import click
import numpy as np

from deeprl_tasks.cli.bench.race import Contender, Window, windows_of
from deeprl_tasks.cli.bench.vectors import where
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.pool.parallelized import ParallelizedTask


@dataclass(kw_only=True)
class Pool(Contender):
    """One of our pools in a race."""

    pool: Any
    #: Its back end, its path, its number of processes and what follows a failure.
    layout: dict[str, Any]
    #: Of one more turn after the race.
    profile: Any = None


def pool_contenders(
    work: Work, stack: ExitStack, name: str, rollout_steps: int | None, **settings: Any
) -> Iterator[Pool]:
    """A pool that steps and, with ``rollout_steps``, the same pool rolling out."""
    try:
        pool = stack.enter_context(ParallelizedTask(work.task_fn, work.count, seed=0, **settings))
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    pool.reset()
    pool.step(work.batches[0])

    path = "+".join(sorted(set(pool.paths)))
    processes = len(set(pool.pids) - {os.getpid(), None})
    layout: dict[str, Any] = {"path": path, "processes": processes}
    layout |= {key: settings[key] for key in ("backend", "on_failure", "timeout")}
    setup = f"{path} path, {where(processes)}"
    yield Pool(name, windows_of(pool.step, work.batches, work.count), setup, pool=pool, layout=layout)
    if rollout_steps is not None:
        setup += f", {rollout_steps:,} steps a call"
        window = _rollout_windows(pool, work, rollout_steps)
        yield Pool(f"{name} rollout", window, setup, pool=pool, layout=layout)


def _rollout_windows(pool: Any, work: Work, steps: int) -> Window:
    if not isinstance(work.batches[0], np.ndarray):
        raise click.UsageError(f"--rollout needs actions that are arrays, not {work.action_space}.")
    upcoming = cycle(work.batches)
    scripts = [np.stack(list(islice(upcoming, steps))) for _ in range(len(work.batches) // steps + 1)]
    return windows_of(lambda script: pool.rollout(_replay(script), steps), scripts, steps * work.count)


def _replay(script: Any) -> Any:
    """A policy that plays the rows of ``script``, so that its episodes are like the other contenders'."""
    step = -1

    # A closure travels by value, so workers need not import the command line.
    def policy(states: Any) -> Any:
        nonlocal step
        step += 1
        while isinstance(states, dict | tuple):
            states = next(iter(states.values())) if isinstance(states, dict) else states[0]
        return script[step % len(script), : len(states)]

    return policy
