"""Plain Python loops over the envs or their bare engines: one in the caller, or one on each core."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, TypeAlias

import gymnasium

from deeprl_tasks import PixelAtari, Procgen, RamAtari
from deeprl_tasks.cli.bench.race import CannotRun, Started, Window, windows_of
from deeprl_tasks.cli.bench.work import Work, env_of
from deeprl_tasks.common.text import counted
from deeprl_tasks.tasks.agents import ALL, ByAgent
from deeprl_tasks.tasks.families.procgen.engine import Engine
from deeprl_tasks.tasks.multi import MultiTask

# A fork starts at once and shares memory, which matters to peers with a process per env.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

#: Builds a loop whose resources the stack will release.
LoopFn: TypeAlias = Callable[[ExitStack], Window]


def plain_loop(work: Work, stack: ExitStack) -> Started:
    return _loop_over(work, slice(0, work.count))(stack), "in the caller"


def limit(work: Work, stack: ExitStack) -> Started:
    loops = [_loop_over(work, slice(core, work.count, work.busy_cores)) for core in range(work.busy_cores)]
    return side_by_side(loops, stack), counted(len(loops), "independent loop")


def bare(work: Work, stack: ExitStack) -> Started:
    """One engine on each core, which only simulates."""
    loop: Callable[..., Window]
    if isinstance(work.sample, PixelAtari | RamAtari):
        loop = partial(_emulator_loop, work.task_fn)
    elif isinstance(work.sample, Procgen):
        loop = partial(_procgen_loop, work.sample.env.unwrapped.settings)
    else:
        raise CannotRun("only Atari and Procgen have one")
    loops = [partial(loop, [int(row[core]) for row in work.batches], core) for core in range(work.busy_cores)]
    return side_by_side(loops, stack), f"one on each of {counted(len(loops), 'core')}"


def _loop_over(work: Work, tasks: slice) -> LoopFn:
    """It steps PettingZoo's envs themselves, and so pays for no layer of ours."""
    loop = partial(env_loop, batches=work.action_lists(tasks), seed=tasks.start * work.count)
    if not work.agents:
        return partial(loop, env_fn=work.env_fn)
    if isinstance(work.sample, MultiTask):
        return partial(loop, env_fn=work.task_fn, step=_step_multi_tasks)
    step = _take_turns if work.sample.turn_based else step_parallel
    return partial(loop, env_fn=partial(env_of, work.task_fn), step=step)


def _step_envs(envs: list[Any], actions: list[Any]) -> None:
    for env, action in zip(envs, actions, strict=False):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def _step_multi_tasks(tasks: list[Any], actions: list[ByAgent]) -> None:
    for task, by_agent in zip(tasks, actions, strict=False):
        if task.step(by_agent)[2][ALL]:
            task.reset()


def step_parallel(envs: list[Any], actions: list[ByAgent]) -> None:
    for env, by_agent in zip(envs, actions, strict=False):
        env.step({agent: by_agent[agent] for agent in env.agents})
        if not env.agents:
            env.reset()


def _take_turns(envs: list[Any], actions: list[ByAgent]) -> None:
    for env, by_agent in zip(envs, actions, strict=False):
        env.step(by_agent[env.agent_selection])
        while env.agents and any(env.last()[2:4]):
            env.step(None)
        if not env.agents:
            env.reset()


def env_loop(
    stack: ExitStack, env_fn: Callable[[], Any], batches: list[list[Any]], seed: int, step: Any = _step_envs
) -> Window:
    envs = [stack.enter_context(closing(env_fn())) for _ in batches[0]]
    for offset, env in enumerate(envs):
        env.reset(seed=seed + offset)
    return windows_of(partial(step, envs), batches, len(envs))


def _emulator_loop(task_fn: Callable[[], Any], actions: list[int], seed: int, stack: ExitStack) -> Window:
    game = stack.enter_context(task_fn()).env.unwrapped
    game.reset(seed=seed)
    ale, frames = game.ale, range(game.settings.frame_skip)

    def step(button: int) -> None:
        for _ in frames:
            ale.act(button)
        if ale.game_over():
            ale.reset_game()

    return windows_of(step, [game.buttons[action] for action in actions], 1)


def _procgen_loop(settings: Any, actions: list[int], seed: int, stack: ExitStack) -> Window:
    return windows_of(stack.enter_context(closing(Engine(settings, seed))).step, actions, 1)


def side_by_side(loops: Sequence[LoopFn], stack: ExitStack) -> Window:
    """Run each loop in a process of its own. They never wait for each other, and their rates add up."""
    hosts = gymnasium.vector.AsyncVectorEnv([partial(_Host, loop) for loop in loops], context=START_METHOD)
    stack.enter_context(closing_workers(hosts))
    return lambda seconds: float(sum(hosts.call("window", seconds)))


class _Host(gymnasium.Env[Any, Any]):
    """Keeps a loop in a worker of Gymnasium's. It builds the loop late, since the caller makes a host too."""

    action_space = observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, loop: LoopFn) -> None:
        self._loop, self._stack = loop, ExitStack()
        self._window: Window | None = None

    def window(self, seconds: float) -> float:
        self._window = self._window or self._loop(self._stack)
        return self._window(seconds)

    def close(self) -> None:
        self._stack.close()


@contextmanager
def closing_workers(vector: Any) -> Iterator[Any]:
    """For Gymnasium's or SB3's class. Their ``close`` would wait for the step that Ctrl-C interrupted."""
    try:
        yield vector
    except BaseException:
        vector.closed = True
        for process in vector.processes:
            process.terminate()
            process.join()
        raise
    vector.close()
