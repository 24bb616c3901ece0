"""The kernel of the classic control tasks: moves their state into records and back, and steps the records."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.engine import Engine, Outputs
from deeprl_tasks.tasks.families.classic.physics import pcg64
from deeprl_tasks.tasks.families.classic.physics.model import Physics
from deeprl_tasks.tasks.families.classic.stack import Stack, stack_of

_NO_LIMIT = 2**62
_EPISODE = np.dtype(
    [
        *pcg64.FIELDS,
        ("elapsed", np.int64),
        ("time_limit", np.int64),
        ("doubles_actions", np.bool_),
        # Whether the task itself is behind its record, and whether it awaits a reset.
        ("moved", np.bool_),
        ("finished", np.bool_),
    ],
    align=True,
)


class ClassicKernel(Engine):
    """The engine for tasks that share one ``physics``."""

    resets_tasks = True

    def __init__(self, physics: Physics, tasks: Sequence[Any], outputs: Outputs) -> None:
        self._physics, self._tasks, self._outputs = physics, tasks, outputs
        self._episodes = np.zeros(len(tasks), _EPISODE)
        self._bodies = np.zeros(len(tasks), physics.fields)
        self._stacks: dict[int, Stack] = {}
        self._row_of_generator: dict[int, int] = {}

        # Every action is exact as a float64, so one compiled function serves all their dtypes.
        actions = np.zeros(len(tasks))
        self._actions = actions.reshape(len(tasks), *tasks[0].action_space.shape)
        self._all_rows = np.arange(len(tasks))
        self._arrays = (
            *(self._episodes, self._bodies, actions, outputs.states, outputs.rewards, outputs.ends),
            *(outputs.returns, outputs.lengths, outputs.terminal_states),
            *(outputs.final_returns, outputs.final_lengths),
        )
        self._step: Callable[..., bool] | None = None

    def compile(self) -> None:
        """Load the machine code. Until then, every ``restore`` is refused."""
        from deeprl_tasks.tasks.families.classic.stepper import machine_code  # imports numba

        self._step = partial(
            machine_code(self._physics, *self._arrays, self._all_rows, 0, True), *self._arrays
        )

    def restore(self, rows: Sequence[int], options: Sequence[Any]) -> bool:
        return all(map(self._restore_row, rows, options))

    def save(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._save_row(row)

    def _restore_row(self, row: int, options: Any) -> bool:
        task = self._tasks[row]
        self._episodes["moved"][row] = False
        self._stacks.pop(row, None)
        stack = None if self._step is None else stack_of(task)
        # A seed or options that await the next reset are for the task itself to use.
        pending = task._next_seed is not None or task._next_options is not None
        if stack is None or stack.physics is not self._physics or pending:
            return False
        if stack.monitor is not None:
            recorder = stack.monitor.recorder
            if not recorder.in_pool:  # it writes a file of its own
                return False
            self._outputs.returns[row], self._outputs.lengths[row] = recorder.total, recorder.length
        try:
            self._bodies[row] = self._physics.read(stack.core, options)
            self._episodes[row] = (
                *pcg64.read(stack.core.np_random),
                *_clock(stack.time_limit),
                task._doubles_actions,
                False,
                False,
            )
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            return False  # if it is an error for the env too, the env will say so
        if self._shares_generator(row, stack):
            return False
        self._stacks[row] = stack
        return True

    def _shares_generator(self, row: int, stack: Stack) -> bool:
        """Whether another task has the same generator. The kernel would give both the same numbers."""
        generator = stack.core.np_random.bit_generator
        other = self._stacks.get(self._row_of_generator.get(id(generator), row))
        if other is not None and other.core.np_random.bit_generator is generator:
            return True
        self._row_of_generator[id(generator)] = row
        return False

    def _save_row(self, row: int) -> None:
        episode = self._episodes[row]
        if not episode["moved"]:
            return
        episode["moved"] = False
        _, core, time_limit, monitor = self._stacks[row]
        self._physics.write(self._bodies[row], core)
        pcg64.write(episode, core.np_random)
        if time_limit is not None:
            time_limit._elapsed_steps = int(episode["elapsed"])
        if monitor is not None:
            monitor.recorder.total = self._outputs.returns.item(row)
            monitor.recorder.length = self._outputs.lengths.item(row)
            monitor.finished = bool(episode["finished"])

    def step(self, rows: Sequence[int] | None, actions: NDArray[Any]) -> None:
        if rows is None:
            indices = self._all_rows
            self._actions[...] = actions
        else:
            indices = self._all_rows.take(rows)  # also checks them, which the machine code does not
            self._actions[: len(indices)] = actions
        autoreset = self._outputs.autoreset
        any_done = self._step(indices, 8 * actions.itemsize, autoreset)  # type: ignore[misc]
        if any_done and autoreset and self._physics.observe_first is not None:
            restarted = indices[self._outputs.ends[indices] != 0]
            self._outputs.states[restarted] = self._physics.observe_first(self._bodies[restarted])


def _clock(time_limit: Any) -> tuple[int, int]:
    if time_limit is None:
        return 0, _NO_LIMIT
    # A limit may have been set to any number, infinity included.
    return time_limit._elapsed_steps, math.ceil(min(time_limit._max_episode_steps, _NO_LIMIT))
