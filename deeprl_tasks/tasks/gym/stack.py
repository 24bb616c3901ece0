"""Checks that an engine can stand in for a task: only known wrappers, and no method replaced."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from gymnasium.wrappers import OrderEnforcing, TimeLimit

from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.tasks.base import TRUNCATED, Info

_WRAPPER_METHODS = ("step", "reset")
_TASK_METHODS = ("step", "reset", "_advance", "_restart")

#: Takes an action, and returns the state, the reward, whether the episode has ended, and the info.
Step = Callable[[Any], tuple[Any, Any, Any, Info]]


class Stack(NamedTuple):
    """The layers of a task's env that an engine reads and writes. A wrapper that is absent is None."""

    core: Any
    time_limit: Any
    monitor: Any

    def around(self, core_step: Step) -> Step:
        """The task's step: ``core_step``, which ends only on termination, and what the wrappers do."""
        _, time_limit, monitor = self

        def step(action: Any) -> tuple[Any, Any, Any, Info]:
            state, reward, terminated, info = core_step(action)
            truncated = False
            if time_limit is not None:
                time_limit._elapsed_steps = steps = time_limit._elapsed_steps + 1
                truncated = steps >= time_limit._max_episode_steps
            if monitor is not None:
                monitor.recorder.add(reward)
            if not (terminated or truncated):
                return state, reward, False, info
            if monitor is not None and not monitor.recorder.finished:
                monitor.recorder.finished = True
                info = monitor.recorder.finish(info)
            return state, reward, True, {**info, TRUNCATED: not terminated}

        return step


def plain_stack(task: Any, core_methods: Iterable[str]) -> Stack | None:
    """The layers of ``task.env``, or None if an engine would miss something that they do.

    ``core_methods`` are those that the engine stands in for. The caller checks the classes of task and core.
    """
    env = task.env
    wrappers: dict[type, Any] = {}
    for kind in (Monitor, TimeLimit, OrderEnforcing):
        if type(env) is kind:
            wrappers[kind], env = env, env.env
    if (
        getattr(env, "render_mode", None) == "human"
        or not is_untouched(task, _TASK_METHODS)
        or not is_untouched(env, core_methods)
        or not all(is_untouched(wrapper, _WRAPPER_METHODS) for wrapper in wrappers.values())
    ):
        return None
    return Stack(env, wrappers.get(TimeLimit), wrappers.get(Monitor))


def is_untouched(layer: Any, methods: Iterable[str]) -> bool:
    """Whether nobody has replaced one of these methods or properties, on the instance or on its class."""
    kind: type = type(layer)
    for name in methods:
        method = getattr(kind, name, None)
        # Judged by its code's file, which functools.wraps does not copy onto a patch.
        code = getattr(getattr(method, "fget", method), "__code__", None)
        source = getattr(code, "co_filename", None)
        if name in vars(layer) or (method is not None and source not in _source_files(kind)):
            return False
    return True


@cache
def _source_files(kind: type) -> frozenset[str]:
    return frozenset(inspect.getfile(base) for base in kind.__mro__ if base is not object)
