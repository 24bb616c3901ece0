"""SuperSuit as a peer, and the work for peers that give each agent a row."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, cast

import numpy as np

from deeprl_tasks.cli.bench.loops import step_parallel
from deeprl_tasks.cli.bench.race import CannotRun, Contender, Window, fastest, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted


def parallel_env_fn(work: Work) -> Callable[[], Any]:
    """Builds one of the tasks' PettingZoo envs."""
    if not work.agents or not isinstance(work.sample.env, library("pettingzoo", "pettingzoo").ParallelEnv):
        raise CannotRun("it has rows only for the agents of PettingZoo's parallel envs")
    first, *others = cast(Any, work.sample).observation_spaces.values()
    if not work.agents.has_axis or any(other != first for other in others):
        raise CannotRun("it needs all agents to have the same spaces")
    return partial(_env_of, work.task_fn)


def _env_of(task_fn: Callable[[], Any]) -> Any:
    return task_fn().env


def batches_by_row(work: Work) -> list[Any]:
    """The batches, with a row for each agent of each task."""
    if not work.agents:
        return work.batches
    if not isinstance(work.batches[0], np.ndarray):
        raise CannotRun("it takes only arrays as the agents' actions")
    return [batch.reshape(-1, *batch.shape[2:]) for batch in work.batches]


def supersuit(work: Work, stack: ExitStack) -> tuple[Window, str]:
    """``concat_vec_envs_v1`` in the caller, or with one or up to four processes for each core."""
    env = stack.enter_context(closing(parallel_env_fn(work)()))
    module = library("supersuit", "supersuit")
    if padded := _loses_agents(env, work):
        env = module.black_death_v3(env)
    one_env = module.pettingzoo_env_to_vec_env_v1(env)
    start = partial(_concatenated, module, one_env, work, stack)
    # With fewer than two cpus it starts no process.
    counts = sorted({0, work.busy_cores, min(work.count, 4 * work.cores)} - {1})
    window, setup = fastest(list(map(start, counts)))
    return window, f"{setup}, with black_death_v3" if padded else setup


def _concatenated(module: Any, one_env: Any, work: Work, stack: ExitStack, processes: int) -> Contender:
    vector = stack.enter_context(closing(module.concat_vec_envs_v1(one_env, work.count, num_cpus=processes)))
    vector.reset(seed=0)

    def step(actions: Any) -> None:
        try:
            vector.step(actions)
        except AssertionError as error:  # such as for an agent that leaves, though none did in the trial
            raise CannotRun(str(error)) from error

    window = windows_of(step, batches_by_row(work), work.count)
    setup = counted(processes, "process") if processes else "in the caller"
    return Contender(setup, window, setup)


def _loses_agents(env: Any, work: Work) -> bool:
    """Whether an agent is missing at some step of a trial. SuperSuit needs a wrapper for that."""
    env.reset(seed=0)
    for (actions,) in work.action_lists(slice(1)):
        if env.agents != env.possible_agents:
            return True
        if step_parallel(env, actions):
            env.reset()
    return False
