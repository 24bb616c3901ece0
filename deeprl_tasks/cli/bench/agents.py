"""What races on multi-agent tasks: a plain loop over them, and SuperSuit."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from deeprl_tasks.cli.bench.race import CannotRun, Contender, Window, counted, fastest, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.tasks.agents import ALL, ByAgent
from deeprl_tasks.tasks.multi import MultiTask


def task_loop(
    task_fn: Callable[[], Any], batches: list[list[ByAgent]], seed: int, stack: ExitStack
) -> Window:
    """A loop that steps PettingZoo's envs themselves, and so pays for no layer of ours."""
    tasks = [stack.enter_context(task_fn()) for _ in batches[0]]
    if isinstance(tasks[0], MultiTask):
        envs, step_one = tasks, _step_multi_task
    else:
        envs, step_one = [task.env for task in tasks], _take_turn if tasks[0].turn_based else _step_parallel
    for offset, env in enumerate(envs):
        env.reset(seed=seed + offset)

    def step(actions: list[ByAgent]) -> None:
        for env, by_agent in zip(envs, actions, strict=False):
            if step_one(env, by_agent):
                env.reset()

    return windows_of(step, batches, len(envs))


# Each of these three returns whether the episode is over.


def _step_multi_task(env: Any, actions: ByAgent) -> bool:
    return bool(env.step(actions)[2][ALL])


def _step_parallel(env: Any, actions: ByAgent) -> bool:
    env.step({agent: actions[agent] for agent in env.agents})
    return not env.agents


def _take_turn(env: Any, actions: ByAgent) -> bool:
    env.step(actions[env.agent_selection])
    while env.agents and any(env.last()[2:4]):
        env.step(None)
    return not env.agents


def supersuit(work: Work, stack: ExitStack) -> tuple[Window, str]:
    """``concat_vec_envs_v1`` in the caller, or with one or up to four processes for each core."""
    env = stack.enter_context(closing(work.parallel_env_fn()))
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

    window = windows_of(step, work.batches_by_row(), work.count)
    setup = counted(processes, "process", "processes") if processes else "in the caller"
    return Contender(setup, window, setup)


def _loses_agents(env: Any, work: Work) -> bool:
    """Whether an agent is missing at some step of a trial. SuperSuit needs a wrapper for that."""
    env.reset(seed=0)
    for (actions,) in work.action_lists(slice(1)):
        if env.agents != env.possible_agents:
            return True
        if _step_parallel(env, actions):
            env.reset()
    return False
