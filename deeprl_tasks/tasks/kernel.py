"""What a family provides to step a whole batch of its tasks in compiled code.

The real tasks stay the source of truth for everything but ``step``. Before a pool resets, calls, reads
or saves some of them, it has the kernel ``store`` their state into them; afterwards it has the kernel
``load`` it again. So a kernel needs to know nothing of those commands.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# Columns of `Outputs.ends`. A length of 0 means that `done` ended no episode, only a life.
RETURN, LENGTH, CUT_SHORT = range(3)


class Outputs(NamedTuple):
    """The arrays that a step writes to, with one row per task."""

    states: Any
    rewards: NDArray[np.float64]
    dones: NDArray[np.bool_]
    #: The last state of an episode. Written, like `ends`, only in rows that are done.
    terminal_states: Any
    ends: NDArray[np.float64]


class Kernel(Protocol):
    """Built as ``factory(tasks, outputs)``, where ``factory`` comes from ``BaseTask._kernel_factory``."""

    #: The return and the length so far of each task's episode. The pool sets them when it loads a task.
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]

    def load(self, row: int, options: Any) -> bool:
        """Take over a task that has been reset. ``options`` are for its automatic resets.

        False means that the kernel cannot play this task exactly, and the pool steps the tasks themselves.
        """

    def store(self, row: int) -> None:
        """Write a task's state back into it, as if it had taken the steps itself."""

    def step(self, rows: Sequence[int] | None, actions: NDArray[Any], autoreset: bool) -> bool:
        """Step the tasks in ``rows`` (None: all), one checked action each. Return whether any is done."""
