"""Looks at what a task and its env return, before ``BaseTask`` copies and converts it."""

from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

import gymnasium

from deeprl_tasks.tasks.agents import MultiAgentTask
from deeprl_tasks.tasks.base import BaseTask
from deeprl_tasks.tasks.gym.pettingzoo import PettingZooTask
from deeprl_tasks.tasks.gym.task import GymTask
from deeprl_tasks.tasks.recording import MethodHooks
from deeprl_tasks.testing.inspections import Finding, Kind, interface
from deeprl_tasks.testing.inspections.parts import AliasFinder
from deeprl_tasks.testing.reports import traced


class Watcher:
    """Collects findings on one task. It never raises, since that would fail a check that is not strict."""

    def __init__(self, task: BaseTask) -> None:
        self._task = task
        self._findings: dict[Finding, None] = {}
        self._steps = 0
        self._task_aliases = AliasFinder("state"), AliasFinder("info")
        self._env_aliases = AliasFinder("state"), AliasFinder("info")
        # A task class of one's own exists to adapt its env, which may then be of any kind.
        if isinstance(task, GymTask) or isinstance(task.env, gymnasium.Env):
            self._note("interface", interface.declaration_faults(task.env))

    def take_findings(self) -> list[Finding]:
        findings, self._findings = self._findings, {}
        return list(findings)

    def call(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call ``function``, which runs the task's ``method`` ("reset" or "step"), and inspect that."""
        task, env = self._task, self._task.env
        is_parallel = isinstance(task, PettingZooTask) and not task.turn_based
        env_results: list[Any] = []

        def once(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            hooks.remove()  # so that an env that calls or copies itself meets no trace of this
            env_results.append(original(*args, **kwargs))
            return env_results[0]

        is_watched = is_parallel or isinstance(env, gymnasium.Env)
        hooks = MethodHooks(env, **{method: once}) if is_watched else MethodHooks(task)
        try:
            result = function(*arguments)
        finally:
            hooks.remove()
        self._steps += method == "step"
        for each in env_results:
            if is_parallel:
                # PettingZoo's envs keep their dicts by agent from step to step, so only the states count.
                for name, flags in zip(("terminated", "truncated"), each[2:4], strict=False):
                    self._note("interface", interface.flag_faults(name, *flags.values()))
                self._note_aliases(self._env_aliases, method, MappingProxyType(each[0]), None)
            else:
                self._note("interface", self._env_faults(env, method, each))
                if isinstance(each, tuple) and each:
                    self._note_aliases(self._env_aliases, method, each[0], each[-1])
        if not isinstance(task, MultiAgentTask):
            self._inspect_task(method, result, has_env=bool(env_results))
        return result

    def _inspect_task(self, method: str, result: Any, has_env: bool) -> None:
        if method == "reset":
            self._note_aliases(self._task_aliases, method, result, None)
        elif isinstance(result, tuple | list) and len(result) == 4:
            self._note("interface", interface.flag_faults("done", result[2]))
            # The task's info is a shallow copy of its env's, whose faults are already noted.
            self._note_aliases(self._task_aliases, method, result[0], None if has_env else result[3])

    def _env_faults(self, env: gymnasium.Env[Any, Any], method: str, result: Any) -> Iterator[str]:
        if method == "reset":
            yield from interface.reset_faults(env, result)
            return
        yield from interface.step_faults(env, result)
        if self._steps == 1 and len(result) > 4 and result[-2]:
            yield "Its first step is already truncated. Check its time limit."

    def _note_aliases(self, finders: Iterable[AliasFinder], method: str, state: Any, info: Any) -> None:
        for finder, value in zip(finders, (state, info), strict=True):
            self._note("aliasing", finder.faults(value, method))

    def _note(self, kind: Kind, faults: Iterator[str]) -> None:
        try:
            for fault in faults:
                self._findings[Finding(kind, fault)] = None
        except Exception as error:
            self._findings[Finding(kind, f"Inspecting it raised {traced(error)}")] = None
