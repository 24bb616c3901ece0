"""The engine: it simulates all of a process's tasks, and then has each one's own rules finish its step.

In two passes, MuJoCo's code and Python's each stay in the processor's caches. The engine works on each env's
own model and data, and the env resets itself. So it follows any change to a model, and there is no state to
copy back. MuJoCo's batch API would hold copies of both, and is no faster.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.engine import Outputs, PerTaskEngine
from deeprl_tasks.tasks.families.mujoco.simulation import Simulation


class MujocoEngine(PerTaskEngine):
    """Steps MuJoCo tasks. ``simulation_of(task)`` returns None for one that it cannot play exactly."""

    def __init__(
        self, simulation_of: Callable[[Any], Simulation | None], tasks: Sequence[Any], outputs: Outputs
    ) -> None:
        super().__init__(simulation_of, tasks, outputs)
        self._simulations: list[Any] = [None] * len(tasks)
        self._clock = _profiling_clock()

    def restore(self, rows: Sequence[int], options: Sequence[Any]) -> bool:
        for row in rows:
            if (simulation := self._faster_step(self._tasks[row])) is None:
                return False
            self._simulations[row], self.steps[row] = simulation, simulation.finish
        return True

    def save(self, rows: Sequence[int]) -> None:
        for each in filter(None, (self._simulations[row] for row in rows)):
            # At the time zero, a reset has followed the last step, and the env has no forces yet either.
            if each.lacks_forces and each.data.time:
                mujoco.mj_rnePostConstraint(each.model, each.data)
            each.lacks_forces = False

    def prepare(self, rows: Sequence[int] | None, actions: NDArray[Any]) -> NDArray[Any]:
        """Do every env's ``do_simulation``. Returns the sum of the squares of each action."""
        step, add_forces, clock = mujoco.mj_step, mujoco.mj_rnePostConstraint, self._clock
        simulations = self._simulations if rows is None else [self._simulations[row] for row in rows]
        usual, clock.value = clock.value, None
        try:
            for row, each, action in zip(rows or range(len(actions)), simulations, actions, strict=True):
                try:
                    each.before = each.note()
                    each.controls[:] = action
                    step(each.model, each.data, each.frame_skip)
                    if each.reads_forces:
                        add_forces(each.model, each.data)
                    else:
                        each.lacks_forces = True
                except Exception as error:
                    self._fail_next(row, error)
        finally:
            clock.value = usual
        # In C order, numpy adds up each row just as it adds up one action.
        return np.add.reduce(np.square(actions, order="C"), 1)  # type: ignore[no-any-return]

    def _fail_next(self, row: int, error: Exception) -> None:
        def fail(effort: Any) -> None:
            self.steps[row] = self._simulations[row].finish
            raise error

        self.steps[row] = fail


@cache
def _profiling_clock() -> ctypes.c_void_p:
    """MuJoCo's ``mjcb_time``. While it is null, a step does not time its stages for ``data.timer``.

    That saves up to a quarter of the step. The binding's ``set_mjcb_time(None)`` only puts back its own
    clock. If the library is not beside the binding, this is a pointer that nothing reads.
    """
    folder = Path(mujoco.__file__).parent
    for library in (*folder.glob("libmujoco.*"), *folder.glob("mujoco.dll")):
        try:
            return ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time")
        except (OSError, ValueError):
            continue
    return ctypes.c_void_p()
