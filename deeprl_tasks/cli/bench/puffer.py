"""PufferLib as a peer, in whichever of its layouts is fastest for the work."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from deeprl_tasks.cli.bench.agents import batches_by_row, parallel_env_fn
from deeprl_tasks.cli.bench.loops import ending_with_parent
from deeprl_tasks.cli.bench.race import Contender, Window, fastest, library, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted


def best_layout(work: Work, stack: ExitStack) -> tuple[Window, str]:
    pufferlib = library("pufferlib", "--no-deps pufferlib-core")
    counts = worker_counts(work.count, work.cores)
    return fastest([_start(pufferlib, work, workers, stack) for workers in counts])


def worker_counts(tasks: int, cores: int) -> list[int]:
    """The counts worth trying. Each must divide the tasks, and PufferLib's caller keeps a core busy."""
    dividing = [count for count in range(1, cores + 1) if tasks % count == 0]
    return [0, *dividing[-2:]]


def _start(pufferlib: Any, work: Work, workers: int, stack: ExitStack) -> Contender:
    settings = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True} if workers else {}
    if work.agents:
        env_fn = partial(_puffer_env, "PettingZooPufferEnv", parallel_env_fn(work))
    else:
        env_fn = partial(_puffer_env, "GymnasiumPufferEnv", work.env_fn)
    vector = pufferlib.vector.make(env_fn, num_envs=work.count, **(settings or {"backend": "Serial"}))
    stack.callback(vector.close)
    processes = [psutil.Process(process.pid) for process in getattr(vector, "processes", ())]
    for process in processes:
        stack.callback(_kill, process)
        if sys.platform != "win32":
            # The system hangs up on a paused process when its parent dies, if it has a group of its own.
            os.setpgid(process.pid, process.pid)
    # The first batch is checked against the space that PufferLib derives, which has its own dtype.
    batches = [batch.astype(vector.action_space.dtype) for batch in batches_by_row(work)]
    vector.reset(seed=0)
    window = _paused_between(windows_of(vector.step, batches, work.count), processes)
    window(0)
    setup = counted(workers, "process") if workers else "in the caller"
    return Contender(setup, window, setup)


def _puffer_env(kind: str, env_fn: Callable[[], Any], buf: Any = None, seed: int = 0) -> Any:
    from pufferlib import emulation

    return getattr(emulation, kind)(ending_with_parent(env_fn), buf=buf, seed=seed)


def _paused_between(window: Window, processes: list[psutil.Process]) -> Window:
    """PufferLib's workers spin for half a second after a step, which would slow the next contender."""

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
