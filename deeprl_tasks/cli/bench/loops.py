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

from deeprl_tasks.cli.bench.race import CannotRun, Window, windows_of
from deeprl_tasks.cli.bench.work import Work
from deeprl_tasks.common.text import counted
from deeprl_tasks.tasks.agents import ALL, ByAgent
from deeprl_tasks.tasks.multi import MultiTask

# A fork starts at once and shares memory, which matters to peers with a process per env.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

#: Builds a loop whose resources the stack will release.
LoopFn: TypeAlias = Callable[[ExitStack], Window]


def plain_loop(work: Work, stack: ExitStack) -> tuple[Window, str]:
    return _loop_over(work, slice(0, work.count))(stack), "in the caller"


def limit(work: Work, stack: ExitStack) -> tuple[Window, str]:
    cores = work.busy_cores
    loops = [_loop_over(work, slice(core, work.count, cores)) for core in range(cores)]
    return side_by_side(loops, stack), counted(len(loops), "independent loop")


def _loop_over(work: Work, tasks: slice) -> LoopFn:
    loop = partial(_task_loop, work.task_fn) if work.agents else partial(env_loop, work.env_fn)
    return partial(loop, work.action_lists(tasks), tasks.start * work.count)


def env_loop(env_fn: Callable[[], Any], batches: list[list[Any]], seed: int, stack: ExitStack) -> Window:
    envs = [stack.enter_context(env_fn()) for _ in batches[0]]
    for offset, env in enumerate(envs):
        env.reset(seed=seed + offset)

    def step(actions: list[Any]) -> None:
        for env, action in zip(envs, actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return windows_of(step, batches, len(envs))


def _task_loop(
    task_fn: Callable[[], Any], batches: list[list[ByAgent]], seed: int, stack: ExitStack
) -> Window:
    """A loop that steps PettingZoo's envs themselves, and so pays for no layer of ours."""
    tasks = [stack.enter_context(task_fn()) for _ in batches[0]]
    if isinstance(tasks[0], MultiTask):
        envs, step_one = tasks, _step_multi_task
    else:
        envs, step_one = [task.env for task in tasks], _take_turn if tasks[0].turn_based else step_parallel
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


def step_parallel(env: Any, actions: ByAgent) -> bool:
    env.step({agent: actions[agent] for agent in env.agents})
    return not env.agents


def _take_turn(env: Any, actions: ByAgent) -> bool:
    env.step(actions[env.agent_selection])
    while env.agents and any(env.last()[2:4]):
        env.step(None)
    return not env.agents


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


def ending_with_parent(env_fn: Callable[[], Any]) -> Any:
    """Build an env for a peer whose workers would otherwise outlive a killed parent."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
    return env_fn()
