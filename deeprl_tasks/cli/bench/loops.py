"""Plain Python loops over the envs: one in the caller, and an independent one on each core."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from deeprl_tasks.cli.bench.agents import task_loop
from deeprl_tasks.cli.bench.race import CannotRun, Window, counted, windows_of
from deeprl_tasks.cli.bench.work import Work

# A fork starts at once and shares memory, which matters to peers with a process per env.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

#: Builds a loop whose resources the stack will release.
LoopFn: TypeAlias = Callable[[ExitStack], Window]


def plain_loop(work: Work, stack: ExitStack) -> tuple[Window, str]:
    return _loop_over(work, slice(0, work.count))(stack), "in the caller"


def limit(work: Work, stack: ExitStack) -> tuple[Window, str]:
    loops = [_loop_over(work, share) for share in work.shares()]
    return side_by_side(loops, stack), counted(len(loops), "independent loop", "independent loops")


def _loop_over(work: Work, tasks: slice) -> LoopFn:
    loop = partial(task_loop, work.task_fn) if work.agents else partial(_env_loop, work.env_fn)
    return partial(loop, work.action_lists(tasks), tasks.start * work.count)


def _env_loop(env_fn: Callable[[], Any], batches: list[list[Any]], seed: int, stack: ExitStack) -> Window:
    envs = [stack.enter_context(env_fn()) for _ in batches[0]]
    for offset, env in enumerate(envs):
        env.reset(seed=seed + offset)

    def step(actions: list[Any]) -> None:
        for env, action in zip(envs, actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return windows_of(step, batches, len(envs))


def side_by_side(loops: Sequence[LoopFn], stack: ExitStack) -> Window:
    """Run each loop in a process of its own. They never wait for each other, and their rates add up."""
    context: Any = multiprocessing.get_context(START_METHOD)
    pipes = []
    for loop in loops:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(loop, theirs, ours), daemon=True)
        process.start()
        theirs.close()
        stack.callback(_stop, process, ours)
        pipes.append(ours)

    def window(seconds: float) -> float:
        try:
            for pipe in pipes:
                pipe.send(seconds)
            rates = [pipe.recv() for pipe in pipes]
        except (EOFError, ConnectionError) as error:
            raise CannotRun("one of its processes died") from error
        return float(sum(rates))

    return window


def ending_with_parent(env_fn: Callable[[], Any]) -> Any:
    """Build an env for a peer whose workers would otherwise outlive a killed parent."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
    return env_fn()


def _serve(loop: LoopFn, pipe: Any, parents_end: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    parents_end.close()
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        window = loop(stack)
        while (seconds := pipe.recv()) is not None:
            pipe.send(window(seconds))


def _stop(process: Any, pipe: Any) -> None:
    with suppress(OSError):
        pipe.send(None)
    process.join(5)
    process.kill()
    process.join()
    pipe.close()
