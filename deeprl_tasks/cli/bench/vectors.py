"""Peers that step the tasks' own Python envs: Gymnasium, Stable-Baselines3, PufferLib and SuperSuit."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import gymnasium
import psutil

from deeprl_tasks.cli.bench.loops import START_METHOD, closing_workers, step_parallel
from deeprl_tasks.cli.bench.race import Started, Window, fastest, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted


def async_vector_env(work: Work, stack: ExitStack) -> Started:
    vector = gymnasium.vector.AsyncVectorEnv([work.env_fn] * work.count, context=START_METHOD)
    stack.enter_context(closing_workers(vector)).reset(seed=0)
    return windows_of(vector.step, work.batches, work.count), where(work.count)


def subproc_vec_env(work: Work, stack: ExitStack) -> Started:
    env_fn = partial(_ending_with_parent, work.env_fn)
    vec_env = library("stable_baselines3.common.vec_env", "stable-baselines3")
    vector = vec_env.SubprocVecEnv([env_fn] * work.count, start_method=START_METHOD)
    stack.enter_context(closing_workers(vector)).seed(0)
    vector.reset()
    return windows_of(vector.step, work.action_lists(), work.count), where(work.count)


def pufferlib(work: Work, stack: ExitStack) -> Started:
    """In the caller, or with the most workers that divide the tasks, or the next most to spare it a core."""
    module = library("pufferlib", "--no-deps pufferlib-core")
    dividing = [count for count in range(1, work.cores + 1) if work.count % count == 0]
    return fastest({where(count): _puffer(module, work, count, stack) for count in (0, *dividing[-2:])})


def _puffer(module: Any, work: Work, workers: int, stack: ExitStack) -> Window:
    if work.agents:
        env_fn = partial(_puffer_env, "PettingZooPufferEnv", work.parallel_env_fn)
    else:
        env_fn = partial(_puffer_env, "GymnasiumPufferEnv", work.env_fn)
    settings = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True}
    vector = module.vector.make(env_fn, num_envs=work.count, **settings if workers else {"backend": "Serial"})
    stack.callback(vector.close)
    processes = [psutil.Process(process.pid) for process in getattr(vector, "processes", ())]
    for process in processes:
        stack.callback(_kill, process)
        if sys.platform != "win32":
            # The system hangs up on a paused process when its parent dies, if it has a group of its own.
            os.setpgid(process.pid, process.pid)
    # The first batch is checked against the space that PufferLib derives, which has its own dtype.
    batches = [batch.astype(vector.action_space.dtype) for batch in work.batches_by_agent()]
    vector.reset(seed=0)
    window = paused_between(windows_of(vector.step, batches, work.count), processes)
    window(0)
    return window


def _puffer_env(kind: str, env_fn: Callable[[], Any], buf: Any = None, seed: int = 0) -> Any:
    from pufferlib import emulation

    return getattr(emulation, kind)(_ending_with_parent(env_fn), buf=buf, seed=seed)


def paused_between(window: Window, processes: list[psutil.Process]) -> Window:
    """For workers that spin long after a step, as PufferLib's do, and would slow the next contender."""

    def paused(seconds: float) -> float:
        for process in processes:
            process.resume()
        try:
            return window(seconds)
        finally:
            for process in processes:
                process.suspend()

    return paused


def _kill(process: psutil.Process) -> None:
    """PufferLib only asks its workers to end, which a paused one does not hear."""
    with suppress(psutil.NoSuchProcess):
        process.kill()


def supersuit(work: Work, stack: ExitStack) -> Started:
    """``concat_vec_envs_v1`` in the caller, or with one or up to four processes for each core."""
    env = stack.enter_context(closing(work.parallel_env_fn()))
    module, padded = library("supersuit", "supersuit"), _loses_agents(env, work)
    one_env = module.pettingzoo_env_to_vec_env_v1(module.black_death_v3(env) if padded else env)
    layouts = {}
    # With fewer than two cpus it starts no process.
    for count in sorted({0, work.busy_cores, min(work.count, 4 * work.cores)} - {1}):
        vector = stack.enter_context(closing(module.concat_vec_envs_v1(one_env, work.count, num_cpus=count)))
        vector.reset(seed=0)
        layouts[where(count)] = windows_of(vector.step, work.batches_by_agent(), work.count)
    window, setup = fastest(layouts)
    return window, f"{setup}, with black_death_v3" if padded else setup


def _loses_agents(env: Any, work: Work) -> bool:
    """Whether an agent is missing at some step of a trial. SuperSuit needs a wrapper for that."""
    env.reset(seed=0)
    for actions in work.action_lists(slice(1)):
        if env.agents != env.possible_agents:
            return True
        step_parallel([env], actions)
    return False


def where(processes: int) -> str:
    return counted(processes, "process") if processes else "in the caller"


def _ending_with_parent(env_fn: Callable[[], Any]) -> Any:
    """Build an env for a peer whose workers would otherwise outlive a killed parent."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
    return env_fn()
