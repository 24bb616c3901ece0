"""The table of peers, and how they start."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import click

from deeprl_tasks.cli.bench import loops, native, vectors
from deeprl_tasks.cli.bench.race import CannotRun, Contender, Started, Window
from deeprl_tasks.cli.bench.work import Work

# Past this many tasks, a peer that starts a process for each runs only when it is asked for.
_MOST_PROCESSES = 64


class Peer(NamedTuple):
    """Another way to step the tasks."""

    title: str
    #: The stack will release the peer's resources.
    start: Callable[[Work, ExitStack], Started]
    process_per_task: bool = False


# In the order of starting: those that fork come before those with threads.
PEERS = {
    "limit": Peer("limit", loops.limit),
    "bare": Peer("bare engine", loops.bare),
    "gymnasium": Peer("Gymnasium AsyncVectorEnv", vectors.async_vector_env, process_per_task=True),
    "sb3": Peer("SB3 SubprocVecEnv", vectors.subproc_vec_env, process_per_task=True),
    "pufferlib": Peer("PufferLib", vectors.pufferlib),
    "supersuit": Peer("SuperSuit", vectors.supersuit),
    "loop": Peer("plain loop", loops.plain_loop),
    "numpy": Peer("Gymnasium numpy CartPole", native.numpy_cartpole),
    "envpool": Peer("EnvPool", native.env_pool),
    "ale": Peer("ale-py AtariVectorEnv", native.atari_vector_env),
}


def start_peers(work: Work, asked: list[str], stack: ExitStack) -> tuple[list[Contender], dict[str, str]]:
    """The peers that have started, and why each of the others has not."""
    started, absent = [], {}
    for key, peer in PEERS.items():
        if asked and key not in asked:
            continue
        try:
            if peer.process_per_task and work.count > _MOST_PROCESSES and not asked:
                raise CannotRun(f"it would start {work.count:,} processes; `--against {key}` insists")
            with ExitStack() as resources:
                window, setup = peer.start(work, resources)
                window(0)
                stack.push(resources.pop_all())
            started.append(Contender(key, partial(_blaming, peer, window), setup))
        except Exception as error:  # another library may fail in any way on a task that it was not made for
            if asked:
                raise click.ClickException(f"Cannot race against {peer.title}: {_reason(error)}.") from error
            absent[key] = _reason(error)
    return started, absent


def _blaming(peer: Peer, window: Window, seconds: float) -> float:
    try:
        return window(seconds)
    except Exception as error:
        remedy = "Leave it out with --against."
        raise click.ClickException(f"{peer.title} failed in mid-race: {_reason(error)}. {remedy}") from error


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, CannotRun) else f"{type(error).__name__}: {error}".rstrip(": ")
