"""The table of peers, and the vector envs that a pool usually replaces."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from deeprl_tasks.cli.bench import agents, engines, loops, native, puffer
from deeprl_tasks.cli.bench.race import Window, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted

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
    return windows_of(vector.step, work.batches, work.count), counted(work.count, "process")


def _subproc_vec_env(work: Work, stack: ExitStack) -> tuple[Window, str]:
    env_fn = partial(loops.ending_with_parent, work.env_fn)
    vec_env = library("stable_baselines3.common.vec_env", "stable-baselines3")
    vector = vec_env.SubprocVecEnv([env_fn] * work.count, start_method=loops.START_METHOD)
    stack.push(lambda failure, *_: _terminate(vector.processes) if failure else vector.close())
    vector.seed(0)
    vector.reset()
    setup = counted(work.count, "process")
    return windows_of(vector.step, work.action_lists(), work.count), setup


def _terminate(processes: list[Any]) -> None:
    for process in processes:
        process.terminate()
        process.join()


# In the order of starting: those that fork come before those with threads.
PEERS = {
    "limit": Peer("limit", loops.limit),
    "bare": Peer("bare engine", engines.bare),
    "gymnasium": Peer("Gymnasium AsyncVectorEnv", _async_vector_env, process_per_task=True),
    "sb3": Peer("SB3 SubprocVecEnv", _subproc_vec_env, process_per_task=True),
    "pufferlib": Peer("PufferLib", puffer.best_layout),
    "supersuit": Peer("SuperSuit", agents.supersuit),
    "loop": Peer("plain loop", loops.plain_loop),
    "numpy": Peer("Gymnasium numpy CartPole", native.numpy_cartpole),
    "envpool": Peer("EnvPool", native.env_pool),
    "ale": Peer("ale-py AtariVectorEnv", native.atari_vector_env),
}
