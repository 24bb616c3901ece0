"""Peers that have rewritten the envs, in C++ or over numpy arrays."""

from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from deeprl_tasks import PixelAtari, Procgen
from deeprl_tasks.cli.bench import engines
from deeprl_tasks.cli.bench.race import CannotRun, Window, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted
from deeprl_tasks.tasks.gym import ids as gym_ids


def numpy_cartpole(work: Work, stack: ExitStack) -> tuple[Window, str]:
    spec = gym_ids.find_spec(work.name)
    if spec is None or spec.name != "CartPole":
        raise CannotRun("it plays only CartPole")
    vector = gymnasium.make_vec(spec, work.count, "vector_entry_point", **_time_limit(work))
    stack.callback(vector.close)
    vector.reset(seed=0)
    return windows_of(vector.step, work.batches, work.count), "in the caller"


def env_pool(work: Work, stack: ExitStack) -> tuple[Window, str]:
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


def atari_vector_env(work: Work, stack: ExitStack) -> tuple[Window, str]:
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
    return windows_of(vector.step, batches, work.count), counted(work.busy_cores, "thread")


def _time_limit(work: Work) -> dict[str, Any]:
    """The one task option that a port of a Gymnasium env is sure to share."""
    others = sorted(set(work.options) - {"max_steps", "max_episode_steps"})
    if others:
        raise CannotRun(f"it does not take our option {others[0]}")
    limit = work.sample.max_steps
    return {} if limit is None else {"max_episode_steps": limit}
