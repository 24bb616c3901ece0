"""The engine that steps a process's classic control tasks in one call, if it knows all their layers."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from deeprl_tasks.kernels.methods import has_kernel, is_untouched
from deeprl_tasks.kernels.table import place_of
from deeprl_tasks.monitor.wrapper import Monitor
from deeprl_tasks.tasks.engine import Engine, Outputs


def known_layers(task: Any) -> tuple[Any, dict[type, Any]] | None:
    """The task's innermost env and its wrappers by class, or None if the engine would miss something."""
    env, wrappers = task.env, {}
    for kind in Monitor, TimeLimit, OrderEnforcing, PassiveEnvChecker:
        if type(env) is kind:
            wrappers[kind], env = env, env.env
    fits = (
        place_of(type(env)).startswith("classic:")
        # The engine relies on the pool's check of the actions.
        and (task.action_space is env.action_space or task._doubles_actions)
        and is_untouched(task, "_advance", "_restart")
        and all(map(is_untouched, (env, *wrappers.values())))
    )
    return (env, wrappers) if fits else None


class ClassicEngine(Engine):
    """It plays only layers that have their kernels, and so have passed their trials."""

    resets_tasks = True

    def __init__(self, tasks: Sequence[Any], outputs: Outputs) -> None:
        self._tasks, self._outputs = tasks, outputs
        self._batch: Any = None
        #: Each row's layers, and its generator, which the compiled code draws from.
        self._held: dict[int, tuple[Any, dict[type, Any], Any]] = {}

    def step(self, rows: Sequence[int] | None, actions: Any) -> None:
        self._step_rows(self._batch, rows, actions, self._outputs.autoreset)

    def restore(self, rows: Sequence[int], options: Sequence[Any]) -> bool:
        return all(map(self._restore_row, rows, options))

    def save(self, rows: Sequence[int]) -> None:
        for row in filter(self._held.__contains__, rows):
            core, wrappers, _ = self._held[row]
            if moved := self._classic.compiled.write_row(self._batch, row, core):
                elapsed, finished = moved
                if time_limit := wrappers.get(TimeLimit):
                    time_limit._elapsed_steps = elapsed
                if monitor := wrappers.get(Monitor):
                    monitor.recorder.total = self._outputs.returns.item(row)
                    monitor.recorder.length = self._outputs.lengths.item(row)
                    monitor.recorder.finished = finished

    def _restore_row(self, row: int, options: Any) -> bool:
        task, out = self._tasks[row], self._outputs
        # A seed or options that await the next reset are for the task itself to use.
        if task._next_seed is not None or task._next_options is not None or not (found := known_layers(task)):
            return False
        core, wrappers = found
        if not (all(map(has_kernel, (core, *wrappers.values()))) and self._has_batch()):
            return False
        checker, monitor = wrappers.get(PassiveEnvChecker), wrappers.get(Monitor)
        if checker and not (checker.checked_step and getattr(checker, "checked_data_reuse", True)):
            return False
        if monitor:
            if not monitor.recorder.in_pool:  # it writes a file of its own
                return False
            out.returns[row], out.lengths[row] = monitor.recorder.total, monitor.recorder.length
        limit = wrappers.get(TimeLimit)
        clock = (limit._elapsed_steps, limit._max_episode_steps) if limit else (0, math.inf)
        if not isinstance(clock[1], int | float):
            return False
        self._held[row] = core, wrappers, core.np_random
        starts = self._classic.reset_range(core, options)
        return bool(
            self._classic.compiled.read_row(self._batch, row, core, starts, *clock, task._doubles_actions)
        )

    def _has_batch(self) -> bool:
        """Makes it on first use, when the compiled code is known to be there."""
        if self._batch is None:
            out, self._classic = self._outputs, import_module("deeprl_tasks.kernels.classic")
            self._step_rows = self._classic.compiled.step_rows
            self._batch = self._classic.compiled.new_batch(
                *(out.states, out.terminal_states, out.rewards, out.returns, out.final_returns),
                *(out.lengths, out.final_lengths, out.ends),
            )
        return self._batch is not None
