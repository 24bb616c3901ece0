"""The table of peers, and those that are other libraries' vector envs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from deeprl_tasks.cli.bench import agents, engines, loops, puffer
from deeprl_tasks.cli.bench.race import CannotRun, Window, counted, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.tasks.families.atari import PixelAtari
from deeprl_tasks.tasks.families.procgen import Procgen
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym import ids as gym_ids

#: Past this many tasks, a peer that starts a process for each runs only when it is asked for.
MOST_PROCESSES = 64


class Peer(NamedTuple):
    """Another way to step the tasks."""

    title: str
    #: Returns the peer's windows and its set-up. The stack will release its resources.
    start: Callable[[Work, ExitStack], tuple[Window, str]]
    process_per_task: bool = False


def _async_vector_env(work: Work, stack: ExitStack) -> tuple[Window, str]:
    vector = gymnasium.vector.AsyncVectorEnv([work.env_fn] * work.count, context=loops.START_METHOD)
    # A plain close would wait for the step that Ctrl-C interrupted.
    stack.push(lambda failure, *_: vector.close(terminate=failure is not None))
    vector.reset(seed=0)
    return windows_of(vector.step, work.batches, work.count), counted(work.count, "process", "processes")


def _subproc_vec_env(work: Work, stack: ExitStack) -> tuple[Window, str]:
    env_fn = partial(loops.ending_with_parent, work.env_fn)
    vec_env = library("stable_baselines3.common.vec_env", "stable-baselines3")
    vector = vec_env.SubprocVecEnv([env_fn] * work.count, start_method=loops.START_METHOD)
    stack.push(lambda failure, *_: _terminate(vector.processes) if failure else vector.close())
    vector.seed(0)
    vector.reset()
    setup = counted(work.count, "process", "processes")
    return windows_of(vector.step, work.action_lists(), work.count), setup


def _terminate(processes: list[Any]) -> None:
    for process in processes:
        process.terminate()
        process.join()


def _numpy_cartpole(work: Work, stack: ExitStack) -> tuple[Window, str]:
    spec = gym_ids.find_spec(work.name)
    if spec is None or spec.name != "CartPole":
        raise CannotRun("it plays only CartPole")
    vector = gymnasium.make_vec(spec, work.count, "vector_entry_point", **_time_limit(work))
    stack.callback(vector.close)
    vector.reset(seed=0)
    return windows_of(vector.step, work.batches, work.count), "in the caller"


def _envpool(work: Work, stack: ExitStack) -> tuple[Window, str]:
    spec = gym_ids.find_spec(work.name)
    if isinstance(work.sample, PixelAtari):
        task_id, settings = engines.envpool_atari(work)
    elif isinstance(work.sample, Procgen):
        task_id, settings = engines.envpool_procgen(work)
    elif spec is not None and gym_ids.package_of(spec.id):
        task_id, settings = spec.id, _time_limit(work)
    else:
        raise CannotRun(f"it has no {work.name}")
    envpool = library("envpool", "envpool")
    if task_id not in envpool.list_all_envs():
        raise CannotRun(f"it has no {task_id}")
    vector = envpool.make_gymnasium(task_id, num_envs=work.count, num_threads=work.busy_cores, **settings)
    stack.callback(vector.close)
    return _native_windows(vector, work)


def _atari_vector_env(work: Work, stack: ExitStack) -> tuple[Window, str]:
    arguments = engines.ale_arguments(work)
    vector_env = library("ale_py.vector_env", "ale-py")
    vector = vector_env.AtariVectorEnv(num_envs=work.count, num_threads=work.busy_cores, **arguments)
    stack.callback(vector.close)
    return _native_windows(vector, work)


def _native_windows(vector: Any, work: Work) -> tuple[Window, str]:
    states, _ = vector.reset()
    ours, theirs = work.sample.observation_space.shape, np.shape(states)[1:]
    if ours is not None and np.prod(ours) != np.prod(theirs):
        raise CannotRun(f"its states have the shape {theirs}, not {ours}")
    # The C++ side takes int32, and would otherwise convert every batch.
    batches = [batch.astype(np.int32) if batch.dtype.kind == "i" else batch for batch in work.batches]
    return windows_of(vector.step, batches, work.count), counted(work.busy_cores, "thread", "threads")


def _time_limit(work: Work) -> dict[str, Any]:
    """The one task option that a port of a Gymnasium env is sure to share."""
    others = sorted(set(work.options) - {"max_steps", "max_episode_steps"})
    if others:
        raise CannotRun(f"it does not take our option {others[0]}")
    limit = envs.time_limit(work.sample.env)
    return {} if limit is None else {"max_episode_steps": limit}


# In the order of starting: those that fork come before those with threads.
PEERS = {
    "limit": Peer("limit", loops.limit),
    "bare": Peer("bare engine", engines.bare),
    "gymnasium": Peer("Gymnasium AsyncVectorEnv", _async_vector_env, process_per_task=True),
    "sb3": Peer("SB3 SubprocVecEnv", _subproc_vec_env, process_per_task=True),
    "pufferlib": Peer("PufferLib", puffer.best_layout),
    "supersuit": Peer("SuperSuit", agents.supersuit),
    "loop": Peer("plain loop", loops.plain_loop),
    "numpy": Peer("Gymnasium numpy CartPole", _numpy_cartpole),
    "envpool": Peer("EnvPool", _envpool),
    "ale": Peer("ale-py AtariVectorEnv", _atari_vector_env),
}
